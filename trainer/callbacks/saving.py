"""Saves by step, by time and at the end, keeps the best weights, and saves before a stop."""

import time
from collections.abc import Collection

from pipeline.errors import Stopped
from trainer.callbacks.callback import Callback, RunView, Stop, Validated
from trainer.distributed.team import Team
from trainer.runs.checkpoint import BEST, Checkpoints


class Saving(Callback):
    """It also saves at the `ends` of phases: no stop is heard while the next is being compiled."""

    def __init__(self, checkpoints: Checkpoints, team: Team, ends: Collection[int]) -> None:
        self.ends = ends
        self.checkpoints, self.team, self.last = checkpoints, team, time.monotonic()

    def on_start(self, run: RunView) -> Stop | None:
        return self._stop(run) if self.team.stop.is_set() else None

    def on_step(self, run: RunView) -> Stop | None:
        if self.team.stop.is_set():
            return self._stop(run)
        steps, seconds = (
            run.settings.logging.checkpoint_steps,
            run.settings.logging.checkpoint_seconds,
        )
        if (
            run.step in self.ends
            or (steps and run.step % steps == 0)
            or 0 < seconds <= time.monotonic() - self.last
        ):
            self.checkpoints.save(run.snapshot(True))
            self.last = time.monotonic()
        return None

    def on_validated(self, run: RunView, reply: Validated) -> None:
        if run.progress.best["step"] == run.step:
            self.checkpoints.save(run.snapshot(False), BEST)

    def on_end(self, run: RunView) -> None:
        if run.settings.schedule.patience:
            self.checkpoints.save(run.snapshot(True))

    def close(self) -> None:
        self.checkpoints.wait()

    def _stop(self, run: RunView) -> Stop:
        self.checkpoints.save(run.snapshot(True))
        self.checkpoints.wait()
        cause = self.team.cause or Stopped()
        message = f"{cause} Stopped and saved at step {run.step:,}.".lstrip()
        goes_on = " The same command goes on from there." * isinstance(cause, Stopped)
        return Stop(type(cause)(message + goes_on))
