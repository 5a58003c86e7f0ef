"""Every `log_steps`, measures the means of training's metrics, and its speed."""

import time
from collections.abc import Callable

from trainer.callbacks.callback import Callback, Measured, RunView, Timing
from trainer.config import advice


class Metrics(Callback):
    def __init__(self, read_means: Callable[[], dict[str, float]]) -> None:
        self.read_means, self.then = read_means, Timing()

    def on_step(self, run: RunView) -> Measured | None:
        if run.step % run.settings.logging.log_steps and not run.ended:
            return None
        began, means = time.perf_counter(), self.read_means()
        advice.require_finite(run.settings, run.step, means["loss"])
        steps, seconds, waiting = (a - b for a, b in zip(run.timing, self.then, strict=True))
        seconds += time.perf_counter() - began  # A GPU was still at work on those steps.
        self.then = run.timing
        speed = {
            "images_per_second": steps * run.plan.batch_size / seconds,
            "input_wait": waiting / seconds,
        }
        return Measured(means | {"learning_rate": run.progress.learning_rate} | speed)
