"""One replica's forward and backward pass, and the messages in which its gradients travel."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from pipeline.images import mixing
from trainer.config.settings import Settings
from trainer.models.blocks import Chain, Model, by_name
from trainer.models.layers import normalize
from trainer.tasks.task import Mix, Task
from trainer.training.extras import NO_EXTRAS, Augmenter, Extras, user_losses

Tensors = dict[str, tf.Tensor]
# A slice's part of the mean gradients, times the loss scale, and last its part of the vector of
# mean metrics. A lone replica has a tensor for each weight. Several have a vector for each stage.
Sums = list[tf.Tensor]

STAGE_SHARE, LAST_SHARE = 1 / 8, 1 / 64  # Of the weights: what a stage sends, and the last at most.


def cut(parts: Sequence[Chain]) -> list[list[Chain]]:
    """Stages, from the head back. Nothing hides the last one's message, so they grow smaller."""
    sizes = [
        sum(weight.shape.num_elements() for weight in by_name(x.trainable_weights).values())
        for x in parts
    ]
    stages: list[list[Chain]] = [[]]
    total, own = sum(sizes), 0
    for place in reversed(range(len(parts))):
        stages[-1].insert(0, parts[place])
        own, left = own + sizes[place], sum(sizes[:place])
        if left and own + left > LAST_SHARE * total and own >= min(STAGE_SHARE * total, 3 * left):
            stages.append([])
            own = 0
    return stages


