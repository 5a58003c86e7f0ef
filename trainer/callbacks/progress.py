"""Progress for people, on standard error: a bar on a terminal, and plain lines anywhere else."""

import time

from tqdm import tqdm

from pipeline.runtime import streams
from trainer.callbacks.callback import Callback, Measured, RunView, Validated
from trainer.config.plan import Plan
from trainer.tasks.known import summary

LINE_SECONDS = 10


class ProgressBar(Callback):
    def __init__(self, plan: Plan, first_step: int) -> None:
        self.first_step, self.stream = first_step, streams.stderr()
        self.began, self.last_line = time.monotonic(), float("-inf")
        self.bar = tqdm(
            file=self.stream,
            total=plan.steps,
            initial=first_step,
            disable=not self.stream.isatty(),
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
            dynamic_ncols=True,
            smoothing=0.02,
        )

    def on_step(self, run: RunView) -> None:
        self.bar.set_description_str(f"epoch {run.plan.epoch(run.step):.1f}", refresh=False)
        self.bar.update(run.step - self.bar.n)

    def on_measured(self, run: RunView, reply: Measured) -> None:
        now = time.monotonic()
        status = "loss {loss:.4g}, {images_per_second:,.0f} images/s".format(**reply.metrics)
        self.bar.set_postfix_str(status, refresh=False)
        if self.bar.disable and (now - self.last_line >= LINE_SECONDS or run.ended):
            left = (now - self.began) / (run.step - self.first_step) * (run.plan.steps - run.step)
            self._say(run, f"{status}, {tqdm.format_interval(left)} left")
            self.last_line = now

    def on_validated(self, run: RunView, reply: Validated) -> None:
        self._say(run, f"validation {summary(reply.scores)}")

    def on_end(self, run: RunView) -> None:
        if (best := run.scores["step"]) != run.step:
            self._say(run, f"no gain since step {best:,}, so the run ends with the weights of that")

    def close(self) -> None:
        self.bar.close()

    def _say(self, run: RunView, words: str) -> None:
        place = f"step {run.step:,}/{run.plan.steps:,}, epoch {run.plan.epoch(run.step):.1f}"
        tqdm.write(f"{place}: {words}", file=self.stream)
