"""Updates the weights from their summed gradients, and holds the state that this takes."""

from collections.abc import Set

import tensorflow as tf

from trainer.config.settings import OptimizerSettings
from trainer.training import optimizers

INITIAL_LOSS_SCALE = 2.0**15
LOSS_SCALE_PATIENCE = 2000  # Steps without an overflow after which the scale doubles.


class Updater:
    """`head` and `late` name the head's weights, and those of the blocks that join late.

    `averages` pairs each weight's moving average, if there is one, with the weight.
    """

    def __init__(
        self,
        settings: OptimizerSettings,
        weights: dict[str, tf.Variable],
        head: Set[str],
        late: Set[str],
        averages: list[tuple[tf.Variable, tf.Variable]],
        scales_loss: bool,
        products: str = "float32",
    ) -> None:
        self.settings, self.weights, self.head, self.late = settings, weights, head, late
        self.averages, self.scales_loss, self.products = averages, scales_loss, products
        self.slots = {
            name: {
                slot: tf.Variable(tf.zeros(weight.shape))
                for slot in optimizers.optimizer_of(settings, len(weight.shape)).slots
            }
            for name, weight in weights.items()
        }
        self.updates = tf.Variable(0.0, dtype=tf.float64)
        # Blocks that join late count their own updates: Adam's bias correction depends on it.
        self.late_updates = tf.Variable(0.0, dtype=tf.float64)
        self.first_scale = INITIAL_LOSS_SCALE if scales_loss else 1.0
        self.loss_scale = tf.Variable(self.first_scale)
        self.good_steps = tf.Variable(0.0)
        self._compiled = tf.function(self._one_weight, jit_compile=True, autograph=False)
        # Kept whole, so that the graph has one copy for each shape, and not for each weight.
        self._plain = tf.function(
            self._one_weight, autograph=False, experimental_attributes={"_noinline": True}
        )

    def variables(self) -> dict[str, tf.Variable]:
        """By their names in a checkpoint."""
        counters = ("updates", "late_updates", "loss_scale", "good_steps")
        slots = {f"{s}/{name}": v for name, own in self.slots.items() for s, v in own.items()}
        return {name: getattr(self, name) for name in counters} | slots

    def apply(self, gradients: dict[str, tf.Tensor], rate: tf.Tensor) -> None:
        settings = self.settings
        norm = tf.linalg.global_norm([gradients[x] for x in self.weights if x in gradients])
        clip = tf.minimum(1.0, settings.clip_norm / (norm + 1e-6)) if settings.clip_norm else 1.0
        # An overflow on any replica has reached them all through the sum, so all skip the step.
        finite = tf.math.is_finite(norm) if self.scales_loss else tf.constant(True)
        count, late_count = (tf.cast(n + 1, tf.float32) for n in (self.updates, self.late_updates))
        for name, gradient in gradients.items():
            variables = [self.weights[name], *self.slots[name].values()]
            own_rate = rate * settings.head_rate if name in self.head else rate
            own_count = late_count if name in self.late else count
            old = (variable.value() for variable in variables)
            multiplies = optimizers.optimizer_of(settings, len(gradient.shape)).multiplies
            new_values = self._plain if multiplies else self._compiled
            values = new_values(gradient, clip, own_rate, own_count, *old)
            for variable, value in zip(variables, values, strict=True):
                variable.assign(tf.where(finite, value, variable) if self.scales_loss else value)
        # At first an average forgets quickly, so that the initial weights leave no trace.
        share = tf.maximum(1 - settings.ema_decay, 9 / (count + 8))
        for average, weight in self.averages:
            average.assign_add(share * (weight - average))
        self.updates.assign_add(tf.cast(finite, tf.float64))
        if self.late & gradients.keys():
            self.late_updates.assign_add(tf.cast(finite, tf.float64))
        if self.scales_loss:
            grows = self.good_steps + 1 >= LOSS_SCALE_PATIENCE
            factor = tf.where(finite, tf.where(grows, 2.0, 1.0), 0.5)
            self.loss_scale.assign(self.loss_scale * factor)
            self.good_steps.assign(tf.where(finite & ~grows, self.good_steps + 1, 0.0))

    def _one_weight(
        self,
        gradient: tf.Tensor,
        clip: tf.Tensor | float,
        rate: tf.Tensor,
        count: tf.Tensor,
        *old: tf.Tensor,
    ) -> list[tf.Tensor]:
        """The new values of a weight and its slots."""
        settings, rank = self.settings, len(gradient.shape)
        decay = optimizers.decay_of(settings, rank)
        context = optimizers.Context(settings, rate, count, decay, self.products)
        rule = optimizers.optimizer_of(settings, rank).rule
        return rule(context, old[0], gradient * clip if settings.clip_norm else gradient, *old[1:])
