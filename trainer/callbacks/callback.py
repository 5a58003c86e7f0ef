"""The Callback protocol: a callback looks at a run, and returns what it has to say.

It never changes the run. The loop acts on each reply, and passes it on to every callback.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.errors import Failure
from trainer.config.plan import Plan
from trainer.config.settings import Settings
from trainer.runs.checkpoint import Checkpoint
from trainer.runs.progress import Progress
from trainer.tasks.task import Scores


class Timing(NamedTuple):
    """Totals since this process began: steps, their seconds, and those spent waiting for input."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


@dataclass(frozen=True)
class RunView:
    """A run between two steps. Its functions copy from the device, and so wait for it.

    `snapshot` takes whether to include the optimizer's state. `gradients` are the last step's.
    """

    settings: Settings
    plan: Plan
    progress: Progress
    timing: Timing
    weights: Callable[[], dict[str, np.ndarray]]
    gradients: Callable[[], dict[str, np.ndarray]]
    snapshot: Callable[[bool], Checkpoint]

    @property
    def step(self) -> int:
        """The steps that are done."""
        return self.progress.step

    @property
    def ended(self) -> bool:
        """Whether no step will follow."""
        return (
            self.step == self.plan.steps
            or 0 < self.settings.schedule.patience <= self.progress.since_best
        )

    @property
    def scores(self) -> Scores:
        """Those of the weights that the run ends with, if it ends now."""
        return (self.settings.schedule.patience and self.progress.best) or self.progress.validation


class Measured(NamedTuple):
    """Training's metrics since the last of these."""

    metrics: dict[str, float]


class Validated(NamedTuple):
    """The scores on the validation split."""

    scores: Scores

    @property
    def counts(self) -> bool:
        """Early on, lagging batch norm statistics can overflow while training is sound."""
        return bool(self.scores["examples"]) and math.isfinite(self.scores["loss"])


class Stop(NamedTuple):
    """Ends the run with this exception."""

    failure: Failure


Reply = Measured | Validated | Stop


class Callback:
    """Override what you need. Callbacks are called in the order of their list."""

    def on_start(self, run: RunView) -> Reply | None:
        """Before this process's first step, which after a resume is not the run's first."""
        return None

    def on_step(self, run: RunView) -> Reply | None:
        """After every call to the devices. Short steps go several to a call: see `pace`."""
        return None

    def on_measured(self, run: RunView, reply: Measured) -> None:
        """After any callback has replied so."""

    def on_validated(self, run: RunView, reply: Validated) -> None:
        """The same, for a validation that `counts`."""

    def on_end(self, run: RunView) -> None:
        """Once the run has the weights that it ends with. The last callback is called first."""

    def close(self) -> None:
        """However the run ends."""
