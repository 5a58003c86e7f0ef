"""Scores a split: every image exactly once, whatever the batch size and the replicas."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pipeline.loader import Loader
from trainer.collectives import from_first_replica
from trainer.devices import Devices
from trainer.objective import Objective, normalize


class Evaluator:
    """Padding and unreadable images have the weight 0, and so count for nothing."""

    def __init__(
        self, model: keras.Layer, objective: Objective, loader: Loader, devices: Devices, xla: bool
    ) -> None:
        self.model, self.objective, self.loader, self.devices = model, objective, loader, devices
        strategy, sums = devices.strategy, tf.function(self._sums, jit_compile=xla, autograph=False)
        statistics = [weight.value for weight in model.non_trainable_weights]
        self._batches = devices.distribute(loader.scoring()) if len(loader.split) else ()

        @tf.function(autograph=False)
        def score(batch: Any) -> tf.Tensor:
            # Given a compiled function itself, `run` would compile all replicas into one program.
            return strategy.reduce(
                "sum", strategy.run(lambda part: sums(part), (batch,)), axis=None
            )

        @tf.function(autograph=False)
        def share_statistics() -> None:
            if statistics and devices.replicas > 1:
                strategy.run(lambda: from_first_replica(statistics))

        self._score, self._share_statistics = score, share_statistics

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> dict[str, Any]:
        """`examples` and each metric's mean, with the first replica's batch norm statistics."""
        self._share_statistics()
        parts = [np.zeros(1 + len(self.objective.names))]
        for batch in self.loader.iterate(self._batches):
            parts.append(self._score(batch))
            between_batches()
        count, *sums = np.array(parts, np.float64).sum(0).tolist()
        means = [total / count if count else None for total in sums]
        return {"examples": round(count), **dict(zip(self.objective.names, means, strict=True))}

    def _sums(self, batch: dict[str, tf.Tensor]) -> tf.Tensor:
        outputs = self.model(normalize(batch["images"], self.loader.renderer.view), training=False)
        metrics, counts = self.objective.score(outputs, batch["targets"]), batch["weights"] > 0
        columns = [batch["weights"], *(metrics[name] for name in self.objective.names)]
        return tf.reduce_sum(tf.where(counts, tf.stack(columns), 0.0), axis=1)
