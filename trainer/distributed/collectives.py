"""What replicas exchange. Each function is called in the context of every replica."""

from collections.abc import Callable

import tensorflow as tf


def replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def all_reduce(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Sums float32 tensors over all replicas, packed into one message."""
    if replicas() == 1:
        return tensors
    packed = _sum(tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0))
    parts = tf.split(packed, [tensor.shape.num_elements() for tensor in tensors])
    return [tf.reshape(part, tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def differentiable_mean(tensor: tf.Tensor) -> tf.Tensor:
    """The mean over all replicas, whose gradient is the mean of their gradients.

    `ReplicaContext.all_reduce` does the same, but searches the whole graph for variables at each
    call: with it, ResNet-34 on four replicas takes minutes to trace.
    """

    @tf.custom_gradient
    def attach(own: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return tf.identity(total), lambda gradient: (_sum(gradient), None)

    return attach(tensor, tf.stop_gradient(_sum(tensor))) / replicas()


def from_first_replica(variables: list[tf.Variable]) -> None:
    """Gives float32 variables the values that the first replica has."""
    is_first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
    shared = all_reduce([tf.where(is_first, variable, 0.0) for variable in variables])
    for variable, value in zip(variables, shared, strict=True):
        variable.assign(value)


def _sum(tensor: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().merge_call(
        lambda strategy, values: strategy.extended.reduce_to("sum", values, values), (tensor,)
    )
