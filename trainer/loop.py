"""The training loop: next batch, step, callbacks."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainer import schedule
from trainer.schedule import Phase, Plan, Progress
from trainer.step import Step


@dataclass
class Stopwatch:
    """Totals since this process began: steps, their seconds, and those spent waiting for input."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class StepInput(NamedTuple):
    """A batch for each pass of one step, and the phase that the step belongs to."""

    phase: Phase
    batches: list[Any]


Callback = Callable[[], object]


def run_loop(
    step: Step,
    inputs: Iterator[StepInput],
    plan: Plan,
    progress: Progress,
    stopwatch: Stopwatch,
    callbacks: Sequence[Callback],
) -> None:
    """Trains to the end. A callback ends the run early by raising."""
    origin = time.perf_counter() - progress.train_seconds
    while progress.step < plan.steps:
        began = time.perf_counter()
        phase, batches = next(inputs)
        stopwatch.waiting += time.perf_counter() - began
        progress.learning_rate = schedule.learning_rate(step.config, progress.step, plan.steps)
        step(iter(batches), progress.learning_rate, phase.shallow)
        progress.step += 1
        stopwatch.steps += 1
        stopwatch.seconds += time.perf_counter() - began
        progress.train_seconds = time.perf_counter() - origin
        for callback in callbacks:
            callback()
