"""What replicas exchange. Each function is called in the context of every replica."""

from collections.abc import Callable

import tensorflow as tf


def replicas() -> int:
    return int(tf.distribute.get_strategy().num_replicas_in_sync)


def all_reduce(tensor: tf.Tensor) -> tf.Tensor:
    """The sum over all replicas, in the tensor's own type."""
    if replicas() == 1:
        return tensor
    return tf.distribute.get_replica_context().merge_call(
        lambda strategy, values: strategy.extended.reduce_to("sum", values, values), (tensor,)
    )


def differentiable_mean(tensor: tf.Tensor) -> tf.Tensor:
    """The mean over all replicas, whose gradient is the mean of their gradients.

    `ReplicaContext.all_reduce` does the same, but searches the whole graph for variables at each
    call: with it, ResNet-34 on four replicas takes minutes to trace.
    """

    @tf.custom_gradient
    def attach(own: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, Callable]:
        return tf.identity(total), lambda gradient: (all_reduce(gradient), None)

    return attach(tensor, tf.stop_gradient(all_reduce(tensor))) / replicas()


def from_first_replica(variables: list[tf.Variable]) -> None:
    """Gives float32 variables the values that the first replica has."""
    is_first = tf.distribute.get_replica_context().replica_id_in_sync_group == 0
    own = tf.concat([tf.reshape(variable, [-1]) for variable in variables], 0)
    shared = tf.split(
        all_reduce(tf.where(is_first, own, 0.0)), [x.shape.num_elements() for x in variables]
    )
    for variable, value in zip(variables, shared, strict=True):
        variable.assign(tf.reshape(value, variable.shape))
