"""Trains the study's runs with the ordinary trainer, and reads back what they logged."""

import json
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from pipeline.errors import Diverged
from pipeline.index.dataset import Dataset, Split
from pipeline.loading import survey
from pipeline.loading.render import Renderer
from pipeline.loading.settings import InputSettings
from pipeline.runtime import randomness
from pipeline.sources import datasets
from pipeline.storage import staging, store
from trainer.inference import scoring
from trainer.inference.settings import InferenceSettings
from trainer.models.blocks import by_name
from trainer.models.builder import build_model
from trainer.study.plan import StudySettings, Trial
from trainer.weights import opening, transfer

log = logging.getLogger(__name__)

LINES = 24  # About this many lines in each run's metrics.jsonl.
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """Errors are in percent. A run that diverged has logs up to then, and NaN for its errors."""

    trial: Trial
    diverged: bool
    training: list[dict[str, Any]]
    validation: list[dict[str, Any]]
    gradient_norms: dict[int, list[float]]  # By step: of each convolution, from the input on.
    error_at_start: float = math.nan  # On the test images, once deepened.

    @property
    def training_error(self) -> float:
        """Over the last eighth of the run, where the rate is near zero."""
        last = self.training[-max(len(self.training) // 8, 1) :]
        return math.nan if self.diverged else 100 - 100 * float(np.mean([x["top1"] for x in last]))

    @property
    def test_error(self) -> float:
        return math.nan if self.diverged else 100 - 100 * self.validation[-1]["top1"]


Outcomes = dict[Trial, Outcome]


def run_all(trials: list[Trial], dataset: Dataset, settings: StudySettings) -> Outcomes:
    arrays, outcomes = _shrunk(dataset, settings), {}
    quiet = [logging.getLogger(f"trainer.{name}") for name in ("training", "weights")]
    for logger in quiet:
        logger.setLevel(logging.WARNING)
    try:
        for number, trial in enumerate(trials, 1):
            log.info("Run %d of %d: %s", number, len(trials), trial.name)
            outcomes[trial] = _run(trial, arrays, settings)
    finally:
        for logger in quiet:
            logger.setLevel(logging.NOTSET)
    return outcomes


def _shrunk(dataset: Dataset, settings: StudySettings) -> Arrays:
    """A fixed draw from each split, decoded once, since every run reads the same images."""
    given = {"image_size": settings.image_size, "center_crop": 1.0}
    inputs = InputSettings.of(survey.defaults_for(dataset, given))

    def draw(split: Split, count: int) -> tuple[np.ndarray, np.ndarray]:
        chosen = randomness.permutation(0, 0, len(split))[:count]
        images, readable = Renderer(split, inputs, []).scored_images(chosen)
        return images[readable], np.array(dataset.classes)[split.targets[chosen][readable]]

    x, y = draw(dataset.train, settings.examples)
    x_val, y_val = draw(dataset.validation, settings.examples // 4)
    known = np.isin(y_val, y)
    return {"x_train": x, "y_train": y, "x_val": x_val[known], "y_val": y_val[known]}


def _run(trial: Trial, arrays: Arrays, settings: StudySettings) -> Outcome:
    steps = settings.epochs * len(arrays["x_train"]) // settings.batch_size
    config = trainer.Config(
        defaults="classic",
        model=trial.network(settings),
        weights=_folder(trial.base, settings) if trial.base else None,
        model_dir=_folder(trial, settings),
        cache_dir=settings.cache_dir,
        seed=trial.seed,
        epochs=settings.epochs,
        batch_size=settings.batch_size,
        learning_rate=settings.learning_rate / (1 if trial.normalize and not trial.base else 5),
        crop="none",
        flip=False,
        log_steps=max(steps // LINES, 1),
    )
    diverged = False
    try:
        trainer.train(config, arrays)
    except Diverged:
        log.info("It diverged.")
        diverged = True
    folder = staging.on_disk(config.model_dir, settings)
    logs = (_lines(folder / name) for name in ("metrics.jsonl", "validation.jsonl"))
    outcome = Outcome(trial, diverged, next(logs), next(logs), _gradient_norms(folder))
    if not trial.base:
        return outcome
    return replace(outcome, error_at_start=_error_at_start(trial, config.weights, arrays, settings))


def _folder(trial: Trial, settings: StudySettings) -> str:
    return f"{store.locate(settings.output)}/runs/{trial.name}"


def _lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def _gradient_norms(folder: Path) -> dict[int, list[float]]:
    events = EventAccumulator(str(folder / "tensorboard"), {"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if tag.startswith("gradient_norm/")]
    by_step: dict[int, list[float]] = {}
    for tag in (tag for tag in tags if "/conv" in tag):  # They were written in the model's order.
        for event in events.Scalars(tag):
            by_step.setdefault(event.step, []).append(event.value)
    return by_step


def _error_at_start(trial: Trial, weights: str, arrays: Arrays, settings: StudySettings) -> float:
    """Of the weights that the deepened run began with."""
    base, network = opening.load(weights, settings), trial.network(settings)
    own = base.preprocessing
    model = build_model(network, own.image_size, own.channels, base.task.outputs, seed=trial.seed)
    transfer.start_from(model, base, base.task)
    deep = replace(
        base, network=network, arrays={k: v.numpy() for k, v in by_name(model.weights).items()}
    )
    split = datasets.open_dataset(settings, arrays).validation
    return 100 - 100 * scoring.score(deep, split, [], InferenceSettings())[0]["top1"]
