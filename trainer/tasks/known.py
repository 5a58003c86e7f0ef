"""The table of tasks."""

import dataclasses
from typing import Any

from trainer.tasks.classification import Classification
from trainer.tasks.multilabel import Multilabel
from trainer.tasks.regression import Regression
from trainer.tasks.task import Scores, Task

TASKS: dict[str, type[Task]] = {
    task.name: task for task in (Classification, Multilabel, Regression)
}


def stored(metadata: dict[str, Any]) -> Task:
    """From a checkpoint's metadata. Format 1 does not name its task."""
    kind: Any = TASKS[
        metadata.get("task", "classification" if "classes" in metadata else "regression")
    ]
    return kind(*(tuple(metadata[field.name]) for field in dataclasses.fields(kind)))


def summary(scores: Scores) -> str:
    """A validation's metrics in words."""
    if not scores["examples"]:
        return "not scored, for want of a validation split"
    task = next(task for task in TASKS.values() if scores.keys() >= set(task.metrics))
    return f"{task.summary(scores)} on {scores['examples']:,} images"
