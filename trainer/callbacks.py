"""What happens between steps: logging, histograms, validation and saving."""

import dataclasses
import math
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from pipeline.errors import Stopped
from trainer import checkpoint
from trainer.board import Board
from trainer.console import Console
from trainer.objective import Classification
from trainer.report import Report
from trainer.run_folder import RunFolder
from trainer.state import Run
from trainer.team import PATIENCE, Team

GRID_IMAGES = 16


class Logging:
    """Every `log_steps`, the means since the last line go to the screen and the logs."""

    def __init__(self, run: Run, folder: RunFolder, board: Board, console: Console) -> None:
        self.run, self.folder, self.board, self.console = run, folder, board, console
        self.then = dataclasses.replace(run.stopwatch)

    def __call__(self) -> None:
        run, step, now = self.run, self.run.progress.step, self.run.stopwatch
        self.console.advance(step)
        if step % (run.config.log_steps or 1) and not run.ended:
            return
        began = time.perf_counter()
        metrics = run.step.read_metrics()
        now.seconds += time.perf_counter() - began  # A GPU was still at work on those steps.
        run.require_finite(metrics["loss"])
        seconds = now.seconds - self.then.seconds
        metrics |= {
            "learning_rate": run.progress.learning_rate,
            "images_per_second": (now.steps - self.then.steps) * run.plan.batch_size / seconds,
            "input_wait": (now.waiting - self.then.waiting) / seconds,
        }
        self.then = dataclasses.replace(now)
        self.folder.append("metrics.jsonl", {"step": step, **metrics})
        self.board.scalars(step, "train", metrics)
        self.console.show({"step": step, **metrics})


def introduce(run: Run, board: Board, recipe: str) -> None:
    """Writes what does not change: the recipe, the graph and the first training images."""
    config, model = run.config, run.step.model
    forward = tf.function(lambda images: model(images, training=False), autograph=False)
    images = tf.TensorSpec([None, config.image_size, config.image_size, config.channels])
    board.graph(forward.get_concrete_function(images).graph)
    board.text(0, "recipe", recipe)
    board.image(0, "training_images", run.loaders["train"].sheet(GRID_IMAGES))


def write_histograms(run: Run, board: Board) -> None:
    """At both ends and every `histogram_freq` epochs: weights, gradients and each layer's norm."""
    step, every = run.progress.step, run.config.histogram_freq
    if not (run.plan.completes(step, every) or (every and (step == 1 or run.ended))):
        return
    weights = {name.removeprefix("model/"): v.numpy() for name, v in run.variables(False).items()}
    gradients = {name: np.asarray(gradient) for name, gradient in run.step.gradients.items()}
    squares: dict[str, float] = defaultdict(float)
    for name, gradient in gradients.items():
        squares[name.rpartition("/")[0]] += float(np.square(gradient, dtype=np.float64).sum())
    board.histograms(step, "weights", weights)
    board.histograms(step, "gradients", gradients)
    board.scalars(step, "gradient_norm", {layer: math.sqrt(s) for layer, s in squares.items()})


class Saving:
    """Saves by step, by time and at the end, and saves and stops at a signal or a fault."""

    def __init__(self, run: Run, folder: RunFolder, team: Team) -> None:
        self.run, self.checkpoints, self.team = run, folder.checkpoints, team
        self.last = time.monotonic()

    def __call__(self) -> None:
        self.stop_if_asked()
        steps, seconds = self.run.config.checkpoint_steps, self.run.config.checkpoint_seconds
        by_step = steps and self.run.progress.step % steps == 0
        if self.run.ended or by_step or 0 < seconds <= time.monotonic() - self.last:
            self.checkpoints.save(self.run.snapshot())
            self.last = time.monotonic()

    def stop_if_asked(self) -> None:
        if self.team.stop.is_set():
            self.checkpoints.save(self.run.snapshot())
            self.checkpoints.wait()
            cause = self.team.cause or Stopped()
            message = f"{cause} Stopped and saved at step {self.run.progress.step:,}.".lstrip()
            goes_on = " The same command goes on from there." * isinstance(cause, Stopped)
            raise type(cause)(message + goes_on)


def validate(run: Run, team: Team, between_batches: Callable[[], None] = lambda: None) -> bool:
    """Every `eval_freq` epochs and at the end, all workers score the validation split together."""
    step = run.progress.step
    due = run.ended or run.plan.completes(step, run.config.eval_freq)
    if not due or run.progress.validated == step:
        return False

    def after_batch() -> None:
        team.at(f"validating step {step}")
        between_batches()

    team.at(f"validating step {step}", PATIENCE)
    run.progress.validation = {"step": step, **run.evaluator(after_batch)}
    return True


def note_progress(run: Run, team: Team) -> None:
    team.has_stepped = True
    team.at(f"after step {run.progress.step}")


class Validation:
    """The chief's part of `validate`: it records the scores, and keeps the best weights."""

    def __init__(
        self,
        run: Run,
        team: Team,
        folder: RunFolder,
        board: Board,
        console: Console,
        saving: Saving,
    ) -> None:
        self.run, self.team, self.folder = run, team, folder
        self.board, self.console, self.saving = board, console, saving

    def __call__(self) -> None:
        run, progress = self.run, self.run.progress
        if not validate(run, self.team, self.saving.stop_if_asked):
            return
        record = progress.validation
        scores = {name: value for name, value in record.items() if name != "step"}
        if not scores.pop("examples"):
            return
        if not math.isfinite(scores["loss"]) and not run.ended:
            return  # Early on, lagging batch norm statistics can overflow while training is sound.
        run.require_finite(scores["loss"])
        self.folder.append("validation.jsonl", record)
        self.board.scalars(progress.step, "validation", scores)
        self.console.validated(record)
        if run.ended and isinstance(objective := run.step.objective, Classification):
            report = Report(
                objective.classes, run.loaders["validation"].renderer, run.evaluator.found
            )
            self.board.text(progress.step, "accuracy_by_class", "\n".join(report.lines(1000)))
            for name, picture in report.pictures().items():
                self.board.image(progress.step, name, picture)
        if not progress.best or _merit(record) > _merit(progress.best):
            progress.best = record
            self.folder.checkpoints.save(run.snapshot(optimizer=False), checkpoint.BEST)


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    return scores.get("top1", 0.0), -scores["loss"]
