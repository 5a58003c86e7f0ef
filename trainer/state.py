"""A run in progress: its parts, and its state as a checkpoint holds it."""

import dataclasses
import functools
import math
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from pipeline import schema, survey
from pipeline.errors import Diverged
from pipeline.holdout import History
from pipeline.loader import Loader
from trainer import advice, networks
from trainer.checkpoint import Checkpoint
from trainer.config import Config
from trainer.evaluation import Evaluator
from trainer.loop import Stopwatch
from trainer.models import weight_name
from trainer.schedule import Plan, Progress
from trainer.step import Step
from trainer.weights import Augmentation


@dataclass
class Run:
    """What the callbacks work on."""

    config: Config
    plan: Plan
    step: Step
    evaluator: Evaluator
    loaders: dict[str, Loader]
    history: History = field(default_factory=History)
    progress: Progress = field(default_factory=Progress)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    @property
    def ended(self) -> bool:
        return self.progress.step == self.plan.steps

    @functools.cached_property
    def white(self) -> float | None:
        return survey.white(self.loaders["train"].split)

    def variables(self, optimizer: bool) -> dict[str, tf.Variable]:
        """By their names in a checkpoint."""
        scored = self.step.averaged or self.step.model
        found = {f"model/{weight_name(weight)}": weight.value for weight in scored.weights}
        if optimizer:
            found |= {f"optimizer/{name}": v for name, v in self.step.variables().items()}
        return found

    def snapshot(self, optimizer: bool = True) -> Checkpoint:
        """The first replica's state, copied to the host. Raises Diverged rather than hold a NaN."""
        arrays = {name: variable.numpy() for name, variable in self.variables(optimizer).items()}
        self.require_finite(*(np.sum(array, dtype=np.float64) for array in arrays.values()))
        facts = {
            "network": schema.plain(networks.find(self.config.model)),
            "preprocessing": schema.plain(self.loaders["validation"].renderer.view),
            "augmentation": Augmentation.of(schema.plain(self.config))._asdict(),
            "white": self.white,
            **schema.plain(self.step.objective),
            "progress": dataclasses.asdict(self.progress),
            "skipped": {
                name: list(loader.renderer.skipped) for name, loader in self.loaders.items()
            },
        }
        return Checkpoint(facts, arrays, self.history)

    def restore(self, checkpoint: Checkpoint) -> None:
        self.progress = Progress(**checkpoint.facts["progress"])
        self.history = checkpoint.history or self.history
        # Format 1 has one count of updates. Blocks that have already joined go on with that.
        has_joined = self.progress.step > int((self.config.shallow_until or 0) * self.plan.steps)
        late_updates = checkpoint.arrays["optimizer/updates"] * has_joined
        arrays = {"optimizer/late_updates": late_updates} | checkpoint.arrays
        for name, variable in self.variables(optimizer=True).items():
            variable.assign(arrays[name])
        for name, loader in self.loaders.items():
            loader.renderer.skipped |= dict.fromkeys(checkpoint.facts["skipped"][name])

    def require_finite(self, *values: float) -> None:
        if not all(map(math.isfinite, values)):
            raise Diverged(
                f"The loss is no longer finite at step {self.progress.step:,}. "
                + advice.after_divergence(self.config)
            )
