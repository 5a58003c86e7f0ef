"""One training step: forward and backward, one packed all-reduce, then the update."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from pipeline import mixing
from pipeline.survey import Preprocessing
from trainer import optimizers
from trainer.collectives import all_reduce
from trainer.models import Model, weight_name
from trainer.objective import Objective, judge, normalize

Tensors = dict[str, tf.Tensor]

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_PATIENCE = 2000  # Steps without an overflow after which the scale doubles.


class Step:
    """Owns the optimizer's state. Build it in the scope of `strategy`.

    Every variable has a copy on each replica, which updates its own from the same summed
    gradients. Nothing in a step waits for the host: metrics add up on the device until read.
    `averaged`, if given, is a second model that follows the first with `ema_decay`.
    """

    def __init__(
        self,
        model: Model,
        objective: Objective,
        config: Any,
        strategy: tf.distribute.Strategy,
        averaged: Model | None = None,
    ) -> None:
        self.model, self.objective, self.config, self.strategy = model, objective, config, strategy
        self.averaged = averaged
        self.weights = self._trained(shallow=False)
        self.slots = {
            name: {
                slot: tf.Variable(tf.zeros(weight.shape))
                for slot in optimizers.optimizer_of(config, len(weight.shape)).slots
            }
            for name, weight in self.weights.items()
        }
        self.draws = len(model.branches) if config.stochastic_depth else 0
        self.scaled = config.precision == "float16"
        self.updates = tf.Variable(0.0, dtype=tf.float64)
        # Blocks that join late count their own updates: Adam's bias correction depends on it.
        self.late = self.weights.keys() - self._trained(shallow=bool(config.shallow_until)).keys()
        self.late_updates = tf.Variable(0.0, dtype=tf.float64)
        self.loss_scale = tf.Variable(INITIAL_LOSS_SCALE if self.scaled else 1.0)
        self.good_steps = tf.Variable(0.0)
        self.totals = tf.Variable(tf.zeros(len(objective.names) + 1))
        self.gradients: Tensors = {}  # Of the last step, before clipping and decay.
        # Batch norm's all-reduce cannot sit inside a nested function.
        compiled = tf.function(self._backward, jit_compile=config.xla, autograph=False)
        self.backward = self._backward if config.sync_bn else compiled
        # A GPU wants the update as one program. A CPU starts sooner with one for each shape.
        whole = config.xla or bool(tf.config.list_physical_devices("GPU"))
        self.update = tf.function(self._update, jit_compile=whole, autograph=False)
        self._stepped = tf.function(self._one_weight, jit_compile=True, autograph=False)
        self._run = tf.function(self._on_all_replicas, autograph=False)

    def __call__(self, batches: Iterator[Any], learning_rate: float, shallow: bool = False) -> None:
        """Takes `accumulation_steps` batches, and updates the weights once."""
        self.gradients, sums = {}, None
        for _ in range(self.config.accumulation_steps - 1):
            sums = self._run(next(batches), sums, None, shallow)
        rate = tf.constant(learning_rate, tf.float32)
        self.gradients = self._run(next(batches), sums, rate, shallow)

    def read_metrics(self) -> dict[str, float]:
        """The means since the last call. This waits for the device."""
        *sums, steps = self.totals.numpy().tolist()
        self.totals.assign(np.zeros(self.totals.shape, np.float32))
        return {name: s / steps for name, s in zip(self.objective.names, sums, strict=True)}

    def variables(self) -> dict[str, tf.Variable]:
        """All that a resume needs beside the model that is scored, by its name in a checkpoint."""
        counters = ("updates", "late_updates", "loss_scale", "good_steps", "totals")
        unaveraged = self.model.weights if self.averaged else ()
        return (
            {name: getattr(self, name) for name in counters}
            | {f"{s}/{name}": v for name, slots in self.slots.items() for s, v in slots.items()}
            | {f"unaveraged/{weight_name(weight)}": weight.value for weight in unaveraged}
        )

    def _trained(self, shallow: bool) -> dict[str, tf.Variable]:
        parts = self.model.parts(shallow)[-1 if self.config.freeze else 0 :]
        return {weight_name(w): w.value for part in parts for w in part.trainable_weights}

    def _on_all_replicas(
        self, batch: Any, earlier: Any, rate: tf.Tensor | None, shallow: bool
    ) -> Any:
        def replica(batch: Tensors, earlier: list[tf.Tensor] | None) -> Any:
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

    def _backward(self, batch: Tensors, shallow: bool) -> list[tf.Tensor]:
        """This slice's part of each mean gradient, then of the vector of mean metrics."""
        config, images, own, scales = self.config, batch["images"], None, None
        if config.mixes:
            images, own = mixing.apply(images, batch["mix"])
        if self.draws:
            skips = np.linspace(0, config.stochastic_depth, self.draws, dtype=np.float32)
            scales = tf.where(batch["draws"] >= skips, 1 / (1 - skips), 0.0)
        images = normalize(images, Preprocessing.of(config))
        with tf.GradientTape() as tape:
            outputs = self.model(images, training=not config.freeze, shallow=shallow, scales=scales)
            losses, metrics = judge(self.objective, config, outputs, batch["targets"], own)
            loss = tf.reduce_sum(losses) * (self.loss_scale / config.batch_size)
        gradients = tape.gradient(loss, list(self._trained(shallow).values()))
        if self.scaled:
            gradients = [gradient / self.loss_scale for gradient in gradients]
        sums = tf.stack([tf.reduce_sum(metrics[name]) for name in self.objective.names])
        return [*gradients, sums / config.batch_size]

    def _update(self, gradients: Tensors, metrics: tf.Tensor, rate: tf.Tensor) -> None:
        config = self.config
        self.totals.assign_add(tf.concat([metrics, [1.0]], 0))
        norm = tf.linalg.global_norm(
            [gradients[name] for name in self.weights if name in gradients]
        )
        clip = tf.minimum(1.0, config.clip_norm / (norm + 1e-6)) if config.clip_norm else 1.0
        # An overflow on any replica has reached them all through the sum, so all skip the step.
        finite = tf.math.is_finite(norm) if self.scaled else tf.constant(True)
        count, late_count = (tf.cast(n + 1, tf.float32) for n in (self.updates, self.late_updates))
        for name, gradient in gradients.items():
            variables = [self.weights[name], *self.slots[name].values()]
            own_rate = rate * config.head_rate if name.startswith("head/") else rate
            own_count = late_count if name in self.late else count
            old = (variable.value() for variable in variables)
            values = self._stepped(gradient, clip, own_rate, own_count, *old)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(tf.where(finite, value, variable) if self.scaled else value)
        if self.averaged:
            # At first the average forgets quickly, so that the initial weights leave no trace.
            share = tf.maximum(1 - config.ema_decay, 9 / (count + 8))
            for average, weight in zip(self.averaged.weights, self.model.weights, strict=True):
                average.value.assign_add(share * (weight.value - average.value))
        self.updates.assign_add(tf.cast(finite, tf.float64))
        if self.late & gradients.keys():
            self.late_updates.assign_add(tf.cast(finite, tf.float64))
        if self.scaled:
            grows = self.good_steps + 1 >= LOSS_SCALE_PATIENCE
            factor = tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5)
            self.loss_scale.assign(self.loss_scale * factor)
            self.good_steps.assign(tf.where(finite & ~grows, self.good_steps + 1, 0.0))

    def _one_weight(
        self, gradient: tf.Tensor, clip: Any, rate: tf.Tensor, count: tf.Tensor, *old: tf.Tensor
    ) -> list[tf.Tensor]:
        """The new values of a weight and its slots."""
        config, rank = self.config, len(gradient.shape)
        context = optimizers.Context(config, rate, count, optimizers.decay_of(config, rank))
        return optimizers.optimizer_of(config, rank).rule(
            context, old[0], gradient * clip, *old[1:]
        )
