"""Says once that the run waits for its input, and what helps."""

import logging

from trainer.callbacks.callback import Callback, Measured, RunView, Timing

log = logging.getLogger(__name__)

SHARE, SECONDS = 0.2, 20.0  # It must have waited for this share of a stretch that long.


class InputWait(Callback):
    def __init__(self, workers: int) -> None:
        self.workers, self.has_said = workers, False
        self.then: Timing | None = None  # The first steps wait for the loader to start.

    def on_measured(self, run: RunView, reply: Measured) -> None:
        self.then = self.then or run.timing
        _, seconds, waiting = (now - then for now, then in zip(run.timing, self.then, strict=True))
        if self.has_said or seconds < SECONDS:
            return
        self.then, self.has_said = run.timing, waiting > SHARE * seconds
        if self.has_said:
            log.warning(
                "Training waits for its images %.0f %% of the time, with %d loader workers. Shrink "
                "large photos once with python -m pipeline.prepare, or give the run more cores. If "
                "cores are idle, the disk is the limit: raise --loader_workers.",
                100 * waiting / seconds,
                self.workers,
            )
