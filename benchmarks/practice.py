"""What `--balance` and training further are worth: python -m benchmarks.practice FASHION_MNIST"""

import statistics
import sys
import tempfile
from typing import Any

import numpy as np

import trainer
from benchmarks import harness
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from trainer.callbacks.callback import Callback

SEEDS = (0, 1)
COUNTS = np.geomspace(2000, 20, 10).astype(int)  # Of the classes, in the rare case.
RUN: dict[str, Any] = {"model": "resnet20", "image_size": 16, "histogram_freq": 0}
RUN |= {"precision": "float32"}


def balance(data: Any, scratch: str) -> None:
    train, rows = data.train, []
    kept = np.concatenate([np.flatnonzero(train.targets == c)[:n] for c, n in enumerate(COUNTS)])
    arrays = (
        (train.images[kept], train.targets[kept]),
        (data.validation.images, data.validation.targets),
    )
    for strength in (0, 0.5, 1):
        configs = (
            trainer.Config(
                **RUN,
                epochs=6,
                eval_freq=0,
                balance=strength,
                seed=n,
                model_dir=f"{scratch}/{strength}-{n}",
            )
            for n in SEEDS
        )
        results = [trainer.train(config, arrays) for config in configs]
        names = "balanced_accuracy", "macro_f1", "worst_recall"
        rows.append(
            [strength, *(f"{statistics.mean(x[name] for x in results):.1%}" for name in names)]
        )
    harness.print_table(["`--balance`", "Balanced accuracy", "Macro F1", "Lowest recall"], rows)


def further(scratch: str) -> None:
    first = trainer.train(
        trainer.Config(**RUN, data="sample", epochs=8, model_dir=f"{scratch}/first")
    )
    rows, scores = [], list[float]()

    class Listener(Callback):
        def on_validated(self, run: Any, reply: Any) -> None:
            scores.append(reply.scores["top1"])

    for recipe in ("further", "finetune", "fast"):
        scores[:] = [first["top1"]]
        config = trainer.Config(
            data="sample",
            weights=f"{scratch}/first",
            epochs=4,
            defaults=recipe,
            precision="float32",
            model_dir=f"{scratch}/{recipe}",
        )
        trainer.train(config, callbacks=[Listener()])
        rows.append([recipe, *(f"{score:.1%}" for score in scores)])
    harness.print_table(
        ["Top-1 with `--defaults`", "Before", *(f"Epoch {n}" for n in range(1, 5))], rows
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        balance(datasets.read(DataSettings(data=sys.argv[1])), folder)
        further(folder)
