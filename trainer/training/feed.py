"""The batches of each step, fetched one step early so that a fault of the disk loses no step."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from pipeline.errors import Failure
from trainer.distributed.devices import Devices
from trainer.distributed.team import PATIENCE, Team
from trainer.training import schedule
from trainer.training.run import Run
from trainer.training.step import Tensors

log = logging.getLogger(__name__)


class StepInput(NamedTuple):
    """A batch for each pass of one step, and the phase that the step belongs to."""

    phase: schedule.Phase
    batches: list[Tensors]


def feed(run: Run, replicas: Devices, team: Team) -> Iterator[StepInput]:
    """The input of every step that is left.

    The other workers wait for this one inside a step, where nothing can be saved. So a worker that
    cannot read on still has that step's batches, and the chief saves once the step is done.
    """
    settings = run.settings
    size = settings.preprocessing.image_size
    phases = schedule.phases(settings.schedule, settings.model.network, size, run.plan.steps)
    inputs, begun = _inputs(run, replicas, phases), None
    current = next(inputs, None)
    while current:
        failure = None
        try:
            upcoming = next(inputs, None)
        except Failure as error:
            team.stop_for(failure := error)
        if current.phase != begun:
            begun, first = current.phase, run.progress.step + 1
            if len(phases) > 1:
                depth = "each stage's first block" if begun.shallow else "the whole network"
                log.info("Steps %d to %d: %s, at %d px.", first, begun.stop, depth, begun.size)
            team.at(f"compiling step {first}", PATIENCE)
        yield current
        if failure:
            team.await_end()
        current = upcoming


def _inputs(run: Run, replicas: Devices, phases: list[schedule.Phase]) -> Iterator[StepInput]:
    loader, batch_size, step = run.loaders["train"], run.plan.batch_size, run.progress.step
    for phase in (phase for phase in phases if phase.stop > step):
        samples = loader.training(
            step * batch_size, phase.stop * batch_size, phase.size, run.step.draws
        )
        batches = loader.iterate(replicas.distribute(samples))
        for _ in range(step, phase.stop):
            try:
                passes = [next(batches) for _ in range(run.settings.devices.accumulation_steps)]
            except tf.errors.OpError as error:
                loader.raise_cause(error)
                raise
            yield StepInput(phase, passes)
        step = phase.stop
