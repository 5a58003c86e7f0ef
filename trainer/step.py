"""One training step: forward and backward, one packed all-reduce, then the update."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from pipeline import mixing
from pipeline.survey import Preprocessing
from trainer import optimizers
from trainer.collectives import all_reduce
from trainer.config import Config
from trainer.models import weight_name
from trainer.objective import Objective, normalize

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_PATIENCE = 2000  # Steps without an overflow after which the scale doubles.


class Step:
    """Owns the optimizer's state. Build it in the scope of `strategy`.

    Every variable has a copy on each replica, which updates its own from the same summed
    gradients. Nothing in a step waits for the host: metrics add up on the device until read.
    """

    def __init__(
        self,
        model: keras.Layer,
        objective: Objective,
        config: Config,
        strategy: tf.distribute.Strategy,
    ) -> None:
        self.model, self.objective, self.config, self.strategy = model, objective, config, strategy
        self.optimizer = optimizers.OPTIMIZERS[str(config.optimizer)]
        self.weights = {weight_name(w): w.value for w in model.trainable_weights}
        self.slots = {
            name: [tf.Variable(tf.zeros(weight.shape)) for _ in self.optimizer.slots]
            for name, weight in self.weights.items()
        }
        self.scaled = config.precision == "float16"
        self.updates = tf.Variable(0.0, dtype=tf.float64)
        self.loss_scale = tf.Variable(INITIAL_LOSS_SCALE if self.scaled else 1.0)
        self.good_steps = tf.Variable(0.0)
        self.totals = tf.Variable(tf.zeros(len(objective.names) + 1))
        self.gradients: list[Any] = []  # Of the last step, before clipping and decay.
        # Batch norm's all-reduce cannot sit inside a nested function.
        compiled = tf.function(self._backward, jit_compile=config.xla, autograph=False)
        self.backward = self._backward if config.sync_bn else compiled
        self.update = tf.function(self._update, jit_compile=True, autograph=False)
        self._run = tf.function(self._on_all_replicas, autograph=False)

    def __call__(self, batches: Iterator[Any], learning_rate: float) -> None:
        """Takes `accumulation_steps` batches, and updates the weights once."""
        self.gradients, sums = [], None
        for _ in range(self.config.accumulation_steps - 1):
            sums = self._run(next(batches), sums, None)
        self.gradients = self._run(next(batches), sums, tf.constant(learning_rate, tf.float32))

    def read_metrics(self) -> dict[str, float]:
        """The means since the last call. This waits for the device."""
        *sums, steps = self.totals.numpy().tolist()
        self.totals.assign(np.zeros(self.totals.shape, np.float32))
        return {name: s / steps for name, s in zip(self.objective.names, sums, strict=True)}

    def variables(self) -> dict[str, tf.Variable]:
        """All that a resume needs beside the model, by its name in a checkpoint."""
        counters = ("updates", "loss_scale", "good_steps", "totals")
        return {name: getattr(self, name) for name in counters} | {
            f"{slot}/{name}": variable
            for name, variables in self.slots.items()
            for slot, variable in zip(self.optimizer.slots, variables, strict=True)
        }

    def _on_all_replicas(self, batch: Any, earlier: Any, rate: tf.Tensor | None) -> Any:
        def replica(
            batch: dict[str, tf.Tensor], earlier: list[tf.Tensor] | None
        ) -> list[tf.Tensor]:
            sums = self.backward(batch)
            if earlier is not None:
                sums = [a + b for a, b in zip(earlier, sums, strict=True)]
            if rate is None:
                return sums
            *gradients, metrics = all_reduce(sums)
            self.update(gradients, metrics, rate)
            return gradients

        results = self.strategy.run(replica, (batch, earlier))
        return results if rate is None else self.strategy.experimental_local_results(results)[0]

    def _backward(self, batch: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        """This slice's part of each mean gradient, then of the vector of mean metrics."""
        config, images, targets = self.config, batch["images"], batch["targets"]
        if config.mixes:
            images, own = mixing.apply(images, batch["mix"])
        with tf.GradientTape() as tape:
            outputs = self.model(normalize(images, Preprocessing.of(config)), training=True)
            judged = self.objective.train(outputs, targets, config.label_smoothing)
            if config.mixes:
                other = self.objective.train(
                    outputs, mixing.partners(targets), config.label_smoothing
                )
                judged = tf.nest.map_structure(lambda a, b: own * a + (1 - own) * b, judged, other)
            losses, metrics = judged
            loss = tf.reduce_sum(losses) * (self.loss_scale / config.batch_size)
        gradients = tape.gradient(loss, list(self.weights.values()))
        if self.scaled:
            gradients = [gradient / self.loss_scale for gradient in gradients]
        sums = tf.stack([tf.reduce_sum(metrics[name]) for name in self.objective.names])
        return [*gradients, sums / config.batch_size]

    def _update(self, gradients: list[tf.Tensor], metrics: tf.Tensor, rate: tf.Tensor) -> None:
        config = self.config
        self.totals.assign_add(tf.concat([metrics, [1.0]], 0))
        norm = tf.linalg.global_norm(gradients)
        if config.clip_norm:
            gradients = [g * tf.minimum(1.0, config.clip_norm / (norm + 1e-6)) for g in gradients]
        # An overflow on any replica has reached them all through the sum, so all skip the step.
        finite = tf.math.is_finite(norm) if self.scaled else tf.constant(True)
        count = tf.cast(self.updates + 1, tf.float32)
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            context = optimizers.Context(
                config, rate, count, optimizers.decay_of(config, len(weight.shape))
            )
            values = self.optimizer.rule(context, weight, gradient, *self.slots[name])
            for variable, value in zip([weight, *self.slots[name]], values, strict=True):
                variable.assign(tf.where(finite, value, variable) if self.scaled else value)
        self.updates.assign_add(tf.cast(finite, tf.float64))
        if self.scaled:
            grows = self.good_steps + 1 >= LOSS_SCALE_PATIENCE
            factor = tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5)
            self.loss_scale.assign(self.loss_scale * factor)
            self.good_steps.assign(tf.where(finite & ~grows, self.good_steps + 1, 0.0))