class Backward:
    """With `in_stages`, each stage's message is complete before the next stage begins.

    So it can travel meanwhile. Nothing leaves a compiled program before that ends, and without
    one the executor would leave all the kernels' gradients until last.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: Settings,
        loss_scale: tf.Variable,
        replicas: int,
        in_stages: bool,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self.model, self.task, self.settings, self.loss_scale = model, task, settings, loss_scale
        self.packs, self.user_loss = replicas > 1, extras.loss
        self.in_stages = in_stages and not settings.model.freeze and len(model.parts(False)) > 1
        self.augment = extras.augment and Augmenter(extras.augment, settings.preprocessing.shape)
        self._states = model.random_states + (self.augment.random_states if self.augment else [])
        self._branches = len(model.branches) if settings.model.stochastic_depth else 0
        # Each image's random numbers: one for each branch, and then two that make a seed.
        self.draws = self._branches + 2 * bool(self._states or self.augment)
        self._whole = self._compiled(self._in_one_piece)
        pieces: list[Callable] = [self._inputs, self._forward, self._loss, self._message]
        self._pieces = list(map(self._compiled, pieces)) if settings.model.xla else pieces

    def __call__(self, batch: Tensors, earlier: Sums | None, shallow: bool, dtype: str) -> Sums:
        """The sums with those of the `earlier` passes. Messages come as `dtype`."""
        if self.draws > self._branches:
            seed = tf.cast(batch["draws"][0, -2:] * 2**24, tf.int32)
            for number, state in enumerate(self._states):
                state.assign(tf.cast(seed + [number, 0], state.dtype))  # noqa: RUF005
            if self.augment:  # Here, since XLA cannot compile all of TensorFlow's image ops.
                batch = batch | {"images": self.augment(batch["images"], seed)}
        return (self._staged if self.in_stages else self._whole)(batch, earlier, shallow, dtype)

    def weights(self, shallow: bool) -> list[dict[str, tf.Variable]]:
        """Those that train, for each stage."""
        stages: list[list] = (
            [[self.model.head]] if self.settings.model.freeze else self._stages(shallow)
        )
        return [
            by_name([weight for part in x for weight in part.trainable_weights]) for x in stages
        ]

    def unpack(self, messages: Sequence[tf.Tensor], shallow: bool) -> Tensors:
        """The float32 gradient of each weight, still times the loss scale."""
        stages, found = self.weights(shallow), {}
        if not self.packs:
            return dict(zip(stages[0], messages, strict=True))
        for message, weights in zip(messages, stages, strict=True):
            parts = tf.split(message, [weight.shape.num_elements() for weight in weights.values()])
            for (name, weight), part in zip(weights.items(), parts, strict=True):
                found[name] = tf.cast(tf.reshape(part, weight.shape), tf.float32)
        return found

    def _compiled(self, function: Callable) -> Callable:
        if self.settings.model.sync_bn:  # Its all-reduce cannot sit inside a nested function.
            return function
        return tf.function(function, jit_compile=self.settings.model.xla, autograph=False)

    def _stages(self, shallow: bool) -> list[list[Chain]]:
        parts = self.model.parts(shallow)
        return cut(parts) if self.in_stages else [parts]

    def _in_one_piece(
        self, batch: Tensors, earlier: Sums | None, shallow: bool, dtype: str
    ) -> Sums:
        images, extra = self._inputs(batch)
        with tf.GradientTape() as tape:
            loss, metrics = self._loss(self._forward(images, extra, shallow, 0), extra)
        weights = list(self.weights(shallow)[0].values())
        # A model that is not ours may leave a weight unused, or look rows up in one.
        gradients = [
            tf.zeros_like(weight) if gradient is None else tf.convert_to_tensor(gradient)
            for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True)
        ]
        if self.packs:
            return [
                self._message(gradients, earlier and earlier[0], dtype),
                metrics + earlier[-1] if earlier else metrics,
            ]
        sums = [*gradients, metrics]
        return [a + b for a, b in zip(earlier, sums, strict=True)] if earlier else sums

    def _staged(self, batch: Tensors, earlier: Sums | None, shallow: bool, dtype: str) -> Sums:
        inputs, forward, loss_of, message_of = self._pieces
        (y, extra), weights = inputs(batch), self.weights(shallow)
        recorded: list[tuple[tf.GradientTape, tf.Tensor, tf.Tensor]] = []
        for stage in reversed(range(len(weights))):
            x = y
            with tf.GradientTape() as tape:
                tape.watch(x if recorded else [])
                y = forward(x, extra, shallow, stage)
                if not stage:
                    y, metrics = loss_of(y, extra)
            recorded.append((tape, x, y))
        messages, dy = [], None
        for stage, (tape, x, y) in enumerate(reversed(recorded)):
            dx, *gradients = tape.gradient(y, [x, *weights[stage].values()], dy)
            messages.append(message_of(gradients, earlier and earlier[stage], dtype))
            with tf.control_dependencies(messages[-1:]):
                dy = None if dx is None else tf.identity(dx)
        return [*messages, metrics + earlier[-1] if earlier else metrics]

    def _inputs(self, batch: Tensors) -> tuple[tf.Tensor, Tensors]:
        """The normalised images, and what else the model and the loss need."""
        images, extra = batch["images"], {"targets": batch["targets"]}
        if self.settings.augmentation.mixes:
            images, extra["own"] = mixing.apply(images, batch["mix"])
        if self._branches:
            most = self.settings.model.stochastic_depth
            skips = np.linspace(0, most, self._branches, dtype=np.float32)
            draws = batch["draws"][:, : self._branches]
            extra["scales"] = tf.where(draws >= skips, 1 / (1 - skips), 0.0)
        return normalize(images, self.settings.preprocessing), extra

    def _forward(self, x: tf.Tensor, extra: Tensors, shallow: bool, stage: int) -> tf.Tensor:
        parts, training = self._stages(shallow)[stage], not self.settings.model.freeze
        return self.model.run_parts(parts, x, training, extra.get("scales"))

    def _loss(self, outputs: tf.Tensor, extra: Tensors) -> tuple[tf.Tensor, tf.Tensor]:
        targets, batch_size = extra["targets"], self.settings.sampling.batch_size
        mix = Mix(extra["own"], mixing.partners(targets)) if "own" in extra else None
        losses, metrics = self.task.losses(outputs, targets, mix, self.settings.loss)
        if self.user_loss:
            losses = metrics["loss"] = user_losses(self.user_loss, self.task, outputs, targets, mix)
        if (of_layers := self.model.own_loss()) is not None:
            losses, metrics["loss"] = losses + of_layers, metrics["loss"] + of_layers
        sums = tf.stack([tf.reduce_sum(metrics[name]) for name in self.task.metrics])
        loss = tf.reduce_sum(losses) * (tf.stop_gradient(self.loss_scale) / batch_size)
        return loss, tf.stop_gradient(sums) / batch_size

    def _message(
        self, gradients: list[tf.Tensor], earlier: tf.Tensor | None, dtype: str
    ) -> tf.Tensor:
        if earlier is None:  # Narrowed first, there is less to copy.
            return tf.concat([tf.cast(tf.reshape(x, [-1]), dtype) for x in gradients], 0)
        return tf.cast(earlier + self._message(gradients, None, "float32"), dtype)
