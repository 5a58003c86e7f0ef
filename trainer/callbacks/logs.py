"""Writes `metrics.jsonl` and `validation.jsonl`."""

from trainer.callbacks.callback import Callback, Measured, RunView, Validated
from trainer.runs.folder import RunFolder


class Logs(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def on_measured(self, run: RunView, reply: Measured) -> None:
        self.folder.append("metrics.jsonl", {"step": run.step, **reply.metrics})

    def on_validated(self, run: RunView, reply: Validated) -> None:
        self.folder.append("validation.jsonl", {"step": run.step, **reply.scores})
