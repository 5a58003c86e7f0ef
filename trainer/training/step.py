"""Training steps: forward and backward, the all-reduce, then the update."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from pipeline.errors import InputError
from pipeline.runtime import machine
from trainer.config.networks import Network
from trainer.config.settings import Settings
from trainer.distributed.collectives import all_reduce
from trainer.distributed.contexts import without_rewriting
from trainer.distributed.devices import Devices
from trainer.models.blocks import Model, by_name
from trainer.tasks.task import Task
from trainer.training import schedule
from trainer.training.backward import Backward, Sums, Tensors
from trainer.training.extras import NO_EXTRAS, Extras
from trainer.training.updater import Updater

Summed = list[tf.Tensor]  # A step's messages after the all-reduce, and then its loss scale.


class Step:
    """Build it in the scope of the strategy. `steps` is the run's length.

    Every variable has a copy on each replica, which updates its own from the same summed
    gradients. The host sends nothing and waits for nothing: the devices count the steps, work out
    the rate, fetch their batches and add up the metrics. `averaged`, if given, is a second model
    that follows the first with `ema_decay`.
    """

    def __init__(
        self,
        model: Model,
        task: Task,
        settings: Settings,
        replicas: Devices,
        steps: int,
        averaged: Model | None = None,
        extras: Extras = NO_EXTRAS,
    ) -> None:
        self.model, self.task, self.settings, self.averaged = model, task, settings, averaged
        self.strategy, self.passes = replicas.strategy, settings.devices.accumulation_steps
        self.weights = self._trained(shallow=False)
        pairs = zip(averaged.weights, model.weights, strict=True) if averaged else ()
        self.updater = Updater(
            settings.optimizer,
            self.weights,
            head=by_name(model.head.weights if model.head else ()).keys(),
            late=self.weights.keys() - self._trained(bool(settings.schedule.shallow_until)).keys(),
            averages=[(x.value, weight.value) for x, weight in pairs if x.dtype == "float32"],
            scales_loss="float16" in (settings.model.precision, settings.model.reduce_precision),
            products="bfloat16" if settings.model.precision == "bfloat16" else "float32",
        )
        # Within one machine the links are too quick for stages to gain anything.
        in_stages = replicas.cluster.size > 1
        self.backward = Backward(
            model, task, settings, self.updater.loss_scale, replicas.replicas, in_stages, extras
        )
        self.rate = functools.partial(
            schedule.learning_rate, settings.schedule, steps=steps, ops=tf.experimental.numpy
        )
        self.done = tf.Variable(0.0, dtype=tf.float64)  # Steps, also those that overflowed.
        self.totals = tf.Variable(tf.zeros(len(task.metrics) + 1))
        # A GPU wants the update as one program. A CPU starts sooner with one for each shape.
        self.update = tf.function(
            self._update, jit_compile=settings.model.xla or machine.has_gpu(), autograph=False
        )
        # A lone CPU would gain nothing from a loop on the device, and start later.
        self._may_loop = replicas.on_gpu or replicas.replicas > replicas.cluster.size
        # There Grappler takes seconds over each phase, and finds nothing to gain in our networks.
        is_plain = not (replicas.on_gpu or replicas.replicas > 1) and isinstance(
            settings.model.network, Network
        )
        self._calling = without_rewriting if is_plain else contextlib.nullcontext
        self._program: tuple[object, bool, Callable[[int], Summed]] | None = None
        self._last: Summed = []

    @property
    def loops(self) -> bool:
        """Whether several steps in one call cost the host no more than one."""
        return self._may_loop and self.passes == 1

    def __call__(self, batches: Iterator[Tensors], shallow: bool = False, count: int = 1) -> None:
        """Takes `count` steps. `batches` is an iterator of tf.data or tf.distribute."""
        if not self._program or self._program[0] is not batches or self._program[1] != shallow:
            machine.keep_freed_memory()
            make = self._in_a_loop if self.loops else self._one_by_one
            self._program = batches, shallow, make(batches, shallow)
        self._last = []  # Their memory is needed.
        with self._calling():
            self._last = self._program[2](count)

    def gradients(self) -> dict[str, np.ndarray]:
        """Of the last step, before clipping and decay, from the input on."""
        if not (self._program and self._last):
            return {}
        *messages, scale = self._last
        found, factor = self.backward.unpack(messages, self._program[1]), 1 / float(scale)
        return {name: np.asarray(found[name]) * factor for name in self.weights if name in found}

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
        parts: list = [self.model.head] if self.settings.model.freeze else self.model.parts(shallow)
        if not all(parts):
            raise InputError("--freeze trains only the head, but the model ends in no dense layer.")
        if not (found := by_name([weight for part in parts for weight in part.trainable_weights])):
            raise InputError("The model has no trainable weights.")
        return found

    def _one_by_one(self, batches: Iterator[Tensors], shallow: bool) -> Callable[[int], Summed]:
        def one_pass(batch: Tensors, earlier: Sums | None) -> Sums:
            return self.backward(batch, earlier, shallow, "float32")

        accumulate = tf.function(
            lambda sums: self.strategy.run(one_pass, (next(batches), sums)), autograph=False
        )
        finish = tf.function(lambda sums: self._finish(batches, sums, shallow), autograph=False)

        def run(count: int) -> Summed:
            for _ in range(count):
                sums = None
                for _ in range(self.passes - 1):
                    sums = accumulate(sums)
                last = finish(sums)
            return last

        return run

    def _in_a_loop(self, batches: Iterator[Tensors], shallow: bool) -> Callable[[int], Summed]:
        stages, dtype = self.backward.weights(shallow), self.settings.model.reduce_precision
        types = [dtype] * len(stages) if self.backward.packs else ["float32"] * len(stages[0])

        def repeat(count: tf.Tensor) -> Summed:
            empty = [tf.zeros([0], kind) for kind in (*types, "float32")]
            return tf.while_loop(
                lambda done, _: done < count,
                lambda done, _: (done + 1, self._finish(batches, None, shallow)),
                (0, empty),
                shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * len(empty)),
                parallel_iterations=1,
            )[1]

        # Called as a tf.function, it would hash the type of every variable each time.
        program = tf.function(repeat, autograph=False).get_concrete_function(
            tf.TensorSpec([], tf.int32)
        )
        return lambda count: program(_on_host(count))

    def _finish(self, batches: Iterator[Tensors], earlier: Sums | None, shallow: bool) -> Summed:
        """A step's last pass, and its update."""
        results = self.strategy.run(self._on_replica, (next(batches), earlier, shallow))
        return self.strategy.experimental_local_results(results)[0]

    def _on_replica(self, batch: Tensors, earlier: Sums | None, shallow: bool) -> Summed:
        sums = self.backward(batch, earlier, shallow, self.settings.model.reduce_precision)
        *messages, metrics = map(all_reduce, sums)
        return [*messages, self.update(messages, metrics, shallow)]

    def _update(self, messages: list[tf.Tensor], metrics: tf.Tensor, shallow: bool) -> tf.Tensor:
        """Returns the loss scale that the messages had."""
        gradients, scale = self.backward.unpack(messages, shallow), self.updater.loss_scale + 0
        if self.updater.scales_loss:
            gradients = {name: gradient / scale for name, gradient in gradients.items()}
        self.totals.assign_add(tf.concat([metrics, [1.0]], 0))
        self.updater.apply(gradients, tf.cast(self.rate(self.done.value()), tf.float32))
        self.model.constrain()
        self.done.assign_add(1.0)
        return scale


@functools.cache
def _on_host(count: int) -> tf.Tensor:
    """A constant on a GPU would be a copy, for which the host waits."""
    with tf.device("CPU:0"):
        return tf.constant(count)
