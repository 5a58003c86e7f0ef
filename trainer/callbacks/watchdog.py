"""Tells the watchdog that the run has not hung."""

from trainer.callbacks.callback import Callback, RunView
from trainer.distributed.team import Team


class Watchdog(Callback):
    def __init__(self, team: Team) -> None:
        self.team = team

    def on_step(self, run: RunView) -> None:
        self.team.check_in(run.step)
