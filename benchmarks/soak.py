"""Kills two workers at random, and checks the result against an unbroken run's.

python -m benchmarks.soak [KILLS] [SEED]
"""

import collections
import contextlib
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests import support, workers


def main(kills: int = 50, seed: int = 0) -> None:
    chance, data = (
        random.Random(seed),
        support.write_folders(Path("data").absolute(), support.examples(60)),
    )
    settings = workers.AUGMENTED | {"steps": 40 * kills, "eval_freq": 1, "histogram_freq": 3}
    workers.finish(workers.start(data, model_dir="unbroken", **settings), 0, 3600)
    counts: collections.Counter[str] = collections.Counter()
    slowest = 0.0
    for _ in range(kills):
        processes = workers.start(data, checkpoint_steps=3, join_timeout=20, **settings)
        moment = "start-up" if chance.random() < 0.2 else "training"
        if moment == "training":
            workers.advance(processes, 1)
        else:  # Before the two have met, the survivor would rightly go on waiting.
            support.wait_for(
                psutil.Process(processes[1].pid).net_connections, *processes, pause=0.3
            )
        time.sleep(chance.uniform(0, 0.5) if moment == "training" else chance.uniform(0.5, 6))
        number = chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM] * (moment == "training"))
        chance.shuffle(processes)
        began = time.monotonic()
        processes[0].send_signal(number)
        if number == signal.SIGKILL:
            support.finish(processes.pop(0))
        workers.finish(processes, 75, 30)
        slowest = max(slowest, time.monotonic() - began)
        counts[f"{number.name} during {moment}"] += 1
        counts["cut a save short"] += any(Path("node0/run/checkpoints").glob(".*.partial"))
    workers.finish(workers.start(data, **settings), 0, 3600)
    losses = [[(x["step"], x["loss"]) for x in workers.logged(run)] for run in ("run", "unbroken")]
    print(dict(counts), f"Slowest exit: {slowest:.1f} s.")
    print("Same result and weights:", workers.result() == workers.result("unbroken"))
    print(f"Same loss at each of {len(losses[1]):,} steps:", losses[0] == losses[1])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(*map(int, sys.argv[1:]))
