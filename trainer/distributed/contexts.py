"""Devices for a run in a program that may already have used TensorFlow.

Its first operation fixes the devices and the cluster of its context. No public call undoes that,
so a run that needs others gets a context of its own, and the program then gets its own back.
"""

import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.eager import context

from pipeline.runtime import interruption
from trainer.config.settings import DeviceSettings
from trainer.distributed import devices
from trainer.distributed.cluster import SERVED, Cluster
from trainer.distributed.devices import Devices

# A worker's server can be neither stopped nor started twice, so later runs use the first's.
_clusters: dict[Cluster, tuple[context.Context, Devices]] = {}


@contextlib.contextmanager
def devices_for(settings: DeviceSettings, cluster: Cluster) -> Iterator[Devices]:
    before = context.context()
    own, replicas = _clusters.get(cluster, (before, None))
    if not replicas and _needs_another(settings, cluster):
        own = context.Context()
        own.set_visible_devices(before.get_visible_devices())
    _switch_to(own)
    try:
        replicas = replicas or devices.set_up(settings, cluster)
        if cluster.size > 1:
            _clusters[cluster] = own, replicas
            SERVED.add(cluster)
            interruption.current().wakers.append(
                lambda failure: own.abort_collective_ops(tf.errors.ABORTED, str(failure))
            )
        yield replicas
    finally:
        _switch_to(before)


def _needs_another(settings: DeviceSettings, cluster: Cluster) -> bool:
    if not context.context()._initialized:
        return False
    own = devices.hardware(settings)
    lacks_cpus = not own.on_gpu and len(tf.config.list_logical_devices("CPU")) < own.replicas
    return cluster.size > 1 or lacks_cpus


def _switch_to(own: context.Context) -> None:
    if own is not context.context():
        context._set_context(own)


@contextlib.contextmanager
def without_rewriting() -> Iterator[None]:
    """Functions that are called within run as they were traced.

    The public switch for Grappler would hold for the user's functions too.
    """
    own = context.context()
    before = own.function_call_options
    own.function_call_options = _unrewritten(before.config_proto_serialized)
    try:
        yield
    finally:
        own.function_call_options = before


@functools.cache
def _unrewritten(serialized: bytes) -> context.FunctionCallOptions:
    config = tf.compat.v1.ConfigProto.FromString(serialized)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    return context.FunctionCallOptions(config_proto=config)
