"""What the training process itself costs: python -m benchmarks.host

Eight logical CPUs stand in for a node's GPUs. Only the host's share is timed, not their work.
"""

import sys
import time

import numpy as np

from benchmarks import ours
from trainer import load_config

REPLICAS = 8
# ResNet-34's layers, and so its number of variables, but so narrow that a step takes no time.
NARROW = {"stem": {"width": 4}, "stages": [[3, 4, 1], [4, 4, 2], [6, 4, 2], [3, 4, 2]]}


def launch(count: int) -> float:
    """Milliseconds of the training thread's own time for each step, at `count` steps a call."""
    images = np.zeros((64, 16, 16, 3), np.uint8)
    config = load_config(
        model=NARROW,
        cpu_replicas=REPLICAS,
        batch_size=64,
        defaults="classic",
        holdout=0,
        steps=10**6,
        sync_bn=False,
        xla=True,
    )
    run, batches = ours.assemble(config, {"x_train": images, "y_train": np.arange(64) % 2})
    for _ in range(3):
        run.step(batches, count=count)
    began, calls, wall = time.thread_time(), max(96 // count, 8), time.time()
    for _ in range(calls):
        run.step(batches, count=count)
    print((time.time() - wall) / calls / count * 1000, file=sys.stderr)
    return (time.thread_time() - began) / calls / count * 1000
