"""Puts a run together from its devices, folder, model, input and callbacks, and trains it."""

import contextlib
import functools
import logging
from typing import Any

import tensorflow as tf

from pipeline import files, schema
from pipeline.errors import InputError
from pipeline.index import Dataset
from pipeline.loader import Loader
from trainer import callbacks, checkpoint, console, defaults, devices, networks, signals
from trainer.board import Board
from trainer.config import Config
from trainer.devices import Devices
from trainer.evaluation import Evaluator
from trainer.loop import Callback, run_loop
from trainer.models import build_model
from trainer.objective import objective_of
from trainer.run_folder import RunFolder, refuse_changes
from trainer.schedule import Plan
from trainer.state import Run
from trainer.step import Step

log = logging.getLogger(__name__)


def run(config: Config, dataset: Dataset) -> dict[str, Any]:
    """Trains to the end, from the newest checkpoint if there is one, and returns the result."""
    replicas, folder = devices.set_up(config), RunFolder(defaults.model_dir(config))
    data = dataset.fingerprint()
    with contextlib.ExitStack() as stack:
        if not folder.result():  # A finished run is only read, and may be read-only.
            stack.enter_context(files.claim(folder.path, "training", "--model_dir"))
        earlier = folder.earlier()
        refuse_changes(folder, "other data", earlier.get("data", {}), data)
        config = defaults.resolve(config, dataset, replicas, earlier.get("settings", {}))
        refuse_changes(folder, "another recipe", earlier.get("settings", {}), schema.fixed(config))
        if result := folder.result():
            log.info(
                "The run in %s has already finished: %s.", folder.path, console.summary(result)
            )
            return result
        log.info(_headline(config, dataset, replicas))
        run = assemble(config, dataset, replicas, stack)
        if saved := folder.checkpoints.latest():
            run.restore(saved)
            log.info("Resuming from step %s.", f"{run.progress.step:,}")
        del saved
        folder.begin(config, data, run.progress)
        _train(run, replicas, folder)
        folder.finish(result := _result(run))
    log.info("Finished: %s. The run is in %s.", console.summary(result), folder.path)
    return result


def assemble(config: Any, dataset: Dataset, replicas: Devices, stack: contextlib.ExitStack) -> Run:
    """A run at step 0, from resolved settings. `stack` takes charge of the loaders' threads."""
    share, objective = (
        replicas.share(config.batch_size // config.accumulation_steps),
        objective_of(dataset),
    )
    loaders = {
        name: stack.enter_context(Loader(split, config, share, dataset.skipped[name]))
        for name, split in dataset.splits.items()
    }
    with replicas.strategy.scope():
        model = build_model(
            networks.find(config.model),
            config.image_size,
            config.channels,
            dataset.outputs,
            seed=config.seed,
            precision=config.precision,
            sync_bn=config.sync_bn,
            zero_init_residual=config.zero_init_residual,
        )
        step = Step(model, objective, config, replicas.strategy)
    evaluator = Evaluator(model, objective, loaders["validation"], replicas, config.xla)
    return Run(config, Plan.of(config, dataset), step, evaluator, loaders)


def _train(run: Run, replicas: Devices, folder: RunFolder) -> None:
    plan, first = run.plan, run.progress.step
    with (
        signals.deferred() as stop,
        contextlib.closing(Board(folder.path / "tensorboard", first and first + 1)) as board,
        contextlib.closing(console.Console(plan, first)) as screen,
    ):
        if not first:
            callbacks.introduce(run, board, (folder.path / "config.yaml").read_text("utf-8"))
        saving = callbacks.Saving(run, folder, stop)
        validation = callbacks.Validation(run, folder, board, screen, saving)
        between_steps: list[Callback] = [
            callbacks.Logging(run, folder, board, screen),
            functools.partial(callbacks.write_histograms, run, board),
            validation,
            saving,
        ]
        samples = run.loaders["train"].training(
            first * plan.batch_size, plan.steps * plan.batch_size
        )
        try:
            validation()  # A signal may have cut the last one short.
            run_loop(
                run.step,
                run.loaders["train"].iterate(replicas.distribute(samples)),
                plan,
                run.progress,
                run.stopwatch,
                between_steps,
            )
        except tf.errors.ResourceExhaustedError:
            raise InputError(too_large(run.config, replicas.replicas)) from None
        finally:
            folder.checkpoints.wait()


def too_large(config: Any, replicas: int) -> str:
    """What to do about a batch that does not fit in the device's memory."""
    each, passes = config.batch_size // replicas, config.accumulation_steps
    more = next((n for n in range(2 * passes, each + 1) if each % n == 0), None)
    fix = (
        f"Pass --accumulation_steps={more}, which keeps the batch size"
        if more
        else "Lower --image_size"
    )
    return f"{each // passes} images at a time do not fit in the device's memory. {fix}."


def _headline(config: Any, dataset: Dataset, replicas: Devices) -> str:
    model = config.model if isinstance(config.model, str) else "a custom network"
    targets = f"{dataset.outputs:,} {'classes' if dataset.classes else 'values'}"
    return (
        f"Training {model} on {replicas.description}, {config.precision}, "
        f"XLA {'on' if config.xla else 'off'}; data {config.data or 'arrays'} "
        f"({len(dataset.train):,} + {len(dataset.validation):,} images, {targets}, "
        f"{config.image_size} px); global batch {config.batch_size:,}."
    )


def _result(run: Run) -> dict[str, Any]:
    return {
        **run.progress.validation,
        "parameters": sum(weight.shape.num_elements() for weight in run.step.weights.values()),
        "train_examples": run.plan.examples,
        "skipped": sorted(
            name for loader in run.loaders.values() for name in loader.renderer.skipped
        ),
        "train_seconds": round(run.progress.train_seconds, 3),
        "weights_sha256": checkpoint.weights_sha256(run.snapshot(optimizer=False).arrays),
    }
