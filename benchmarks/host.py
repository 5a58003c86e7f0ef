"""How the loader scales, and what the training process costs: python -m benchmarks.host IMAGENETTE

Eight logical CPUs stand in for a node's GPUs. Only the host's share is timed, and not their work.
"""

import contextlib
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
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
NARROW = {
    "stem": {"width": 4, "kernel": 3, "stride": 8},
    "stages": [[3, 4, 1], [4, 4, 2], [6, 4, 2], [3, 4, 2]],
}
NODE = {"model": NARROW, "cpu_replicas": REPLICAS, "defaults": "classic", "holdout": 0, "xla": True}
READY = {"loader_workers": 2}
NO_WORK = "from pipeline.loading import batches\nbatches.fill = lambda *_: None"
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


@contextlib.contextmanager
def python_time() -> Iterator[Callable[[], float]]:
    """Yields a clock, in microseconds of processor time, which bounds that with the lock held.

    It counts Python's own threads whole, system calls and all, and tf.data's while in Python.
    Meanwhile the loader's workers hand every block back at once.
    """
    machine.import_tensorflow()
    from tensorflow.python.ops import script_ops

    spent, call = [0.0], script_ops.FuncRegistry.__call__

    def timed(*arguments: Any) -> Any:
        began = time.thread_time()
        try:
            return call(*arguments)
        finally:
            spent[0] += time.thread_time() - began

    def clock() -> float:
        own = (x.ident or 0 for x in threading.enumerate() if not x.name.startswith("Dummy"))
        return 1e6 * (
            spent[0] + sum(time.clock_gettime(time.pthread_getcpuclockid(x)) for x in own)
        )

    with (
        ours.in_workers(NO_WORK),
        mock.patch.object(script_ops.FuncRegistry, "__call__", timed),
        mock.patch("pipeline.loading.loader.TASK_IMAGES", 64),  # As for ImageNet's photos.
    ):
        yield clock


def handing_over() -> list[float]:
    """Images a second, and for each the microseconds of `python_time` and of the whole process."""
    dataset = datasets.open_whole(DataSettings(), _blank(2048, 224))
    with (
        python_time() as clock,
        inspection.open_loader(dataset, READY | {"batch_size": 256}) as loader,
    ):
        batches = loader.iterate(loader.training(0, 2**50))
        for count in (50, 800):
            began, locked, busy = time.perf_counter(), clock(), time.process_time()
            images = sum(len(next(batches)["images"]) for _ in range(count))
        whole = (time.process_time() - busy) * 1e6
        return [images / (time.perf_counter() - began), (clock() - locked) / images, whole / images]


def whole_loop(folder: str) -> float:
    """Microseconds of `python_time` for each image, in `trainer.train` with one step a call."""
    batch, first, last = 256 * REPLICAS, 6, 10
    marks: dict[int, float] = {}
    settings = NODE | READY | {"batch_size": batch, "steps": last + 2, "log_steps": 100}
    config = trainer.load_config(None, **settings, eval_freq=0, flip=False, model_dir=folder)
    with (
        python_time() as clock,
        mock.patch(
            "trainer.callbacks.tensorboard.TensorBoard.on_step",
            lambda _, run: marks.update({run.step: clock()}),
        ),
    ):
        trainer.train(config, _blank(2048, 224))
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
        ("Ready batches: {:,.0f} images/s, {:.1f} us an image, {:.1f} in all", "handing_over"),
        ("The loop on eight devices: {:.1f} us an image", "whole_loop", f"{work}/run"),
        ("A step at 1, 6 and 24 a call: {:.2f}, {:.2f} and {:.2f} ms", "launch", [1, 6, 24]),
        ("A worker: {:.0f} MB, and {:.0f} MB of batches", "worker_memory", imagenette),
    ):
        found = harness.call(None, f"benchmarks.host:{function}", *arguments)
        print(str(line).format(*np.atleast_1d(found)), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(os.path.abspath(sys.argv[1]), Path(scratch))
