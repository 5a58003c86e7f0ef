"""The training input beside other loaders, in images/s: python -m benchmarks.input PHOTOS

PHOTOS has full-size JPEGs in class folders. They are copied until there are COUNT. A second
argument names a folder in which to keep the copies for the next run.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.ours import in_workers
from pipeline.loading import inspection
from pipeline.loading.rate import images_per_second
from pipeline.sources import datasets, prepared, records
from pipeline.sources.settings import DataSettings

COUNT, ROUNDS, SECONDS, LATENCY = 4000, 2, 3.0, 0.002
SLOW_READS = "import os, time\nread = os.pread\nos.pread = lambda *x: time.sleep({}) or read(*x)"
PEERS = "benchmarks.peers.loaders"
AUGMENTATIONS = {
    "RandAugment, magnitude 7": {"randaugment": 7},
    "colour jitter 0.4": {"color_jitter": 0.4},
    "random erasing 0.25": {"random_erasing": 0.25},
    "mixup and CutMix (drawn only)": {"mixup": 0.2, "cutmix": 1},
}


def _loader(data: str, **more: Any) -> Any:
    dataset = datasets.open_dataset(DataSettings(data=data, holdout=0))
    return inspection.open_loader(dataset, {"image_size": 224, "batch_size": 128} | more)


def ours(data: str, seconds: float, latency: float = 0.0, settings: dict | None = None) -> float:
    slow = SLOW_READS.format(latency) if latency else ""
    with in_workers(slow), _loader(data, **settings or {}) as loader:
        batches = loader.iterate(loader.training(0, 2**50))
        return images_per_second((batch["images"] for batch in batches), seconds)


def cached_and_cold(data: str) -> list[float]:
    """Rates over single epochs, from the page cache and from the disk in turn."""
    rates = []
    with _loader(data) as loader:
        os.sync()
        for cold in (False, *[False, True] * 3):
            for path in Path(data).rglob("*.*") if cold else ():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            count = sum(len(b["images"]) for b in loader.iterate(loader.training(0, COUNT)))
            rates.append(count / (time.perf_counter() - began))
    return [statistics.median(rates[1::2]), statistics.median(rates[2::2])]


def _write(photos: str, work: Path) -> None:
    """The same images, as each loader needs them."""
    source: Any = datasets.read(DataSettings(data=photos)).train
    small = prepared.PrepareSettings(short_side=256)
    for kind in ("original", "small"):
        images = [
            source.read(n) if kind == "original" else prepared.encode(source, n, small)
            for n in range(len(source))
        ]
        for number in range(COUNT):
            label = number % len(images)
            (folder := work / kind / str(label)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(images[label])
            with (work / f"{kind}-{number % 8}.tfrecord").open("ab") as file:
                records.write(file, {"image": images[label], "label": label})
        harness.call("loaders", f"{PEERS}:write_ffcv", f"{work}/{kind}", f"{work}/{kind}.beton")
    prepared.prepare(
        prepared.PrepareSettings(
            data=f"{work}/original", output=f"{work}/jpeg", holdout=0, short_side=256
        )
    )


def _median(calls: dict[str, tuple]) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [{name: harness.call(*call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(found[name] for found in rounds) for name in calls}


def main(photos: str, work: str) -> None:
    os.environ["XDG_CACHE_HOME"] = work
    if not Path(work, "jpeg").exists():
        _write(photos, Path(work))
    for data, kind in (("original", "original"), ("jpeg", "small")):
        path, base = f"{work}/{data}", f"{work}/{kind}"
        calls: dict[str, tuple] = {
            "Ours": (None, "benchmarks.input:ours", path, SECONDS),
            "FFCV": ("loaders", f"{PEERS}:ffcv", f"{base}.beton", SECONDS),
            "DALI": ("loaders", f"{PEERS}:dali", base, SECONDS),
            "torchvision": ("loaders", f"{PEERS}:torchvision", base, SECONDS),
            "tf.data's own ops": (None, "benchmarks.peers.tf_data:rate", base, 224, SECONDS),
            "Model Garden": ("garden", f"{PEERS}:model_garden", f"{base}-*.tfrecord", SECONDS),
        }
        calls["Ours, 2 ms a read"] = (*calls["Ours"], LATENCY)
        for name, settings in AUGMENTATIONS.items() if data == "jpeg" else ():
            calls[f"Ours, {name}"] = (*calls["Ours"], 0, settings)
        rates = _median(calls)
        epochs = harness.call(None, "benchmarks.input:cached_and_cold", path)
        rates |= zip(("Ours, one epoch, cached", "Ours, one epoch, cold"), epochs, strict=True)
        size = sum(file.stat().st_size for file in Path(path).rglob("*.*")) / COUNT
        rows = [
            [name, f"{rate:,.0f}", f"{rates['Ours'] / rate:.2f}x"] for name, rate in rates.items()
        ]
        harness.print_table([f"{data}, {size / 1000:.0f} KB", "images/s", "Ours over it"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], [*sys.argv, folder][2])
