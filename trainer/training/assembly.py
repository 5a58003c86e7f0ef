"""Puts a run together from its devices, folder, model, input and callbacks, and trains it."""

import contextlib
import functools
import io
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import tensorflow as tf

from pipeline.errors import Diverged, InputError, Stopped
from pipeline.index.dataset import Dataset
from pipeline.index.holdout import History
from pipeline.loading import survey
from pipeline.loading.loader import Loader, wants_workers
from pipeline.loading.settings import InputSettings
from pipeline.loading.workers import Workers
from trainer.callbacks.callback import Callback
from trainer.callbacks.input_wait import InputWait
from trainer.callbacks.logs import Logs
from trainer.callbacks.metrics import Metrics
from trainer.callbacks.profiler import Profiler
from trainer.callbacks.progress import ProgressBar
from trainer.callbacks.saving import Saving
from trainer.callbacks.tensorboard import TensorBoard
from trainer.callbacks.validation import Validation
from trainer.callbacks.watchdog import Watchdog
from trainer.config.networks import STORED, KerasNetwork
from trainer.config.plan import Plan
from trainer.config.settings import Settings
from trainer.distributed import collectives, contexts, devices
from trainer.distributed.devices import Devices
from trainer.distributed.team import Team
from trainer.inference.evaluator import Evaluator
from trainer.models import foreign
from trainer.models.blocks import Model, by_name
from trainer.models.builder import build_model
from trainer.models.layers import normalize
from trainer.runs import checkpoint
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.division import Division
from trainer.runs.folder import RunFolder
from trainer.tasks.known import TASKS
from trainer.tasks.task import Scores, Task
from trainer.training import memory, schedule
from trainer.training.extras import NO_EXTRAS, Extras
from trainer.training.feed import feed
from trainer.training.loop import run_loop
from trainer.training.run import Run
from trainer.training.step import Step
from trainer.weights import transfer
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)

_LOST_PEER = (
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
)


def train(
    settings: Settings,
    division: Division,
    folder: RunFolder,
    team: Team,
    trained: TrainedModel | None,
    extras: Extras,
) -> Scores | None:
    """Trains to the end, from the newest checkpoint if there is one. The chief gets the result."""
    with _explaining_errors(team, settings), contextlib.ExitStack() as stack:
        replicas = stack.enter_context(contexts.devices_for(settings.devices, team.cluster))
        saved, dataset = _latest(folder, team), division.dataset
        run = assemble(settings, dataset, replicas, stack, trained, team.largest, extras, saved)
        log.info(headline(run.settings, dataset, replicas.description))
        if saved:
            run.restore(saved)
            log.info("Resuming from step %s.", f"{run.progress.step:,}")
        del saved
        _share_faults(run, team)
        team.defer_signals()
        if team.cluster.is_chief:
            folder.begin(run.settings, division.record | extras.record(), run.progress)
            team.note_hang = lambda: folder.note_hang(run.progress.step)
        callbacks = [
            stack.enter_context(contextlib.closing(x)) for x in _callbacks(run, folder, team)
        ]
        try:
            run_loop(run, feed(run, replicas, team), callbacks)
        except Diverged:
            folder.note(diverged=True)
            raise
        team.gather(None)  # Every worker's skips have arrived before this does.
        result = run.result() if team.cluster.is_chief else None
    if result:
        folder.finish(result)
    return result


