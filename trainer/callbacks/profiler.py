"""`--profile`: a trace of a few steps, for TensorBoard's profiler."""

import contextlib
import logging
from pathlib import Path

import tensorflow as tf

from trainer.callbacks.callback import Callback, RunView

log = logging.getLogger(__name__)

WARM_STEPS, STEPS = 5, 10


class Profiler(Callback):
    """Records STEPS steps once this process is warm, or as many as are left."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.after = folder, 0
        self._recording, self._marking = contextlib.ExitStack(), contextlib.ExitStack()

    def on_start(self, run: RunView) -> None:
        self.after = max(min(run.step + WARM_STEPS, run.plan.steps - STEPS), run.step + 1)

    def close(self) -> None:
        self._marking.close()
        self._recording.close()

    def on_step(self, run: RunView) -> None:
        step = run.step
        self._marking.close()
        if run.ended or not self.after <= step < self.after + STEPS:
            self._recording.close()
            return
        if step == self.after:
            log.info(
                "Profiling from step %d on. TensorBoard shows it once xprof is installed.", step + 1
            )
            self._recording.enter_context(tf.profiler.experimental.Profile(str(self.folder)))
        self._marking.enter_context(
            tf.profiler.experimental.Trace("train", step_num=step + 1, _r=1)
        )
