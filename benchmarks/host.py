"""How the loader scales, and what the training process costs: python -m benchmarks.host IMAGENETTE

Eight logical CPUs stand in for a node's GPUs. Only the host's share is timed, and not their work.
"""

import os
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
from PIL import Image

import trainer
from benchmarks import harness, ours
from pipeline.loading import inspection
from pipeline.loading.rate import images_per_second
from pipeline.runtime import machine
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings

REPLICAS, SECONDS = 8, 2.0
# ResNet-34's layers, and so its number of variables, but so narrow that a step is quick.
NARROW = {"stem": {"width": 4}, "stages": [[3, 4, 1], [4, 4, 2], [6, 4, 2], [3, 4, 2]]}
NODE = {"model": NARROW, "cpu_replicas": REPLICAS, "defaults": "classic", "holdout": 0, "xla": True}
READY = {"crop": "none", "flip": False, "loader_workers": 2}  # The workers only copy.
TINY = {
    "JPEGs": ("jpg", {}),
    "with RandAugment": ("jpg", {"randaugment": 7}),
    "with colour jitter": ("jpg", {"color_jitter": 0.4}),
    "PNGs": ("png", {}),
    "Validation": ("jpg", None),
}


def tiny_rate(data: str, settings: dict[str, Any] | None) -> float:
    """Without `settings`, of scoring."""
    dataset = datasets.open_dataset(DataSettings(data=data, holdout=0))
    given = {"image_size": 8, "crop": "resized", "batch_size": 128} | (settings or {})
    with inspection.open_loader(dataset, given) as loader:
        stream = loader.scoring() if settings is None else loader.training(0, 2**50)
        slices = stream.dataset()

        def batches() -> Iterator[Any]:
            while True:
                yield from (batch["images"] for batch in loader.iterate(stream, slices))

        return images_per_second(batches(), SECONDS)


def _blank(count: int, size: int) -> dict[str, np.ndarray]:
    return {"x_train": np.ones((count, size, size, 3), np.uint8), "y_train": np.arange(count) % 2}


def _tasks_as_for_photos() -> Any:
    machine.import_tensorflow()
    return mock.patch("pipeline.loading.loader.TASK_IMAGES", 64)


def handing_over() -> list[float]:
    """Images a second, and microseconds of the whole process for each, in all its threads."""
    dataset = datasets.open_whole(DataSettings(), _blank(256, 224))
    with (
        _tasks_as_for_photos(),
        inspection.open_loader(dataset, READY | {"batch_size": 256}) as loader,
    ):
        batches = loader.iterate(loader.training(0, 2**50))
        for count in (50, 400):
            began, busy = time.perf_counter(), time.process_time()
            images = sum(len(next(batches)["images"]) for _ in range(count))
        return [images / (time.perf_counter() - began), (time.process_time() - busy) / images * 1e6]


def whole_loop(folder: str) -> float:
    """Microseconds for each image in the threads that run Python, which bounds the lock's time."""
    patch = _tasks_as_for_photos()
    from pipeline.loading.stream import Stream

    marks, feeders, hand_out = {}, set(), Stream._slice

    def note_thread(*arguments: Any) -> Any:
        feeders.add(threading.get_native_id())
        return hand_out(*arguments)

    def on_step(_: object, run: Any) -> None:
        own = feeders | {thread.native_id for thread in threading.enumerate()}
        paths = (Path(f"/proc/self/task/{thread}/schedstat") for thread in own)
        marks[run.step] = sum(int(x.read_text().split()[0]) for x in paths if x.exists()) / 1000

    batch, first, last = 256 * REPLICAS, 6, 14
    config = trainer.load_config(
        None,
        **NODE | READY,
        batch_size=batch,
        steps=last + 4,
        log_steps=100,
        eval_freq=0,
        model_dir=folder,
    )
    with (
        patch,
        mock.patch.object(Stream, "_slice", note_thread),
        mock.patch("trainer.callbacks.tensorboard.TensorBoard.on_step", on_step),
    ):
        trainer.train(config, _blank(256, 224))
    return (marks[last] - marks[first]) / (last - first) / batch


def launch(counts: list[int]) -> list[float]:
    """Milliseconds of the training thread for each step, at so many steps a call."""
    config = trainer.load_config(None, **NODE, batch_size=64, steps=10**6)
    (run, batches), found = ours.assemble(config, _blank(64, 16)), []
    for count in (1, *counts):
        began = time.thread_time()
        for _ in range(16):
            run.step(batches, count=count)
        found.append((time.thread_time() - began) / 16 / count * 1000)
    return found[1:]


def worker_memory(data: str) -> list[float]:
    """MB that a worker has to itself, and that the batches under way take for each worker."""
    dataset = datasets.open_dataset(DataSettings(data=data, holdout=0))
    with inspection.open_loader(dataset, {"image_size": 224, "batch_size": 128}) as loader:
        for _ in loader.iterate(loader.training(0, 4096)):
            pass
        workers = loader.workers
        parts = psutil.Process(workers.processes[0].process.pid).memory_maps()
        shared = os.fstat(workers.memory.descriptor).st_size
        return [sum(part.anonymous for part in parts) / 1e6, shared / workers.count / 1e6]


def main(imagenette: str, work: Path) -> None:
    for number, path in enumerate(sorted(Path(imagenette, "train").glob("*/*"))):
        image = Image.open(path).convert("RGB").resize((16, 16))
        for ending in ("jpg", "png"):
            (folder := work / ending / path.parent.name).mkdir(parents=True, exist_ok=True)
            image.save(folder / f"{number}.{ending}")
    calls: dict[str, tuple] = {
        name: ("benchmarks.host:tiny_rate", f"{work}/{x}", own) for name, (x, own) in TINY.items()
    }
    calls["JPEGs, in tf.data's own ops"] = (
        "benchmarks.peers.tf_data:rate",
        f"{work}/jpg",
        8,
        SECONDS,
    )
    cores, rows = list(map(str, sorted(os.sched_getaffinity(0)))), []
    for name, call in calls.items():
        one, two = (
            harness.call(None, *call, within=["taskset", "-c", ",".join(cores[:n])]) for n in (1, 2)
        )
        rows.append([name, f"{one:,.0f}", f"{two:,.0f}", f"{two / one:.2f}x"])
    harness.print_table(["16 px to 8 px, images/s", "One core", "Two cores", "Gain"], rows)
    for line, function, *arguments in (
        ("Ready batches: {:,.0f} images/s, {:.1f} us an image", "handing_over"),
        ("The loop on eight devices: {:.1f} us an image", "whole_loop", f"{work}/run"),
        ("A step at 1, 6 and 24 a call: {:.2f}, {:.2f} and {:.2f} ms", "launch", [1, 6, 24]),
        ("A worker: {:.0f} MB, and {:.0f} MB of batches", "worker_memory", imagenette),
    ):
        found = harness.call(None, f"benchmarks.host:{function}", *arguments)
        print(str(line).format(*np.atleast_1d(found)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(os.path.abspath(sys.argv[1]), Path(scratch))
