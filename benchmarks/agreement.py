"""First losses on 1, 2 and 4 replicas and in PyTorch: python -m benchmarks.agreement DATA"""

import sys
import tempfile

import numpy as np

from benchmarks import harness
from trainer.weights import timm_names

RATES = [0.01, 0.01, 0.01, 0.001, 0.001]  # With a drop, at which the variants of SGD differ.
SETTINGS = {"image_size": 64, "batch_size": 32, "weight_decay": 0.01, "weight_decay_on": "all"}


def main(data: str) -> None:
    rows = {}
    with tempfile.NamedTemporaryFile(suffix=".npz") as start:
        for replicas in (1, 2, 4):
            layout = {"cpu_replicas": replicas, "sync_bn": True, "zero_init_residual": True}
            settings = SETTINGS | layout | {"data": data, "precision": "float32"}
            rows[f"Replicas: {replicas}"] = harness.call(
                None, "benchmarks.ours:losses", settings, RATES, start.name
            )
        theirs = harness.call("torch", "benchmarks.peers.timm_step:names", "resnet34")
        reference = harness.call(
            "torch",
            "benchmarks.peers.timm_step:losses",
            start.name,
            RATES,
            SETTINGS["weight_decay"],
            {"".join(timm_names.to_ours({name: np.zeros(1)})[0]): name for name in theirs},
        )
    rows["timm and PyTorch, float64"] = reference
    harness.print_table(
        ["Loss at step", *map(str, range(1, len(RATES) + 1))],
        [[name, *(f"{loss:.5f}" for loss in losses)] for name, losses in rows.items()],
    )


if __name__ == "__main__":
    main(sys.argv[1])
