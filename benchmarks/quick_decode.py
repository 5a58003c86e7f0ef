"""Whether the quick decode and resize cost accuracy: python -m benchmarks.quick_decode PHOTOS DATA

Published weights score the same crops of PHOTOS (folders named by synset) made either way, and a
small network is trained on DATA either way.
"""

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np
from PIL import Image

import trainer
from benchmarks import harness
from pipeline.images import decode
from pipeline.loading import inspection
from pipeline.runtime import machine
from pipeline.sources import datasets, imagenet, prepared
from pipeline.sources.settings import DataSettings
from trainer.config.networks import Network, Stage, Stem

CROPS, SEEDS = 1200, 6
SMALL = Network(Stem(3, 16, 2, max_pool=False), (Stage(1, 16, 2), Stage(1, 32, 2), Stage(1, 64, 2)))


@contextlib.contextmanager
def exact() -> Iterator[None]:
    """Pillow's full decode and antialiased resize in place of the short cuts."""
    full = decode.decode

    def resize_into(crop: np.ndarray, out: np.ndarray, mirror: bool) -> None:
        resized = Image.fromarray(crop.squeeze()).resize(out.shape[:2], Image.Resampling.BILINEAR)
        out[:] = np.atleast_3d(np.asarray(resized))[:, :: -1 if mirror else 1]

    with (
        mock.patch("pipeline.images.jpeg.plain_frame", lambda data: None),
        mock.patch("pipeline.images.decode.decode", lambda data, *_, **__: full(data)),
        mock.patch("pipeline.images.crops.resize_into", resize_into),
    ):
        yield


def hits(data: str, path: str) -> np.ndarray:
    """Which of the first training crops the published weights get right."""
    dataset = datasets.open_dataset(DataSettings(data=data, holdout=0))
    with inspection.open_loader(dataset, {"image_size": 224, "loader_workers": 0}) as loader:
        batch = loader.batch(np.arange(CROPS))
    np.save(path, batch["images"])
    synsets = sorted(set(imagenet.synsets()))
    found = harness.call("torch", "benchmarks.peers.timm_step:predict", "resnet18.a1_in1k", path)
    return np.array(synsets)[found] == np.array(dataset.classes)[batch["targets"]]


def main(photos: str, data: str, work: str) -> None:
    machine.import_tensorflow()
    prepared.prepare(
        prepared.PrepareSettings(data=photos, output=f"{work}/prepared", holdout=0, short_side=256)
    )
    rows, trained = [], {}
    for name, way in (("exact", exact), ("quick", contextlib.nullcontext)):
        with way():
            rows.append((name, hits(photos, f"{work}/x.npy")))
            settings: dict[str, Any] = {
                "data": data,
                "model": SMALL,
                "image_size": 64,
                "epochs": 2,
                "min_crop_area": 0.35,
                "defaults": "classic",
                "learning_rate": 0.1,
            }
            settings |= {"eval_freq": 0, "histogram_freq": 0}
            configs = (
                trainer.load_config(
                    seed=s, model_dir=f"{work}/{name}{s}", loader_workers=0, **settings
                )
                for s in range(SEEDS)
            )
            trained[name] = [100 * trainer.train(config)["top1"] for config in configs]
    rows.append(("prepared, other crops", hits(f"{work}/prepared", f"{work}/x.npy")))
    harness.print_table(
        ["Crops", "Top-1 of published weights"], [[n, f"{np.mean(h):.1%}"] for n, h in rows]
    )
    harness.print_table(
        ["Trained on", "Top-1 by seed, %", "Mean"],
        [
            [n, ", ".join(f"{x:.1f}" for x in t), f"{statistics.mean(t):.1f}"]
            for n, t in trained.items()
        ],
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], sys.argv[2], folder)
