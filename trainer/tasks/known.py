"""The table of tasks."""

import dataclasses
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime.text import printable
from trainer.tasks.classification import Classification
from trainer.tasks.multilabel import Multilabel
from trainer.tasks.regression import Regression
from trainer.tasks.task import Scores, Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression)
}
FAILING_RECALL = 0.5
_ERRORS = ("loss", "mse", "mae")  # Lower is better.


def stored(metadata: dict[str, Any]) -> Task:
    """From a checkpoint's metadata. Format 1 does not name its task."""
    kind: Any = TASKS[
        metadata.get("task", "classification" if "classes" in metadata else "regression")
    ]
    return kind(*(tuple(metadata[field.name]) for field in dataclasses.fields(kind)))


def untrained(name: str, outputs: list[str]) -> dict[str, Any]:
    """The metadata for weights from elsewhere, whose outputs have these names."""
    in_own_units = {"target_mean": [0.0] * len(outputs), "target_std": [1.0] * len(outputs)}
    return {"task": TASKS[name].name, "classes": outputs} | in_own_units


def summary(scores: Scores) -> str:
    """A validation's metrics in words."""
    if not scores["examples"]:
        return "not scored, for want of a validation split"
    task = next(task for task in TASKS.values() if scores.keys() >= set(task.metrics))
    words = f"{task.summary(scores)} on {scores['examples']:,} images"
    if (recall := scores.get("worst_recall", 1)) < FAILING_RECALL:
        words += f"; the class {printable(scores['worst_class'])} has a recall of only {recall:.0%}"
    return words


def check_metric(task: Task, name: str) -> None:
    if name and name not in task.scores:
        raise InputError(
            f"With {task}, best_metric cannot be {name!r}. Choose from: {', '.join(task.scores)}."
        )


def rank(task: Task, name: str, scores: Scores) -> tuple[float, float]:
    """The best weights rank highest. `name` is `best_metric`, and the loss breaks a tie."""
    name = name or task.scores[0]
    return (scores[name] or 0) * (-1 if name in _ERRORS else 1), -scores["loss"]