def assemble(
    settings: Settings,
    dataset: Dataset,
    replicas: Devices,
    stack: contextlib.ExitStack,
    trained: TrainedModel | None = None,
    largest: Callable[[int], int] = int,
    extras: Extras = NO_EXTRAS,
    saved: Checkpoint | None = None,
) -> Run:
    """A run at step 0. `stack` takes charge of the loaders. `largest` asks the other workers.

    `saved` is the checkpoint that the run will go on from.
    """
    survey.warn_of_enlarging(dataset, settings.input)
    task, length, own = TASKS[dataset.task].of(dataset), settings.schedule, settings.preprocessing
    plan = Plan.of(length.epochs, length.steps, settings.sampling.batch_size, len(dataset.train))
    workers = stack.enter_context(Workers(settings.devices.loader_workers))
    if wants_workers(
        workers, dataset.train, settings.input, plan.steps * replicas.share(plan.batch_size).own
    ):
        workers.start()
    with replicas.strategy.scope():
        origin = TrainedModel.of(saved, {}) if saved else trained
        make = functools.partial(_model, settings, task, replicas, plan, extras, origin)
        model, averaged = make(), make() if settings.optimizer.ema_decay else None
        step = Step(model, task, settings, replicas, plan.steps, averaged, extras)
    if (bias := task.first_bias(dataset)) is not None and getattr(model.head, "use_bias", False):
        model.head.bias.assign(bias.astype("float32"))  # type: ignore[union-attr]
    # Before anything is traced, since some of Keras's layers take their weights as constants.
    if trained:
        transfer.start_from(model, trained, task, trained.has_seen(dataset.train))
    elif origin:
        transfer.assign(
            model, {k: v for k, v in origin.arrays.items() if not k.startswith("optimizer/")}
        )
    if extras.model and replicas.cluster.size > 1:  # Each worker's program drew its own weights.
        floats = [weight.value for weight in model.weights if weight.dtype == "float32"]
        share_all = functools.partial(collectives.from_first_replica, floats)
        tf.function(lambda: replicas.strategy.run(share_all), autograph=False)()
    if averaged:
        transfer.assign(averaged, {name: x.numpy() for name, x in by_name(model.weights).items()})
    step.passes = largest(memory.fewest_passes(step, dataset.train, replicas))
    settings = _with_passes(settings, step.passes, replicas.replicas)
    share = replicas.share(plan.batch_size // step.passes)
    testing = InputSettings.for_scoring(replace(own, image_size=length.test_size or own.image_size))
    loaders = {
        name: stack.enter_context(
            Loader(dataset.splits[name], how, share, dataset.skipped[name], workers)
        )
        for name, how in {"train": settings.input, "validation": testing}.items()
    }
    scored = averaged or model
    evaluator = Evaluator(
        lambda images: scored(normalize(images, own), training=False),
        task,
        loaders["validation"],
        replicas,
        settings.model.xla,
        [weight.value for weight in scored.non_trainable_weights if weight.dtype == "float32"],
    )
    history = (trained.history if trained else History()).after(dataset)
    return Run(settings, plan, step, evaluator, loaders, history, extras)


def _with_passes(settings: Settings, passes: int, replicas: int) -> Settings:
    if passes == settings.devices.accumulation_steps:
        return settings
    log.info(
        "A whole batch does not fit in memory, so it is split into %d passes of %s images a "
        "replica. See --accumulation_steps.",
        passes,
        f"{settings.sampling.batch_size // replicas // passes:,}",
    )
    return replace(settings, devices=replace(settings.devices, accumulation_steps=passes))


def _callbacks(run: Run, folder: RunFolder, team: Team) -> Iterator[Callback]:
    """In the order in which they are called. Only the chief writes."""
    yield Watchdog(team)
    if not team.cluster.is_chief:
        yield Validation(run.evaluator, team)
        return
    if run.settings.logging.profile:
        yield Profiler(folder.path / "tensorboard")
    yield Logs(folder)
    yield ProgressBar(run.plan, run.progress.step)
    yield Metrics(run.step.read_metrics)
    yield InputWait(len(run.loaders["train"].workers.processes))
    yield TensorBoard(
        folder, run.progress.step, run.step.model, run.loaders["train"], run.evaluator
    )
    yield Validation(run.evaluator, team)
    yield from run.extras.callbacks
    phases = schedule.phases(run.settings, run.plan.steps)
    yield Saving(folder.checkpoints, team, {phase.stop for phase in phases})


def _model(
    settings: Settings,
    task: Task,
    replicas: Devices,
    plan: Plan,
    extras: Extras,
    origin: TrainedModel | None,
) -> Model:
    """`origin` has the weights that it will get."""
    own, network = settings.model, settings.model.network
    if isinstance(network, KerasNetwork):
        if network.source == STORED and not origin:
            raise InputError("--model=stored stands for the model of --weights, so pass those.")
        return foreign.build(
            replace(network, config=getattr(origin and origin.network, "config", "")),
            extras.model,
            settings.preprocessing,
            task.outputs,
            seed=settings.sampling.seed,
            precision=own.precision,
            gives_logits=bool(task.classes),
            steps=plan.steps,
        )
    model = build_model(
        network,
        settings.preprocessing.image_size,
        settings.preprocessing.channels,
        task.outputs,
        seed=settings.sampling.seed,
        precision=own.precision,
        synchronize=collectives.differentiable_mean
        if own.sync_bn and replicas.replicas > 1
        else None,
        zero_init_residual=own.zero_init_residual,
    )
    for block in model.branches:
        if block.skippable and settings.schedule.shallow_until:
            block.zero_branch()  # Or its joining would change the outputs.
    return model


def _latest(folder: RunFolder, team: Team) -> Checkpoint | None:
    """The chief sends its checkpoint, so the others need not share its disk."""
    saved, packed = folder.checkpoints.latest() if team.cluster.is_chief else None, io.BytesIO()
    if saved and team.links:
        checkpoint.dump(packed, saved)
    _, received = team.broadcast(None, packed.getvalue())
    return saved or (checkpoint.load(io.BytesIO(received)) if received else None)


def _share_faults(run: Run, team: Team) -> None:
    """The chief learns of every unreadable image, to name it, and of a failing disk, to save."""
    run.loaders["validation"].on_scoring_failure = team.stop_for
    team.on_skip = lambda split, name: run.loaders[split].renderer.skipped.setdefault(name)
    for split, loader in run.loaders.items():
        loader.is_stopping = team.stop.is_set
        loader.renderer.on_skip = functools.partial(team.report_skip, split)


@contextlib.contextmanager
def _explaining_errors(team: Team, settings: Settings) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        if memory.is_shortage(error):
            replicas = team.cluster.size * devices.hardware(settings.devices).replicas
            raise memory.too_large(settings, replicas) from None
        if not (team.links and isinstance(error, _LOST_PEER)):
            raise
        time.sleep(2)  # If the peer said why it left, that ends this process first.
        raise Stopped(
            f"Lost a worker ({error.message.splitlines()[-1][:200]}). {team.positions()}"
        ) from None
    finally:
        team.at("closing", math.inf)  # Uploads have time-outs of their own.


def headline(settings: Settings, dataset: Dataset, where: str) -> str:
    own = settings.model
    return (
        f"Training {own.model if isinstance(own.model, str) else 'a custom network'} on "
        f"{where}, {own.precision}, XLA {'on' if own.xla else 'off'}; "
        f"data {settings.data.data or 'from Python'} ({len(dataset.train):,} + "
        f"{len(dataset.validation):,} images, {TASKS[dataset.task].of(dataset)}, "
        f"{settings.preprocessing.image_size} px); global batch {settings.sampling.batch_size:,}"
        f"{', batch norm synchronised' if own.sync_bn else ''}; "
        f"{settings.optimizer.optimizer} at a peak rate of {settings.schedule.learning_rate:.3g}."
    )
