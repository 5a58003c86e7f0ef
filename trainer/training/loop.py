"""The training loop: next batches, steps, callbacks."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainer.callbacks.callback import Callback, Measured, Reply, Stop, Timing, Validated
from trainer.training import schedule
from trainer.training.feed import Call
from trainer.training.run import Run


def run_loop(run: Run, calls: Iterator[Call], callbacks: Sequence[Callback]) -> None:
    """Trains to the end, unless a callback replies with a `Stop`."""
    for callback in callbacks:
        _act_on(callback.on_start(run.view()), run, callbacks)
    origin = time.perf_counter() - run.progress.train_seconds
    while not run.view().ended:
        began = time.perf_counter()
        call = next(calls)
        fed = time.perf_counter()
        run.step(*call)
        now, (steps, seconds, waiting) = time.perf_counter(), run.timing
        run.timing = Timing(steps + call.steps, seconds + now - began, waiting + fed - began)
        step = run.progress.step + call.steps
        rate = float(schedule.learning_rate(run.settings.schedule, step - 1, run.plan.steps))
        run.progress = replace(
            run.progress, step=step, learning_rate=rate, train_seconds=now - origin
        )
        view = run.view()
        for callback in callbacks:
            if reply := callback.on_step(view):
                _act_on(reply, run, callbacks)
                view = run.view()
    run.return_to_best()
    for callback in reversed(callbacks):
        callback.on_end(run.view())


def _act_on(reply: Reply | None, run: Run, callbacks: Sequence[Callback]) -> None:
    match reply:
        case Stop(failure):
            raise failure
        case Measured():
            for callback in callbacks:
                callback.on_measured(run.view(), reply)
        case Validated():
            run.note_validation(reply)
            for callback in callbacks if reply.counts else ():
                callback.on_validated(run.view(), reply)
