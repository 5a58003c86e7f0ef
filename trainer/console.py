"""Progress for people: a bar on a terminal, and plain lines anywhere else."""

import time
from typing import Any

from tqdm import tqdm

from pipeline import streams
from trainer.schedule import Plan

LINE_SECONDS = 10


class Console:
    """Writes to standard error."""

    def __init__(self, plan: Plan, step: int) -> None:
        self.plan, self.first_step = plan, step
        self.began, self.last_line = time.monotonic(), float("-inf")
        self.stream = streams.stderr()
        self.bar = tqdm(
            file=self.stream,
            total=plan.steps,
            initial=step,
            disable=not self.stream.isatty(),
            bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}{postfix}, {remaining} left",
            dynamic_ncols=True,
            smoothing=0.02,
        )

    def advance(self, step: int) -> None:
        self.bar.set_description_str(f"epoch {self.plan.epoch(step):.1f}", refresh=False)
        self.bar.update()

    def show(self, record: dict[str, Any]) -> None:
        """Shows a line of `metrics.jsonl`."""
        step, now = record["step"], time.monotonic()
        status = f"loss {record['loss']:.4g}, {record['images_per_second']:,.0f} images/s"
        self.bar.set_postfix_str(status, refresh=False)
        if self.bar.disable and (now - self.last_line >= LINE_SECONDS or step == self.plan.steps):
            left = (now - self.began) / (step - self.first_step) * (self.plan.steps - step)
            self.say(f"{self._at(step)}: {status}, {tqdm.format_interval(left)} left")
            self.last_line = now

    def validated(self, scores: dict[str, Any]) -> None:
        self.say(f"{self._at(scores['step'])}: validation {summary(scores)}")

    def say(self, line: str) -> None:
        tqdm.write(line, file=self.stream)

    def close(self) -> None:
        self.bar.close()

    def _at(self, step: int) -> str:
        return f"step {step:,}/{self.plan.steps:,}, epoch {self.plan.epoch(step):.1f}"


def counting(total: int, unit: str, hidden: bool = False) -> tqdm:
    """A bar for work that may take a while, on a terminal only."""
    return tqdm(total=total, unit=f" {unit}", delay=2, disable=hidden or None, leave=False)


def summary(scores: dict[str, Any]) -> str:
    """A validation's metrics in words."""
    if not scores["examples"]:
        return "not scored, for want of a validation split"
    if "top1" in scores:
        text = f"top-1 {scores['top1']:.2%}, top-5 {scores['top5']:.2%}, loss {scores['loss']:.4g}"
    else:
        text = f"MSE {scores['mse']:.4g}, MAE {scores['mae']:.4g}"
    return f"{text} on {scores['examples']:,} images"
