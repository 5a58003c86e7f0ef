"""The batches of each call to the devices, ready early so that a failing disk loses no step."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.errors import Failure
from trainer.distributed.devices import Devices
from trainer.distributed.team import PATIENCE, Team
from trainer.training import pace, schedule
from trainer.training.backward import Tensors
from trainer.training.run import Run

log = logging.getLogger(__name__)


class Call(NamedTuple):
    """Some steps of one phase, and an iterator that has their batches ready."""

    batches: Iterator[Tensors]
    shallow: bool
    steps: int


def feed(run: Run, replicas: Devices, team: Team) -> Iterator[Call]:
    """The calls that are left.

    The other workers wait for this one inside a step, where nothing can be saved. So a worker that
    cannot read on still has that call's batches, and the chief saves once the call is done.
    """
    loader, batch_size, passes = run.loaders["train"], run.plan.batch_size, run.step.passes
    phases = schedule.phases(run.settings, run.plan.steps)
    left = [phase for phase in phases if phase.stop > run.progress.step]
    firsts = [run.progress.step, *(phase.stop for phase in left)]
    streams = [
        loader.training(
            first * batch_size, phase.stop * batch_size, phase.size, run.step.backward.draws
        )
        for first, phase in zip(firsts, left, strict=False)
    ]
    for number, (first, phase, stream) in enumerate(zip(firsts, left, streams, strict=False)):
        stream.defers_reading_ahead = not number  # The first step waits only for its own images.
        batches = loader.iterate(stream, replicas.distribute(stream.dataset()))
        own_pace, ready = pace.Pace(run, team, stream.round_bytes * passes), 1
        stream.require(passes)
        if len(phases) > 1:
            log.info("%s", phase.describe(first))
        team.at(f"compiling step {first + 1}", PATIENCE)
        while (step := run.progress.step) < phase.stop:
            own_pace.update()
            steps = min(ready, pace.until_pause(run), phase.stop - step)
            failure, ready = None, own_pace.steps
            try:
                stream.require((step - first + steps + ready) * passes)
                if step + steps == phase.stop and phase is not left[-1]:
                    streams[number + 1].require(passes)
            except Failure as error:
                team.stop_for(failure := error)
            yield Call(batches, phase.shallow, steps)
            stream.read_ahead()
            if failure:
                team.await_end()
