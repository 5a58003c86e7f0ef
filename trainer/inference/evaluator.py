"""Scores a split: every image exactly once, whatever the batch size and the replicas."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from pipeline.loading.loader import Loader
from trainer.distributed.collectives import from_first_replica
from trainer.distributed.devices import Devices
from trainer.tasks.task import Report, Scores, Task

Tensors = dict[str, tf.Tensor]


class Evaluator:
    """Padding and unreadable images have the weight 0, and so count for nothing.

    `forward` maps raw pixels to outputs, and `statistics` are its batch norm's variables.
    """

    def __init__(
        self,
        forward: Callable[[tf.Tensor], tf.Tensor],
        task: Task,
        loader: Loader,
        devices: Devices,
        xla: bool,
        statistics: Sequence[tf.Variable] = (),
    ) -> None:
        self.forward, self.task, self.loader = forward, task, loader
        self._found: dict[str, np.ndarray] = {}  # For each example: its weight, metrics and answer.
        strategy = devices.strategy
        score_batch = tf.function(self._score_batch, jit_compile=xla, autograph=False)
        self._stream = loader.scoring()
        self._batches = devices.distribute(self._stream.dataset()) if len(loader.split) else ()

        def in_own_row(batch: Tensors) -> tf.Tensor:
            """[replicas, images, columns]: summed, it holds every replica's results, in order."""
            columns = score_batch(batch)
            self._shapes = {name: x.shape[1:].as_list() for name, x in columns.items()}
            rows = [tf.reshape(x, [x.shape[0], -1]) for x in columns.values()]
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            own = tf.range(devices.replicas)[:, None, None] == replica
            return tf.where(own, tf.concat(rows, 1), 0.0)

        @tf.function(autograph=False)
        def score(batch: Tensors) -> tf.Tensor:
            return strategy.reduce("sum", strategy.run(in_own_row, (batch,)), axis=None)

        @tf.function(autograph=False)
        def share_statistics() -> None:
            if statistics and devices.replicas > 1:
                strategy.run(lambda: from_first_replica(list(statistics)))

        self._score, self._share_statistics = score, share_statistics

    def __call__(self, stops: Callable[[], bool] = lambda: False) -> Scores:
        """With the first replica's batch norm statistics. Empty if it `stops` after some batch."""
        self._share_statistics()
        parts = []
        for batch in self.loader.iterate(self._stream, self._batches):
            parts.append(self._score(batch))
            if stops():
                return {}
        if parts:
            rows = np.concatenate(parts).reshape(-1, parts[0].shape[2])[: len(self.loader.split)]
            ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()])
            columns = zip(self._shapes.items(), np.split(rows, ends[:-1], 1), strict=True)
            self._found = {name: x.reshape(-1, *shape) for (name, shape), x in columns}
        counted = np.flatnonzero(self._found.get("weights", ()))
        if not len(counted):
            return {"examples": 0} | dict.fromkeys(self.task.scores)
        found = {name: x[counted] for name, x in self._found.items()}
        means = {name: float(found[name].mean(dtype=np.float64)) for name in self.task.metrics}
        totals = self.task.totals(found, self.loader.split.targets[counted])
        return {"examples": len(counted)} | means | totals

    def report(self) -> Report | None:
        """On the last call."""
        return self.task.report(self.loader.renderer, self._found) if self._found else None

    def _score_batch(self, batch: Tensors) -> Tensors:
        found = self.task.score(self.forward(batch["images"]), batch["targets"])
        return {"weights": batch["weights"], **found}
