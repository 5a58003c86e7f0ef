"""Indexing at ImageNet's size and at ten times that: python -m benchmarks.scale PHOTOS

Shards of tiny JPEGs are hard links to one shard, so they come from the page cache. PHOTOS, real
photos in class folders, are written in every layout to count the bytes that an index reads.
"""

import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks import harness
from pipeline.loading import inspection
from pipeline.runtime import machine
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings

SHARDS, PER_SHARD = 1024, 1251  # 1,281,024 images.


def start(data: str) -> list[float]:
    """Seconds, CPU seconds, peak MB and bytes read, for opening the data as a run does."""
    process = psutil.Process()
    read, began = process.io_counters().read_chars, time.perf_counter()
    busy = time.process_time()
    datasets.open_dataset(DataSettings(data=data)).fingerprint()
    seconds = time.perf_counter() - began
    # Not getrusage, whose peak a child inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return [
        seconds,
        time.process_time() - busy,
        peak / 1024,
        process.io_counters().read_chars - read,
    ]


def bytes_read(data: str) -> int:
    """Of a first index, once the libraries that it imports are loaded."""
    for cache in ("first", "second"):
        os.environ["XDG_CACHE_HOME"] = f"{data}-{cache}"
        *_, read = start(data)
    return int(read)


def memory_through_an_epoch(data: str) -> list[int]:
    """Resident MB after each fifth."""
    dataset = datasets.open_dataset(DataSettings(data=data))
    with inspection.open_loader(dataset, {"crop": "resized", "image_size": 16}) as loader:
        batches = loader.iterate(loader.training(0, len(loader.split)))
        sizes = [psutil.Process().memory_info().rss >> 20 for _ in batches]
    return sizes[len(sizes) // 5 - 1 :: len(sizes) // 5]


def _write_tiny(work: Path) -> None:
    from tests import layouts, support

    image = support.encode(support.Image.new("RGB", (16, 16), "teal"))
    # A comment makes each of a shard's images another, so that there is something to hold out.
    images = [image[:2] + b"\xff\xfe\0\x06%04d" % n + image[2:] for n in range(2 * PER_SHARD)]
    rows = [(f"n01440764_{n}", layouts.SYNSETS[n % 3], data) for n, data in enumerate(images)]
    for layout, pattern in (("TFRecords", "train-00000*"), ("WebDataset", "*train-0000*")):
        writer = (layouts.NAMED | layouts.NUMBERED)[layout]
        shard = next(writer(work / f"one {layout}", {"train": rows, "val": rows[:3]}).glob(pattern))
        for name, count in ((layout, SHARDS), (f"{layout} x 10", 10 * SHARDS)):
            (work / name).mkdir()
            for number in range(count):
                os.link(shard, work / name / f"train-{number:05}-of-{count:05}{shard.suffix}")
    inner = layouts.tar(((f"{n}.JPEG", x) for n, _, x in rows[:PER_SHARD]), format=1)
    outer = layouts.tar(((f"n{number:08}.tar", inner) for number in range(SHARDS)), format=1)
    support.write(work / "official tar" / "ILSVRC2012_img_train.tar", outer)
    for number in range(SHARDS):
        first = support.write(work / "folders" / f"n{number:08}" / "0.JPEG", images[number])
        for name, _, _ in rows[1:PER_SHARD]:
            os.link(first, first.with_name(f"{name}.JPEG"))
    _write_table(work / "folders and a table", work / "folders")


def _write_table(root: Path, source: Path) -> None:
    """Folders that are only parts, and a table with another machine's paths, labels and groups."""
    root.mkdir()
    with (root / "labels.csv").open("w") as table:
        table.write("path,patient_id,label,width\n")
        for part in range(SHARDS):
            (folder := root / f"part_{part}").mkdir()
            for number in range(PER_SHARD):
                path = folder / f"IMG_{part * PER_SHARD + number:08}.jpg"
                os.link(source / f"n{part:08}" / "0.JPEG", path)
                table.write(
                    f"/mnt/scans/{path.name},P{part}-{number // 8},kind{number % 1000},16\n"
                )


def main(photos: str, work: Path) -> None:
    machine.import_tensorflow()
    from tests import layouts

    images = [path.read_bytes() for path in sorted(Path(photos).glob("*/*"))]
    rows = [(str(n), layouts.SYNSETS[n % 3], image) for n, image in enumerate(images)]
    reads = {}
    for layout, writer in (layouts.NAMED | layouts.NUMBERED).items():
        if layout in (
            "folders",
            "official tars",
            "WebDataset",
            "TFRecords",
            "TFDS",
            "CSV",
            "Parquet",
            "zip",
        ):
            (work / "photos" / layout).mkdir(parents=True)
            data = writer(work / "photos" / layout / "data", {"train": rows[3:], "val": rows[:3]})
            reads[layout] = harness.call(None, "benchmarks.scale:bytes_read", str(data))
    mean = sum(map(len, images)) / len(images) / 1000
    harness.print_table(
        [f"Photos of {mean:.0f} KB", "KB read for each"],
        [[k, f"{v / len(rows) / 1000:.1f}"] for k, v in reads.items()],
    )

    def measure(name: str) -> list[str]:
        os.environ["XDG_CACHE_HOME"] = str(cache := work / "cache" / name)
        first, later = (
            harness.call(None, "benchmarks.scale:start", str(work / name)) for _ in range(2)
        )
        size = sum(path.stat().st_size for path in cache.glob("*/indexes/*"))
        return [name, *(f"{x:.1f}" for x in (*first[:2], later[0], size / 1e6, first[2]))]

    _write_tiny(work)
    header = [
        "Layout",
        "First start, s",
        "CPU, s",
        "Later start, s",
        "Index, MB",
        "Peak memory, MB",
    ]
    names = [
        "one TFRecords",
        "TFRecords",
        "WebDataset",
        "official tar",
        "folders",
        "folders and a table",
        "TFRecords x 10",
    ]
    harness.print_table(header, map(measure, names))
    sizes = harness.call(None, "benchmarks.scale:memory_through_an_epoch", str(work / "TFRecords"))
    print("Resident MB through an epoch:", sizes)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))
