import dataclasses
import itertools

import pytest

import trainer
from benchmarks import ours
from pipeline.errors import Stopped
from tests import support
from trainer.callbacks.callback import Measured, Stop
from trainer.training import feed, loop


def test_callbacks_hear_each_others_replies_and_cannot_change_the_run():
    x, y = support.fashion(4)
    run, batches = ours.assemble(support.config(), {"x_train": x, "y_train": y})
    heard = []

    class Speaker(trainer.Callback):
        def on_step(self, run):
            for part, name in (
                (run.progress, "step"),
                (run.settings.schedule, "steps"),
                (run, "plan"),
            ):
                with pytest.raises(dataclasses.FrozenInstanceError):
                    setattr(part, name, 0)
            size = len(run.gradients())
            return Stop(Stopped("Enough.")) if run.step == 3 else Measured({"gradients": size})

    class Listener(trainer.Callback):
        def on_measured(self, run, reply):
            heard.append((run.step, reply.metrics["gradients"]))

    inputs = itertools.repeat(feed.Call(batches, False, 1))
    with pytest.raises(Stopped, match="Enough"):
        loop.run_loop(run, inputs, [Listener(), Speaker()])
    assert heard == [(1, len(run.step.weights)), (2, len(run.step.weights))]
