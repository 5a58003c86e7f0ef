"""10 GB from a far bucket, beside MosaicML Streaming: python -m benchmarks.streaming PHOTOS WORK

Each contender is the first of four nodes, with an empty cache. Its libraries are loaded before the
clock starts. Each finished run is kept in WORK, so the command goes on after a peer's failure.
"""

import importlib
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import far_bucket, harness, timing
from pipeline.index.dataset import Names, concatenate
from pipeline.index.stored import store_index
from pipeline.loading import survey
from pipeline.loading.settings import InputSettings
from pipeline.runtime import machine
from pipeline.sources import datasets, prepared, tfds
from pipeline.sources.settings import DataSettings

SHARD, COPIES, NODES, BATCH, EPOCHS, ROUNDS = 4096, 88, 4, 256, 2, 3
IMAGES = SHARD * COPIES
OURS = None, "benchmarks.streaming:measure", "ours"
MOSAIC = "streaming", "benchmarks.peers.mosaic:measure", "mds"
CONTENDERS: dict[str, tuple] = {
    "Ours": (*OURS, {}),
    "Ours, with --cache_limit=1GB": (*OURS, {"cache_limit": "1GB"}),
    "MosaicML Streaming": (*MOSAIC, {}),
    "MosaicML Streaming, shard by shard": (
        *MOSAIC,
        {"shuffle_algo": "py1s", "num_canonical_nodes": NODES},
    ),
}


def write(photos: str, work: Path) -> None:
    """One prepared shard, linked under many names, and the same images in the peer's format."""
    source: Any = datasets.read(DataSettings(data=photos)).train
    small = [
        prepared.encode(source, n, prepared.PrepareSettings(short_side=256))
        for n in range(len(source))
    ]
    for number in range(SHARD):
        (folder := work / "photos" / str(number % len(small))).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.jpg").write_bytes(small[number % len(small)])
    harness.call(
        "streaming", "benchmarks.peers.mosaic:write", f"{work}/photos", f"{work}/mds", COPIES
    )
    prepared.prepare(
        prepared.PrepareSettings(
            data=f"{work}/photos", output=f"{work}/ours", holdout=0, short_side=256
        )
    )
    dataset: Any = datasets.read(DataSettings(data=f"{work}/ours"))
    shard, parts, sizes = work / "ours" / dataset.train.names[0], [], {}
    for number in range(COPIES):
        os.link(shard, shard.with_name(name := f"{shard.name[:-14]}{number:05}-of-{COPIES:05}"))
        text = np.append(
            np.frombuffer(name.encode(), np.uint8), dataset.train.names.text[len(name) :]
        )
        parts.append(replace(dataset.train, names=Names(text, dataset.train.names.bounds)))
        sizes[name] = shard.stat().st_size
    shard.unlink()
    with (work / "ours" / tfds.INDEX).open("wb") as file:
        store_index(file, replace(dataset, train=concatenate(parts)), sizes)


def measure(
    url: str, cache: str, nodes: int, batch: int, step: int, epochs: int, options: dict, size: int
) -> dict[str, float]:
    machine.import_tensorflow()
    importlib.import_module("pipeline.storage.s3")
    from pipeline.loading.loader import Loader, Share

    def batches() -> Iterator[Any]:
        dataset = datasets.open_whole(DataSettings(data=url, cache_dir=cache, **options))
        values = survey.defaults_for(dataset, {"batch_size": batch, "image_size": 224})
        share = Share(batch // nodes, workers=nodes)
        loader = Loader(dataset.train, InputSettings.of(values), share)
        stream = loader.training(step * batch, max(epochs, 1) * size)
        stream.defers_reading_ahead = True  # As in a run.
        for found in loader.iterate(stream):
            yield found["images"]
            stream.read_ahead()

    return timing.streamed(batches, size // batch, epochs)


def main(photos: str, work: Path) -> None:
    if not (work / "ours").exists():
        write(photos, work)
    total, rows = sum(path.stat().st_size for path in (work / "ours").iterdir()), []
    with far_bucket.serving(work) as address:
        keys = {
            "AWS_ACCESS_KEY_ID": "any",
            "AWS_SECRET_ACCESS_KEY": "any",
            "AWS_ENDPOINT_URL": address,
        }
        keys |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}

        def run(name: str, step: int, epochs: int) -> dict[str, float]:
            environment, function, folder, options = CONTENDERS[name]
            with tempfile.TemporaryDirectory(dir=work) as cache:
                arguments = (
                    f"s3://bucket/{folder}",
                    cache,
                    NODES,
                    BATCH,
                    step,
                    epochs,
                    options,
                    IMAGES,
                )
                return harness.call(environment, function, *arguments, **keys)

        def kept(name: str, turn: int, step: int = 0, epochs: int = 0) -> dict[str, float]:
            return harness.kept(work / f"{name} {turn} {step}.json", run, name, step, epochs)

        stride = IMAGES // BATCH // (ROUNDS + 1)
        for name in CONTENDERS:
            whole = kept(name, 0, epochs=EPOCHS)
            starts = [whole, *(kept(name, turn) for turn in range(1, ROUNDS))]
            resumes = [kept(name, turn, (turn + 1) * stride) for turn in range(ROUNDS)]
            print(name, whole, file=sys.stderr, flush=True)
            rows.append(
                [
                    name,
                    *(
                        f"{statistics.median(x['first seconds'] for x in own):.1f}"
                        for own in (starts, resumes)
                    ),
                    f"{whole['first bytes'] / total:.1%}",
                    f"{whole['run bytes'] / total:.1%}",
                    f"{whole['epoch images'] / whole['epoch seconds']:,.0f}",
                    f"{whole['epoch requests']:,}",
                ]
            )
    header = [
        "First batch, s",
        "Resume, s",
        "Bytes by the first batch",
        f"Bytes in {EPOCHS} epochs",
    ]
    harness.print_table([f"{total / 1e9:.1f} GB", *header, "Images/s", "Requests"], rows)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]).absolute())
