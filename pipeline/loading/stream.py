"""Batches that are filled ahead of time, and that tf.data takes without a copy."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from pipeline.loading.batches import INPUTS, Batch, Form
from pipeline.loading.supply import Supply


class Round(NamedTuple):
    """The slices of all of this worker's replicas, as one batch, and the tasks that fill it."""

    batch: Batch
    tasks: list[Future[None]]


class Stream:
    """`begin` starts the round of a number. `ahead` of them are kept under way.

    `finish` waits for a round's tasks, and raises what they raise. It is told whether a stop may
    end the wait, which inside tf.data would fail a step. `supply` fetches for the rounds.
    """

    def __init__(
        self,
        form: Form,
        rounds: int,
        slices: int,
        ahead: int,
        begin: Callable[[int], Round],
        finish: Callable[[Round, bool], None],
        supply: Supply | None = None,
    ) -> None:
        self._supply, self.defers_reading_ahead = supply, False
        self.rounds, self._slices, self._ahead = rounds, slices, ahead
        self._begin, self._finish, self.round_bytes = begin, finish, form.bytes
        self._outputs = [array for array in form.arrays if array[0] not in INPUTS]
        self._size = form.rows // slices
        self._lock = threading.Lock()
        self._under_way: dict[int, Round] = {}
        self._first = self._next = 0  # `_under_way` has the rounds from the one up to the other.
        self._required, self.is_closed = 0, False

    def require(self, rounds: int) -> None:
        """Waits until so many, from the start, are ready. No fault can then keep them back."""
        rounds = min(rounds, self.rounds)
        waiting = self._reach(self._required, rounds)
        for found in waiting:
            self._finish(found, True)
        self._required = max(self._required, rounds)

    def read_ahead(self) -> None:
        """Lets a bucket be read far ahead. Unless it is deferred, the first round does this."""
        if self._supply:
            self._supply.reads_ahead = True

    def rewind(self) -> None:
        """Forgets what is under way. Call it only while no iterator is reading."""
        with self._lock:
            for task in (task for found in self._under_way.values() for task in found.tasks):
                task.cancel()
            self._under_way.clear()
            self._first = self._next = self._required = 0
            if self._supply:
                self._supply.rewind()

    def dataset(self) -> tf.data.Dataset:
        """The slices, one for each replica in turn."""
        types = [tf.bool, *(tf.as_dtype(dtype) for _, _, dtype in self._outputs)]

        def name_arrays(_: tf.Tensor, *tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            for tensor, (_, shape, _) in zip(tensors, self._outputs, strict=True):
                tensor.set_shape((self._size, *shape[1:]))
            return {name: x for x, (name, _, _) in zip(tensors, self._outputs, strict=True)}

        numbers = tf.data.Dataset.range(min(self.rounds * self._slices, 2**62))
        slices = numbers.map(_as_it_is(lambda n: tuple(tf.numpy_function(self._slice, [n], types))))
        slices = slices.take_while(_as_it_is(lambda is_open, *_: tf.reshape(is_open, [])))
        return without_autotuning(slices.map(_as_it_is(name_arrays)).prefetch(self._slices))

    def _reach(self, start: int, stop: int) -> list[Round]:
        """Those of these rounds that are not yet handed out. It begins them, and those ahead."""
        with self._lock:
            ahead = self._ahead * (not self._supply or self._supply.reads_ahead)
            while self._next < min(stop + ahead, self.rounds):
                self._under_way[self._next] = self._begin(self._next)
                self._next += 1
            return [self._under_way[number] for number in range(max(start, self._first), stop)]

    def _slice(self, number: np.int64) -> list[np.ndarray | np.bool_]:
        if self.is_closed:
            return [np.False_, *(np.empty(0, dtype) for _, _, dtype in self._outputs)]
        at, place = divmod(int(number), self._slices)
        if at < self._first:  # Another iterator begins.
            self.rewind()
        (found,) = self._reach(at, at + 1)
        self._finish(found, False)
        batch, rows = found.batch, slice(place * self._size, (place + 1) * self._size)
        if place == self._slices - 1:
            with self._lock:
                del self._under_way[at]
                self._first = at + 1
            if not self.defers_reading_ahead:
                self.read_ahead()
            if self._supply:
                self._supply.finish(at)
        return [np.True_, *(batch[name][rows] for name, _, _ in self._outputs)]


def without_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The autotuner would size itself by the host, and the optimizer would run maps out of turn."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return dataset.with_options(options)


def _as_it_is(function: Callable) -> Callable:
    return tf.autograph.experimental.do_not_convert(function)
