"""Puts a run together from its devices, folder, model, input and callbacks, and trains it."""

import contextlib
import dataclasses
import functools
import io
import logging
import math
import time
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from pipeline.errors import Diverged, Stopped
from pipeline.holdout import History
from pipeline.index import Dataset
from pipeline.loader import Loader
from pipeline.survey import Preprocessing
from trainer import (
    callbacks,
    checkpoint,
    console,
    devices,
    memory,
    networks,
    transfer,
)
from trainer.board import Board
from trainer.config import Config
from trainer.devices import Devices
from trainer.evaluation import Evaluator
from trainer.feed import feed
from trainer.loop import Callback, run_loop
from trainer.models import Model, build_model
from trainer.objective import normalize, objective_of
from trainer.profiling import Profiler
from trainer.run_folder import RunFolder
from trainer.schedule import Plan
from trainer.splitting import Division
from trainer.state import Run
from trainer.step import Step
from trainer.team import Team
from trainer.weights import Trained

log = logging.getLogger(__name__)

_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def run(
    config: Config,
    division: Division,
    folder: RunFolder,
    team: Team,
    trained: Trained | None,
) -> dict[str, Any] | None:
    """Trains to the end, from the newest checkpoint if there is one. The chief gets the result."""
    is_chief, dataset = team.cluster.is_chief, division.dataset
    with _explaining_errors(team, config), contextlib.ExitStack() as stack:
        replicas = devices.set_up(config, team.cluster)
        log.info(_headline(config, dataset, replicas))
        run = assemble(config, dataset, replicas, stack, trained)
        run.history = ((trained and trained.history) or History()).after(dataset)
        _resume(run, folder, team)
        _share_faults(run, team)
        team.defer_signals()
        if is_chief:
            folder.begin(config, division.record, run.progress)
            team.note_hang = lambda: folder.note_hang(run.progress.step)
        validation, between_steps = _callbacks(run, folder, team, stack)
        try:
            validation()  # A signal may have cut the last one short.
            inputs = feed(run, replicas, team)
            run_loop(run.step, inputs, run.plan, run.progress, run.stopwatch, between_steps)
        except Diverged:
            folder.note(diverged=True)
            raise
        team.gather(None)  # Every worker's skips have arrived before this does.
    if not is_chief:
        return None
    folder.finish(result := _result(run))
    return result


def assemble(
    config: Any,
    dataset: Dataset,
    replicas: Devices,
    stack: contextlib.ExitStack,
    trained: Trained | None = None,
) -> Run:
    """A run at step 0, from resolved settings. `stack` takes charge of the loaders' threads."""
    share = replicas.share(config.batch_size // config.accumulation_steps)
    objective = objective_of(dataset)
    testing = dataclasses.replace(config, image_size=config.test_size or config.image_size)
    loaders = {
        name: stack.enter_context(Loader(dataset.splits[name], how, share, dataset.skipped[name]))
        for name, how in {"train": config, "validation": testing}.items()
    }
    with replicas.strategy.scope():
        model = _model(config, dataset)
        if not replicas.on_gpu and not config.freeze:
            memory.check_host(model, config, replicas.replicas, replicas.cluster.size)
        averaged = _model(config, dataset) if config.ema_decay else None
        step = Step(model, objective, config, replicas.strategy, averaged)
    if trained:
        transfer.start_from(model, trained, objective, trained.has_seen(dataset.train))
    scored, view = averaged or model, Preprocessing.of(config)
    evaluator = Evaluator(
        lambda images: scored(normalize(images, view), training=False),
        objective,
        loaders["validation"],
        replicas,
        config.xla,
        [weight.value for weight in scored.non_trainable_weights],
    )
    return Run(config, Plan.of(config, dataset), step, evaluator, loaders)


def _model(config: Any, dataset: Dataset) -> Model:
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
    for block in model.branches:
        if block.skippable and config.shallow_until:
            block.silence()  # Or its joining would change the outputs.
    return model


def _resume(run: Run, folder: RunFolder, team: Team) -> None:
    """The chief sends its checkpoint, so the others need not share its disk."""
    saved, packed = folder.checkpoints.latest() if team.cluster.is_chief else None, io.BytesIO()
    if saved and team.links:
        checkpoint.dump(packed, saved)
    _, received = team.broadcast(None, packed.getvalue())
    if saved := saved or (checkpoint.load(io.BytesIO(received)) if received else None):
        run.restore(saved)
        log.info("Resuming from step %s.", f"{run.progress.step:,}")


def _share_faults(run: Run, team: Team) -> None:
    """The chief learns of every unreadable image, to name it, and of a failing disk, to save."""
    run.loaders["validation"].renderer.on_scoring_failure = team.stop_for
    team.on_skip = lambda split, name: run.loaders[split].renderer.skipped.setdefault(name)
    for split, loader in run.loaders.items():
        loader.renderer.on_skip = functools.partial(team.report_skip, split)


def _callbacks(
    run: Run, folder: RunFolder, team: Team, stack: contextlib.ExitStack
) -> tuple[Callback, list[Callback]]:
    """The validation, and all that happens between steps. Only the chief writes."""
    note_progress = functools.partial(callbacks.note_progress, run, team)
    if not team.cluster.is_chief:
        join_in = functools.partial(callbacks.validate, run, team)
        return join_in, [note_progress, join_in]
    first = run.progress.step
    board = Board(folder.path / "tensorboard", first and first + 1)
    screen = console.Console(run.plan, first)
    for close in (board.close, screen.close, folder.checkpoints.wait):
        stack.callback(close)
    if not first:
        callbacks.introduce(run, board, (folder.path / "config.yaml").read_text("utf-8"))
    saving = callbacks.Saving(run, folder, team)
    validation = callbacks.Validation(run, team, folder, board, screen, saving)
    log_line = callbacks.Logging(run, folder, board, screen)
    histograms = functools.partial(callbacks.write_histograms, run, board)
    profiling = (
        [stack.enter_context(Profiler(run, board.path.parent))] if run.config.profile else []
    )
    return validation, [note_progress, *profiling, log_line, histograms, validation, saving]


@contextlib.contextmanager
def _explaining_errors(team: Team, config: Any) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise memory.too_large(
            config, team.cluster.size * devices.hardware(config).replicas
        ) from None
    except _LOST_PEER as error:
        if not team.links:
            raise
        time.sleep(2)  # If the peer said why it left, that ends this process first.
        raise Stopped(
            f"Lost a worker ({error.message.splitlines()[-1][:200]}). {team.positions()}"
        ) from None
    finally:
        team.at("closing", math.inf)  # Uploads have time-outs of their own.


def _headline(config: Any, dataset: Dataset, replicas: Devices) -> str:
    model = config.model if isinstance(config.model, str) else "a custom network"
    targets = f"{dataset.outputs:,} {'classes' if dataset.classes else 'values'}"
    return (
        f"Training {model} on {replicas.description}, {config.precision}, "
        f"XLA {'on' if config.xla else 'off'}; data {config.data or 'arrays'} "
        f"({len(dataset.train):,} + {len(dataset.validation):,} images, {targets}, "
        f"{config.image_size} px); global batch {config.batch_size:,}"
        f"{', batch norm synchronised' if config.sync_bn else ''}; "
        f"{config.optimizer} at a peak rate of {config.learning_rate:.3g}."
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
