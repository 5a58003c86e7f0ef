"""One training step: forward and backward, one packed all-reduce, then the update."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from pipeline.images import mixing
from trainer.config.settings import Settings
from trainer.distributed.collectives import all_reduce
from trainer.models.blocks import Model, by_name
from trainer.models.layers import normalize
from trainer.tasks.task import Mix, Task
from trainer.training.updater import Updater

Tensors = dict[str, tf.Tensor]
Sums = list[tf.Tensor]  # A slice's part of each mean gradient, then of the vector of mean metrics.


class Step:
    """Build it in the scope of `strategy`.

    Every variable has a copy on each replica, which updates its own from the same summed
    gradients. Nothing in a step waits for the host: metrics add up on the device until read.
    `averaged`, if given, is a second model that follows the first with `ema_decay`.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: Settings,
        strategy: tf.distribute.Strategy,
        averaged: Model | None = None,
    ) -> None:
        self.model, self.task, self.settings, self.strategy = model, task, settings, strategy
        self.averaged, self.weights = averaged, self._trained(shallow=False)
        pairs = zip(averaged.weights, model.weights, strict=True) if averaged else ()
        self.updater = Updater(
            settings.optimizer,
            self.weights,
            head=by_name(model.head.weights).keys(),
            late=self.weights.keys() - self._trained(bool(settings.schedule.shallow_until)).keys(),
            averages=[(average.value, weight.value) for average, weight in pairs],
            scales_loss=settings.model.precision == "float16",
        )
        self.draws = len(model.branches) if settings.model.stochastic_depth else 0
        self.totals = tf.Variable(tf.zeros(len(task.metrics) + 1))
        self.gradients: Tensors = {}  # Of the last step, before clipping and decay.
        # Batch norm's all-reduce cannot sit inside a nested function.
        compiled = tf.function(self._backward, jit_compile=settings.model.xla, autograph=False)
        self.backward = self._backward if settings.model.sync_bn else compiled
        # A GPU wants the update as one program. A CPU starts sooner with one for each shape.
        whole = settings.model.xla or bool(tf.config.list_physical_devices("GPU"))
        self.update = tf.function(self._update, jit_compile=whole, autograph=False)
        self._run = tf.function(self._on_all_replicas, autograph=False)

    def __call__(
        self, batches: Iterator[Tensors], learning_rate: float, shallow: bool = False
    ) -> None:
        """Takes `accumulation_steps` batches, and updates the weights once."""
        self.gradients, sums = {}, None
        for _ in range(self.settings.devices.accumulation_steps - 1):
            sums = self._run(next(batches), sums, None, shallow)
        rate = tf.constant(learning_rate, tf.float32)
        self.gradients = self._run(next(batches), sums, rate, shallow)

    def read_metrics(self) -> dict[str, float]:
        """The means since the last call. This waits for the device."""
        *sums, steps = self.totals.numpy().tolist()
        self.totals.assign(np.zeros(self.totals.shape, np.float32))
        return {name: s / steps for name, s in zip(self.task.metrics, sums, strict=True)}

    def variables(self) -> dict[str, tf.Variable]:
        """All that a resume needs beside the model that is scored, by its name in a checkpoint."""
        unaveraged = by_name(self.model.weights if self.averaged else ())
        own = {"totals": self.totals} | {f"unaveraged/{k}": v for k, v in unaveraged.items()}
        return self.updater.variables() | own

    def _trained(self, shallow: bool) -> dict[str, tf.Variable]:
        parts = [self.model.head] if self.settings.model.freeze else self.model.parts(shallow)
        return by_name([weight for part in parts for weight in part.trainable_weights])

    def _on_all_replicas(
        self, batch: Tensors, earlier: Sums | None, rate: tf.Tensor | None, shallow: bool
    ) -> Sums | Tensors:
        """Without a `rate`, it only adds to the sums of the `earlier` passes."""

        def replica(batch: Tensors, earlier: Sums | None) -> Sums | Tensors:
            sums = self.backward(batch, shallow)
            if earlier is not None:
                sums = [a + b for a, b in zip(earlier, sums, strict=True)]
            if rate is None:
                return sums
            *summed, metrics = all_reduce(sums)
            gradients = dict(zip(self._trained(shallow), summed, strict=True))
            self.update(gradients, metrics, rate)
            return gradients

        results = self.strategy.run(replica, (batch, earlier))
        return results if rate is None else self.strategy.experimental_local_results(results)[0]

    def _backward(self, batch: Tensors, shallow: bool) -> Sums:
        settings, loss_scale = self.settings, self.updater.loss_scale
        images, targets, mix, scales = batch["images"], batch["targets"], None, None
        if settings.augmentation.mixes:
            images, own = mixing.apply(images, batch["mix"])
            mix = Mix(own, mixing.partners(targets))
        if self.draws:
            skips = np.linspace(0, settings.model.stochastic_depth, self.draws, dtype=np.float32)
            scales = tf.where(batch["draws"] >= skips, 1 / (1 - skips), 0.0)
        images, training = normalize(images, settings.preprocessing), not settings.model.freeze
        with tf.GradientTape() as tape:
            outputs = self.model(images, training=training, shallow=shallow, scales=scales)
            losses, metrics = self.task.losses(outputs, targets, mix, settings.loss)
            loss = tf.reduce_sum(losses) * (loss_scale / settings.sampling.batch_size)
        gradients = tape.gradient(loss, list(self._trained(shallow).values()))
        if self.updater.scales_loss:
            gradients = [gradient / loss_scale for gradient in gradients]
        sums = tf.stack([tf.reduce_sum(metrics[name]) for name in self.task.metrics])
        return [*gradients, sums / settings.sampling.batch_size]

    def _update(self, gradients: Tensors, metrics: tf.Tensor, rate: tf.Tensor) -> None:
        self.totals.assign_add(tf.concat([metrics, [1.0]], 0))
        self.updater.apply(gradients, rate)
