"""Every op has a kernel for GPUs and one for XLA. The registry knows that without a card."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels, op_def_registry

from benchmarks import ours
from pipeline.runtime import machine
from tests import support, workers
from tests.trainer.training.test_curves import DENSE
from trainer.config.networks import Network, Stage, Stem
from trainer.inference import folding
from trainer.training.optimizers import OPTIMIZERS
from trainer.weights.trained import TrainedModel

POOLED = Network(Stem(3, 8, 2), (Stage(2, 8, 1), Stage(1, 16, 2)), shortcut="pad")
X, Y = support.fashion(8)
# Between them, they have each optimizer, method, task, kind of block and precision.
RUNS = {
    "sgd": (
        Y,
        {
            "precision": "float16",
            "nesterov": True,
            "clip_norm": 1,
            "model": POOLED,
            "schedule": "step",
        },
    ),
    "adam": (Y + 0.5, {"precision": "float32", "model": DENSE, "mixup": 1, "cpu_replicas": 2}),
    "adamw": (np.c_[Y > 0, Y < 2], {"precision": "bfloat16", "cutmix": 1, "model": DENSE}),
    "lamb": (
        Y,
        {
            "precision": "float16",
            "reduce_precision": "float16",
            "cpu_replicas": 2,
            "sync_bn": True,
            "xla": False,
        },
    ),
    "muon": (
        Y,
        support.METHODS
        | workers.AUGMENTED
        | {
            "precision": "bfloat16",
            "reduce_precision": "bfloat16",
            "model": POOLED,
            "cpu_replicas": 2,
            "binary_threshold": 0.2,
        },
    ),
}
# These fetch the batches, or call functions whose own ops are checked.
OUTSIDE = ("Iterator", "PartitionedCall", "Placeholder")


@functools.cache
def registered(op):
    tf.function(tf.negative, jit_compile=True)(
        1.0
    )  # XLA registers its kernels when it is first used.
    return kernels.get_registered_kernels_for_op(op).kernel


def has_kernel(node, device):
    def allows(constraint):
        return constraint.name not in node.attr or node.attr[constraint.name].type in (
            0,
            *constraint.allowed_values.list.type,
        )

    return any(
        x.device_type in (device, "DEFAULT" if device == "GPU" else "")
        and all(map(allows, x.constraint))
        for x in registered(node.op)
    )


def lacking(function):
    graph = tf.function(function, autograph=False).get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for x in graph.library.function for node in x.node_def)]
    functions = {x.signature.name for x in graph.library.function}
    return {
        (node.op, device, tf.as_dtype(node.attr["T"].type or 1).name)
        for node in nodes
        if node.op not in functions and not any(word in node.op for word in OUTSIDE)
        for device in ("GPU", "XLA_GPU_JIT")
        if not has_kernel(node, device)
    }


@pytest.fixture(autouse=True)
def as_with_a_gpu(monkeypatch):
    if not tf.test.is_built_with_cuda():
        pytest.skip("needs a build of TensorFlow with CUDA")
    monkeypatch.setattr(machine, "has_gpu", lambda: True)


def test_an_op_without_kernels_is_noticed():
    def odd():
        return tf.io.encode_png(tf.zeros([2, 2, 1], tf.uint8))

    assert {x[:2] for x in lacking(odd)} >= {("EncodePng", "GPU"), ("EncodePng", "XLA_GPU_JIT")}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_training_validation_and_export(optimizer):
    y, settings = RUNS[optimizer]
    config = support.config(**{"optimizer": optimizer, "batch_size": 16, "xla": True} | settings)
    run, batches = ours.assemble(config, {"x_train": X, "y_train": y})
    run.step.backward.in_stages = run.step.backward.packs
    assert not lacking(lambda: run.step._finish(batches, None, False))
    validation = run.loaders["validation"]
    batch = next(validation.iterate(validation.scoring()))
    assert not lacking(lambda: run.evaluator._score_batch(batch))
    trained = TrainedModel.of(run.snapshot(False), {})
    for forward in (folding.forward(trained, flip_average=True), folding.stock_model(trained)):
        assert not lacking(functools.partial(forward, batch["images"]))


@pytest.mark.parametrize("dtype", [tf.float32, tf.float64, tf.bfloat16, tf.float16])
def test_the_all_reduce(dtype):
    node = tf.compat.v1.NodeDef(
        op="CollectiveReduceV2", attr={"T": {"type": dtype.as_datatype_enum}}
    )
    assert (
        has_kernel(node, "GPU")
        and dtype.as_datatype_enum in op_def_registry.get(node.op).attr[0].allowed_values.list.type
    )
