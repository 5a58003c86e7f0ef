"""Short runs against their recorded losses, so that no change to training goes unnoticed.

After a change that is meant, record them anew: RECORD_CURVES=1 make test ARGS="-n0 -k curves"
"""

import json
import os
from dataclasses import replace

import pytest

import trainer
from tests import support, workers
from trainer.config.networks import Network, Stage

CURVES = support.ROOT / "tests" / "curves.json"
DENSE = Network(stages=(Stage(2, 4, 1), Stage(1, 4, 2)), block="bottleneck", shortcut="concat")
RUNS = {
    "sgd": {"learning_rate": 0.05, "nesterov": True},
    "fast": {"defaults": "fast", "model": support.DEEPER, "shallow_until": 0.5},
    "every method": support.METHODS | workers.AUGMENTED | {"model": support.DEEPER},
    "replicas": {"cpu_replicas": 2, "sync_bn": True, "accumulation_steps": 2, "optimizer": "lamb"},
    "dense": {"model": DENSE, "optimizer": "adam", "clip_norm": 1},
    "regression": {"model": replace(support.TINY, normalize=False, head="flatten")},
    "fine-tuning": {"defaults": "finetune", "model": support.DEEPER},
}


@pytest.mark.parametrize("name", RUNS)
def test_the_losses_are_those_on_record(name):
    x, y = support.fashion(20)
    data, settings = (x, y + 0.5 if name == "regression" else y), RUNS[name]
    if name == "fine-tuning":
        trainer.train(support.config(model_dir="first"), (x[:40], y[:40]))
        settings = settings | {"weights": "first"}
    result = trainer.train(support.config(**settings), data)
    losses = [line["loss"] for line in support.lines("run/metrics.jsonl")] + [result["loss"]]
    recorded = json.loads(CURVES.read_text())
    if os.environ.get("RECORD_CURVES"):
        recorded[name] = {"losses": losses, "weights_sha256": result["weights_sha256"]}
        CURVES.write_text(json.dumps(recorded, indent=2) + "\n")
    # Processors round differently, so only the same machine gives the same `weights_sha256`.
    assert losses == pytest.approx(recorded[name]["losses"], rel=5e-3)
