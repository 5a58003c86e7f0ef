"""The training input beside other loaders, in images/s: python -m benchmarks.input PHOTOS

PHOTOS has full-size JPEGs in class folders. They are copied until there are COUNT.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness
from benchmarks.timing import images_per_second
from pipeline import datasets, inspect, records, shards
from pipeline.settings import InputSettings

COUNT, ROUNDS, SECONDS, LATENCY = 4000, 2, 4.0, 0.002
PEERS = "benchmarks.peers.loaders"
AUGMENTATIONS = {
    "RandAugment, magnitude 7": {"randaugment": 7},
    "colour jitter 0.4": {"color_jitter": 0.4},
    "random erasing 0.25": {"random_erasing": 0.25},
    "mixup and CutMix (drawn only)": {"mixup": 0.2, "cutmix": 1},
}


def _loader(data: str, **more: Any) -> Any:
    settings = InputSettings(data=data, holdout=0, image_size=224, batch_size=128, **more)
    return inspect.open_loader(datasets.open_dataset(settings), settings)


def ours(data: str, seconds: float, latency: float = 0.0, settings: dict | None = None) -> float:
    with _loader(data, **settings or {}) as loader:
        if latency:
            pread = os.pread
            os.pread = lambda *arguments: time.sleep(latency) or pread(*arguments)  # type: ignore[func-returns-value]
        return images_per_second(
            (b["images"] for b in loader.iterate(loader.training(0, 2**50))), seconds
        )


def one_epoch(data: str, cold: bool) -> float:
    """Every image is read once, from the disk if `cold`."""
    with _loader(data) as loader:
        for epoch in range(2):
            os.sync()
            for path in Path(data).rglob("*.*") if cold and epoch else ():
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            began = time.perf_counter()
            count = sum(len(b["images"]) for b in loader.iterate(loader.training(0, COUNT)))
        return count / (time.perf_counter() - began)


def _write(photos: str, work: Path) -> None:
    """The same images, as each loader needs them."""
    source: Any = datasets.read(InputSettings(data=photos)).train
    small = shards.PrepareSettings()
    for kind in ("original", "small"):
        images = [
            source.read(n) if kind == "original" else shards.encode(source, n, small)
            for n in range(len(source))
        ]
        for number in range(COUNT):
            label = number % len(images)
            (folder := work / kind / str(label)).mkdir(parents=True, exist_ok=True)
            (folder / f"{number}.jpg").write_bytes(images[label])
            with (work / f"{kind}-{number % 8}.tfrecord").open("ab") as file:
                records.write(file, {"image": images[label], "label": label})
        harness.call(
            "loaders", f"{PEERS}:write_ffcv", f"{work}/{kind}", f"{work}/{kind}.beton", "jpg"
        )
    harness.call("loaders", f"{PEERS}:write_ffcv", f"{work}/small", f"{work}/raw.beton", "raw")
    for encoding in ("jpeg", "bmp"):
        output = f"{work}/{encoding}"
        shards.prepare(
            shards.PrepareSettings(
                data=f"{work}/original", output=output, encoding=encoding, holdout=0
            )
        )


def _median(calls: dict[str, tuple]) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    rounds = [{name: harness.call(*call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: statistics.median(found[name] for found in rounds) for name in calls}


def main(photos: str, work: str) -> None:
    os.environ["XDG_CACHE_HOME"] = work
    _write(photos, Path(work))
    for data, kind in (("original", "original"), ("jpeg", "small"), ("bmp", "raw")):
        path, base = f"{work}/{data}", f"{work}/{kind}"
        calls: dict[str, tuple] = {
            "Ours": (None, "benchmarks.input:ours", path, SECONDS),
            "FFCV": ("loaders", f"{PEERS}:ffcv", f"{base}.beton", SECONDS),
        }
        if kind != "raw":
            calls |= {
                "DALI": ("loaders", f"{PEERS}:dali", base, SECONDS),
                "torchvision": ("loaders", f"{PEERS}:torchvision", base, SECONDS),
                "Model Garden": ("garden", f"{PEERS}:model_garden", f"{base}-*.tfrecord", SECONDS),
            }
        rates = _median(calls | {"Ours, 2 ms a read": (*calls["Ours"], LATENCY)})
        for name, cold in (("Ours, one epoch, cached", False), ("Ours, one epoch, cold", True)):
            rates[name] = harness.call(None, "benchmarks.input:one_epoch", path, cold)
        for name, settings in AUGMENTATIONS.items() if data == "jpeg" else ():
            rates[f"Ours, {name}"] = harness.call(*calls["Ours"], 0, settings)
        size = sum(file.stat().st_size for file in Path(path).rglob("*.*")) / COUNT
        rows = [
            [name, f"{rate:,.0f}", f"{rates['Ours'] / rate:.2f}x"] for name, rate in rates.items()
        ]
        harness.print_table([f"{data}, {size / 1000:.0f} KB", "images/s", "Ours over it"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
