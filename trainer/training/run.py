"""A run in progress: its parts, and its state as a checkpoint holds it."""

import dataclasses
import functools
from dataclasses import dataclass, field, replace

import numpy as np
import tensorflow as tf

from pipeline.index.dataset import pixel_max
from pipeline.index.holdout import History
from pipeline.loading.loader import Loader
from pipeline.runtime import schema
from trainer.callbacks.callback import RunView, Timing, Validated
from trainer.config import advice, defaults
from trainer.config.plan import Plan
from trainer.config.settings import Settings
from trainer.inference.evaluator import Evaluator
from trainer.models.blocks import by_name
from trainer.runs.checkpoint import Checkpoint, weights_sha256
from trainer.runs.progress import Progress
from trainer.tasks import known
from trainer.tasks.task import Scores
from trainer.training.extras import Extras
from trainer.training.step import Step
from trainer.weights.trained import CROPS, describe_network

_BEST = "optimizer/best/"


@dataclass
class Run:
    """Only the loop changes it. Callbacks get its `view`."""

    settings: Settings
    plan: Plan
    step: Step
    evaluator: Evaluator
    loaders: dict[str, Loader]
    history: History
    extras: Extras = field(default_factory=Extras)
    progress: Progress = field(default_factory=Progress)
    timing: Timing = field(default_factory=Timing)
    best_arrays: dict[str, np.ndarray] = field(default_factory=dict)  # Kept only with `patience`.

    def view(self) -> RunView:
        parts = self.settings, self.plan, self.progress, self.timing
        return RunView(*parts, self._weights, self.step.gradients, self.snapshot)

    def note_validation(self, reply: Validated) -> None:
        record, before, own = (
            {"step": self.progress.step, **reply.scores},
            self.progress,
            self.settings.schedule,
        )
        rank = functools.partial(known.rank, self.step.task, own.best_metric)
        if not (reply.counts and (not before.best or rank(record) > rank(before.best))):
            self.progress = replace(
                before, validation=record, since_best=before.since_best + reply.counts
            )
            return
        self.progress = replace(before, validation=record, best=record, since_best=0)
        if own.patience:
            self.best_arrays = {name: x.numpy() for name, x in self.variables(False).items()}

    def return_to_best(self) -> None:
        for name, variable in self.variables(False).items() if self.best_arrays else ():
            variable.assign(self.best_arrays[name])

    def variables(self, optimizer: bool) -> dict[str, tf.Variable]:
        """By their names in a checkpoint."""
        scored = self.step.averaged or self.step.model
        found = {f"model/{name}": v for name, v in by_name(scored.weights).items()}
        if optimizer:
            found |= {f"optimizer/{name}": v for name, v in self.step.variables().items()}
        return found

    def snapshot(self, optimizer: bool = True) -> Checkpoint:
        """The first replica's state, copied to the host. Raises Diverged rather than hold a NaN."""
        arrays = {name: variable.numpy() for name, variable in self.variables(optimizer).items()}
        extremes = (end(array) for array in arrays.values() for end in (np.min, np.max))
        advice.require_finite(self.settings, self.progress.step, *extremes)
        arrays |= {_BEST + name: x for name, x in self.best_arrays.items() if optimizer}
        values, task, network = self.settings.plain(), self.step.task, self.settings.model.network
        metadata = {
            **describe_network(network, self.step.model.config),
            "recipe": {} if self.extras.loss else defaults.for_going_further(self.settings),
            "preprocessing": schema.plain(self.loaders["validation"].settings.preprocessing),
            "augmentation": {name: values[name] for name in CROPS},
            "white": self._pixel_max,
            "scales_loss": self.step.updater.scales_loss,
            "task": task.name,
            **schema.plain(task),
            "progress": dataclasses.asdict(self.progress),
            "skipped": {name: list(x.renderer.skipped) for name, x in self.loaders.items()},
        }
        return Checkpoint(metadata, arrays, self.history)

    def restore(self, saved: Checkpoint) -> None:
        self.progress = Progress(**saved.metadata["progress"])
        self.step.done.assign(self.progress.step)
        self.history = saved.history or self.history
        # Format 1 has one count of updates. Blocks that have already joined go on with that.
        has_joined = self.progress.step > int(
            self.settings.schedule.shallow_until * self.plan.steps
        )
        late_updates = saved.arrays["optimizer/updates"] * has_joined
        arrays = {"optimizer/late_updates": late_updates} | saved.arrays
        for name, variable in self.variables(optimizer=True).items():
            variable.assign(arrays[name])
        self.best_arrays = {
            k.removeprefix(_BEST): x for k, x in arrays.items() if k.startswith(_BEST)
        }
        updater = self.step.updater
        if not (updater.scales_loss and saved.metadata.get("scales_loss", True)):
            updater.loss_scale.assign(updater.first_scale)  # The precision may have changed.
        for name, loader in self.loaders.items():
            loader.renderer.skipped |= dict.fromkeys(saved.metadata["skipped"][name])

    def result(self) -> Scores:
        """What `result.json` holds."""
        return {
            **self.view().scores,
            **({"stopped_at": self.progress.step} if self.settings.schedule.patience else {}),
            "parameters": sum(weight.shape.num_elements() for weight in self.step.weights.values()),
            "train_examples": self.plan.examples,
            "skipped": sorted(name for x in self.loaders.values() for name in x.renderer.skipped),
            "train_seconds": round(self.progress.train_seconds, 3),
            "weights_sha256": weights_sha256(self.snapshot(optimizer=False).arrays),
        }

    @functools.cached_property
    def _pixel_max(self) -> float | None:
        return pixel_max(self.loaders["train"].split)

    def _weights(self) -> dict[str, np.ndarray]:
        return {k.removeprefix("model/"): v.numpy() for k, v in self.variables(False).items()}
