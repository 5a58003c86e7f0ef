"""Our side of the benchmarks, through the same parts that `trainer.main` puts together."""

import atexit
import contextlib
import itertools
from typing import Any

import numpy as np

from benchmarks.timing import step_seconds
from pipeline import datasets, machine
from pipeline.index import Dataset
from trainer import Config

_OPEN = contextlib.ExitStack()
atexit.register(_OPEN.close)


def assemble(config: Config, dataset: Dataset) -> tuple[Any, Any]:
    """A run at step 0, and its batches."""
    machine.import_tensorflow()
    from trainer import defaults, devices, training

    replicas = devices.set_up(config)
    config = defaults.resolve(config, dataset, {})
    config = defaults.for_devices(config, replicas.replicas, replicas.precision, replicas.on_gpu)
    run = training.assemble(config, dataset, replicas, _OPEN)
    loader = run.loaders["train"]
    return run, loader.iterate(replicas.distribute(loader.training(0, 2**40)))


def step_times(name: str, size: int, batch: int, classes: int, seconds: float) -> list[float]:
    images = np.random.default_rng(0).integers(0, 256, (batch, size, size, 3), np.uint8)
    arrays = {"x_train": images, "y_train": np.eye(classes)[np.arange(batch) % classes]}
    config = Config(model=name, batch_size=batch, image_size=size, crop="none", holdout=0)
    run, batches = assemble(config, datasets.open_dataset(config, arrays))
    same = itertools.repeat(next(batches))
    return step_seconds(lambda: (run.step(same, 0.01), run.step.read_metrics()), seconds)


def losses(settings: dict[str, Any], rates: list[float], save_to: str) -> list[float]:
    """The loss of each step. Saves the initial weights and the batches for a reference to use."""
    config = Config(**settings)
    run, batches = assemble(config, datasets.open_dataset(config))
    weights = {k.removeprefix("model/"): v for k, v in run.snapshot(False).arrays.items()}
    data = run.loaders["train"].batch(np.arange(len(rates) * run.plan.batch_size))
    images = (data["images"] - np.array(run.config.mean)) / run.config.std
    images, labels = (np.stack(np.split(a, len(rates))) for a in (images, data["targets"]))
    np.savez(save_to, images=images, labels=labels, **weights)
    found = []
    for rate in rates:
        run.step(batches, rate)
        found.append(run.step.read_metrics()["loss"])
    return found
