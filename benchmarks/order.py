"""The orders on shards that are sorted by class: python -m benchmarks.order FASHION_MNIST"""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import trainer
from benchmarks import harness
from pipeline.index.dataset import ROW, FileSplit, Names
from pipeline.loading import blocks
from pipeline.loading.order import SHUFFLES, Order
from pipeline.loading.settings import Sampling
from pipeline.sources import datasets, prepared, records
from pipeline.sources.settings import DataSettings

IMAGES, CLASSES, LENGTH, BATCH, SPAN = 1_281_000, 1000, 29_000, 256, 50
RUN = {"model": "resnet20", "epochs": 1, "image_size": 16, "batch_size": 64, "histogram_freq": 0}
RUN |= {"defaults": "fast", "shallow_until": 0, "start_size": 1, "precision": "float32"}
SEEDS = range(4)


def mixing(shuffle: Any) -> list[str]:
    """Of an epoch of prepared ImageNet."""
    rows = np.zeros(IMAGES, ROW)
    rows["length"], rows["offset"] = LENGTH, np.arange(IMAGES) * LENGTH
    split = FileSplit("", Names(np.zeros(0), np.zeros(0)), rows, np.zeros(IMAGES, int))
    order = Order(split, Sampling(batch_size=BATCH, shuffle=shuffle))
    labels = order.examples(np.arange(5000 * BATCH)) // (IMAGES // CLASSES)
    distinct = [np.mean([len(set(x)) for x in labels.reshape(-1, n).tolist()]) for n in (32, BATCH)]
    counts = np.array([np.bincount(x, minlength=CLASSES) for x in labels.reshape(-1, SPAN * BATCH)])
    return [*(f"{count:.1f}" for count in distinct), f"{counts.mean():.1f} ± {counts.std():.2f}"]


def write(data: str, folder: Path) -> None:
    for name, split in datasets.read(DataSettings(data=data)).splits.items():
        for label in np.unique(split.targets).tolist():
            with (folder / f"{name}-{label}.tfrecord").open("wb") as file:
                for example in np.flatnonzero(split.targets == label).tolist():
                    image = prepared.encode(
                        split, example, prepared.PrepareSettings(short_side=256)
                    )
                    records.write(file, {"image": image, "label": label})


def top1(data: str, shuffle: str, seed: int) -> float:
    """The images are tiny, so a block shrinks to ImageNet's 36 images, and a window to 64."""
    lengths: Any = datasets.read(DataSettings(data=data)).train.rows["length"]
    blocks.BLOCK_BYTES, blocks.STRETCHES = int(36 * lengths.mean()), 64
    with tempfile.TemporaryDirectory() as folder:
        config = trainer.load_config(
            None, data=data, shuffle=shuffle, seed=seed, model_dir=folder, **RUN
        )
        return trainer.train(config)["top1"]


def main(data: str) -> None:
    header = ["Classes in 32 images", f"In {BATCH}", f"Images of a class in {SPAN} steps"]
    harness.print_table(["Shuffle", *header], ([name, *mixing(name)] for name in SHUFFLES))
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write(data, Path(folder))
        for name in SHUFFLES:
            found = [harness.call(None, "benchmarks.order:top1", folder, name, n) for n in SEEDS]
            rows.append([name, *(f"{x:.2%}" for x in (*found, statistics.mean(found)))])
    harness.print_table(["Top-1", *(f"Seed {n}" for n in SEEDS), "Mean"], rows)


if __name__ == "__main__":
    main(sys.argv[1])
