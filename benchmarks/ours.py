"""Our side of the benchmarks, through the same parts that `trainer.main` puts together."""

import atexit
import contextlib
import gzip
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.timing import STEPS_A_WAIT, step_seconds
from pipeline.runtime import machine, schema
from trainer import Config
from trainer.config import hardware
from trainer.config.settings import GROUPS
from trainer.distributed.cluster import Cluster
from trainer.training.request import Request

ALONE = Cluster()
_OPEN = contextlib.ExitStack()
atexit.register(_OPEN.close)


def assemble(
    config: Config, arrays: dict[str, np.ndarray] | None = None, cluster: Cluster = ALONE
) -> tuple[Any, Any]:
    """A run at step 0, and its batches."""
    machine.import_tensorflow()
    from trainer.distributed import devices
    from trainer.training import assembly

    request = Request(schema.check(GROUPS, schema.plain(config)), arrays)
    dataset = request.open_data({})[0].dataset
    settings = request.settings(
        dataset, hardware.together([devices.hardware(request.devices)] * cluster.size)
    )
    replicas = devices.set_up(settings.devices, cluster)
    run = assembly.assemble(settings, dataset, replicas, _OPEN)
    loader = run.loaders["train"]
    stream = loader.training(0, 2**40, draws=run.step.backward.draws)
    return run, loader.iterate(stream, replicas.distribute(stream.dataset()))


def step_at(run: Any, batches: Any, rate: float, shallow: bool = False) -> None:
    """One step at this rate, in place of the schedule's. Use it for all steps of a run, or none."""
    import tensorflow as tf

    if not hasattr(run.step.rate, "variable"):
        with run.step.strategy.scope():
            variable = tf.Variable(0.0)
        run.step.rate = lambda done: variable.value()
        run.step.rate.variable = variable
    run.step.rate.variable.assign(rate)
    run.step(batches, shallow)


def again_and_again(batch: Any) -> Any:
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensors(batch).repeat()
    on_gpu = tf.data.experimental.prefetch_to_device("GPU:0") if machine.has_gpu() else None
    return iter(dataset.apply(on_gpu) if on_gpu else dataset)


def on_noise(classes: int, cluster: Cluster = ALONE, **settings: Any) -> tuple[Any, Any]:
    """A classic run, and an iterator that repeats one batch."""
    config = Config(
        defaults="classic",
        strategy="one_device" if cluster.size == 1 else "multi_worker",
        crop="none",
        holdout=0,
        learning_rate=0.01,
        steps=10**9,
        warmup=0,
        **settings,
    )
    batch, size = settings["batch_size"], settings["image_size"]
    images = np.random.default_rng(0).integers(0, 256, (batch, size, size, 3), np.uint8)
    arrays = {"x_train": images, "y_train": np.eye(classes)[np.arange(batch) % classes]}
    machine.import_tensorflow()
    # A program may be written for a larger machine.
    with mock.patch("trainer.training.memory.fewest_passes", return_value=1):
        run, batches = assemble(config, arrays, cluster)
    return run, again_and_again(next(batches))


def step_times(
    name: str, size: int, batch: int, classes: int, seconds: float, precision: str = "float32"
) -> list[float]:
    settings = {"model": name, "precision": precision, "optimizer": "sgd"}
    run, same = on_noise(classes, ALONE, batch_size=batch, image_size=size, **settings)
    return step_seconds(lambda: (run.step(same), run.step.read_metrics()), seconds)


def _for_gpu(size: int, batch: int, optimizer: str) -> tuple[Any, Any]:
    settings = {"optimizer": optimizer, "precision": "bfloat16", "xla": True}
    return on_noise(1000, ALONE, batch_size=batch, image_size=size, **settings)


def gpu_step_times(size: int, batch: int, optimizer: str, seconds: float) -> list[float]:
    run, same = _for_gpu(size, batch, optimizer)

    def steps() -> None:
        run.step(same, count=STEPS_A_WAIT)
        run.step.read_metrics()

    return step_seconds(steps, seconds)


def write_program(size: int, batch: int, optimizer: str, path: str) -> None:
    """Saves the step, update included, for `benchmarks.replay`."""
    run, same = _for_gpu(size, batch, optimizer)
    import tensorflow as tf

    @tf.function(jit_compile=True, autograph=False)
    def step(images: tf.Tensor, targets: tf.Tensor) -> None:
        batch = {"images": images, "targets": targets}
        *gradients, metrics = run.step.backward(batch, None, False, "float32")
        run.step.update(gradients, metrics, False)

    inputs = list(map(next(same).get, ("images", "targets")))
    with mock.patch.object(machine, "has_gpu", return_value=True):  # No short cuts for a CPU.
        text = step.experimental_get_compiler_ir(*inputs)(stage="stablehlo")
    # JAX's GPU compiler refuses a copy, which StableHLO lacks. A cast to the same type is one.
    text = text.replace("mhlo.copy", "stablehlo.convert")
    variables = {id(v.handle): v for v in (*run.variables(optimizer=True).values(), run.step.done)}
    captured = [variables[id(h)] for h in step.get_concrete_function(*inputs).captured_inputs]
    # An array is described by its one value, or left for the replay to draw at random.
    arrays = [x.numpy() for x in inputs + captured]
    arguments = [(a.shape, a.dtype.name, None if np.ptp(a) else a.flat[0].item()) for a in arrays]
    # The program returns the variables that it changes, in the order in which it takes them.
    only_read = id(run.step.updater.loss_scale), id(run.step.updater.late_updates)
    updates = [n for n, v in enumerate(captured, len(inputs)) if id(v) not in only_read]
    with gzip.open(path, "wt") as file:
        json.dump({"stablehlo": text, "arguments": arguments, "updates": updates}, file)


def losses(settings: dict[str, Any], rates: list[float], save_to: str) -> list[float]:
    """The loss of each step. Saves the initial weights and the batches for a reference to use."""
    config = Config(defaults="classic", **settings)
    run, batches = assemble(config)
    weights = {k.removeprefix("model/"): v for k, v in run.snapshot(False).arrays.items()}
    data = run.loaders["train"].batch(np.arange(len(rates) * run.plan.batch_size))
    images = (
        data["images"] - np.array(run.settings.preprocessing.mean)
    ) / run.settings.preprocessing.std
    images, labels = (np.stack(np.split(a, len(rates))) for a in (images, data["targets"]))
    np.savez(save_to, images=images, labels=labels, **weights)
    found = []
    for rate in rates:
        step_at(run, batches, rate)
        found.append(run.step.read_metrics()["loss"])
    return found


@contextlib.contextmanager
def in_workers(code: str) -> Iterator[None]:
    """Has the loader's workers run `code` as they start."""
    with tempfile.TemporaryDirectory() as folder, mock.patch("sys.path", [folder, *sys.path]):
        Path(folder, "sitecustomize.py").write_text(code)
        yield
