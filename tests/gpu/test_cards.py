"""`make test-gpu`: what only a card can show. Each run is a process that sees all GPUs.

With SIMULATE_GPUS=1 they run on logical CPUs, which checks only these tests themselves.
"""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests import support, workers

SIMULATED = bool(os.environ.get("SIMULATE_GPUS"))
pytestmark = pytest.mark.gpu
RUN = {"batch_size": 32, "steps": 8, "learning_rate": 0.02, "optimizer": "sgd", "log_steps": 4}


@pytest.fixture(scope="module")
def cards():
    if SIMULATED:
        return ["-1", "-1"]
    assert shutil.which("nvidia-smi"), "This machine has no NVIDIA driver."
    listed = subprocess.check_output(["nvidia-smi", "-L"], text=True).count("GPU ")
    return (
        os.environ["GPUS_TO_TEST"].split(",")
        if os.environ["GPUS_TO_TEST"]
        else list(map(str, range(listed)))
    )


def train(photos, cards, name, **settings):
    """The logged losses, then the validation's, and what the run printed."""
    settings = RUN | {"model_dir": name, "cpu_replicas": len(cards) or 1} | settings
    done = support.command(
        "trainer.main",
        *support.tiny_flags(photos, **settings),
        env={"CUDA_VISIBLE_DEVICES": ",".join(cards) or "-1"},
    )
    assert done.returncode == 0, done.stderr
    assert SIMULATED or (" x CPU" in done.stderr) == (not cards), done.stderr
    return losses(name), done.stderr


def losses(folder):
    result = json.loads(Path(folder, "result.json").read_text())
    return [line["loss"] for line in support.lines(f"{folder}/metrics.jsonl")] + [result["loss"]]


def two(cards):
    if len(cards) < 2:
        pytest.skip("needs two GPUs")
    return cards[:2]


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"precision": "float32", "xla": False}, 1e-3),
        ({"precision": "float32", "xla": True, "optimizer": "muon"}, 1e-2),
        ({"precision": "float16", "xla": True}, 0.03),
        ({}, 0.05),  # The card's own precision.
    ],
)
def test_a_card_agrees_with_the_cpu(photos, cards, settings, tolerance):
    on_cpu, _ = train(photos, [], "cpu", **settings | {"precision": "float32", "xla": False})
    assert train(photos, cards[:1], "gpu", **settings)[0] == pytest.approx(on_cpu, abs=tolerance)


@pytest.mark.parametrize("sums", ["float32", "bfloat16"])
def test_nccl_within_a_machine(photos, cards, sums):
    on_cpu, _ = train(photos, [], "cpu", cpu_replicas=2)
    found, _ = train(photos, two(cards), "gpu", precision="float32", reduce_precision=sums)
    assert found == pytest.approx(on_cpu, abs=0.02)


def test_nccl_between_workers(photos, cards):
    on_cpu, _ = train(photos, [], "cpu", cpu_replicas=2)
    own = [{"CUDA_VISIBLE_DEVICES": card} for card in two(cards)]
    workers.finish(workers.start(photos, variables=own, xla=True, **RUN), 0)
    assert losses("node0/run") == pytest.approx(on_cpu, abs=0.05)


@pytest.mark.skipif(SIMULATED, reason="needs a card's memory")
def test_a_batch_that_no_card_holds_is_split(photos, cards):
    large = {"model": "resnet50", "image_size": 448, "batch_size": 2048, "steps": 1}
    _, printed = train(photos, cards[:1], "large", **large)
    passes = re.search(r"is split into (\d+) passes", printed)[1]
    assert f"accumulation_steps: {passes}\n" in Path("large/config.yaml").read_text()


def test_scoring_on_a_card_agrees_with_the_cpu(photos, cards, trained_run):
    flags = f"--weights={trained_run}", f"--data={photos}", "--json"
    done = support.command(
        "trainer.evaluate", *flags, env={"CUDA_VISIBLE_DEVICES": ",".join(cards)}
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(losses(trained_run)[-1], abs=1e-4)
