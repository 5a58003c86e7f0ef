"""What TensorBoard shows: curves, histograms, images, the graph, the settings and the report."""

import contextlib
import math
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from pipeline.loading.loader import Loader
from pipeline.runtime.text import printable
from trainer.callbacks import hparams
from trainer.callbacks.callback import Callback, Measured, RunView, Validated
from trainer.callbacks.events import EventFile
from trainer.inference.evaluator import Evaluator
from trainer.models.blocks import Model
from trainer.runs.folder import RunFolder
from trainer.tasks.task import Scores

GRID_IMAGES = 16


class TensorBoard(Callback):
    def __init__(
        self, folder: RunFolder, first_step: int, model: Model, loader: Loader, evaluator: Evaluator
    ) -> None:
        self.folder, self.model, self.loader, self.evaluator = folder, model, loader, evaluator
        self.events = EventFile(
            folder.path / "tensorboard", first_step and first_step + 1, folder.EVENT_FILE_BYTES
        )
        self._thread = ThreadPoolExecutor(1, "histograms")
        self._writing: Future[None] | None = None

    def on_start(self, run: RunView) -> None:
        """A new run writes what does not change: the graph, the recipe and its first images."""
        if run.step:
            return
        own = run.settings.preprocessing
        forward = tf.function(lambda images: self.model(images, training=False), autograph=False)
        images = tf.TensorSpec([None, *own.shape])
        self.events.graph(forward.get_concrete_function(images).graph)
        self.events.text(0, "recipe", (self.folder.path / "config.yaml").read_text("utf-8"))
        for summary in hparams.summaries(run, self.evaluator.task):
            self.events.summary(0, summary)
        self.events.image(0, "training_images", self.loader.sheet(GRID_IMAGES))

    def on_step(self, run: RunView) -> None:
        """At both ends and every `histogram_freq` epochs: weights, gradients and their norms."""
        step, every = run.step, run.settings.logging.histogram_freq
        if not (run.plan.completes(step, every) or (every and (step == 1 or run.ended))):
            return
        self._wait()
        self._writing = self._thread.submit(self._histograms, step, run.weights(), run.gradients())

    def _histograms(
        self, step: int, weights: dict[str, np.ndarray], gradients: dict[str, np.ndarray]
    ) -> None:
        """On a thread, so training pauses only for the copies."""
        squares = defaultdict[str, float](float)
        for name, gradient in gradients.items():
            squares[name.rpartition("/")[0]] += float(np.square(gradient, dtype=np.float64).sum())
        self.events.histograms(step, "weights", weights)
        self.events.histograms(step, "gradients", gradients)
        self.events.scalars(step, "gradient_norm", {k: math.sqrt(s) for k, s in squares.items()})

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def on_measured(self, run: RunView, reply: Measured) -> None:
        self.events.scalars(run.step, "train", reply.metrics)

    def on_validated(self, run: RunView, reply: Validated) -> None:
        self.events.scalars(run.step, "validation", _numbers(reply.scores))

    def on_end(self, run: RunView) -> None:
        self.events.scalars(run.step, "result", _numbers(run.scores))
        if not (run.scores["examples"] and (report := self.evaluator.report())):
            return
        self.events.text(run.step, "accuracy_by_class", "\n".join(report.lines(1000)))
        for name, picture in report.pictures().items():
            self.events.image(run.step, name, picture)
        for name, truths, probabilities in report.curves():
            self.events.pr_curve(run.step, f"pr_curves/{printable(name)}", truths, probabilities)

    def close(self) -> None:
        with contextlib.closing(self.events), self._thread:
            self._wait()


def _numbers(scores: Scores) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, float)}
