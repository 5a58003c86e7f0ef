import functools
import itertools
import math

import numpy as np
import pytest
import tensorflow as tf

from benchmarks.peers import keras_fit
from tests import support
from trainer.config.networks import NETWORKS, Network, Stage, Stem
from trainer.models import layers, patches, winograd
from trainer.models.blocks import ResidualBlock, by_name
from trainer.models.builder import build_model
from trainer.models.layers import Conv


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        # From torchvision's table of weights.
        ("resnet18", 1000, 11_689_512),
        ("resnet34", 1000, 21_797_672),
        ("resnet50", 1000, 25_557_032),
        ("resnet101", 1000, 44_549_160),
        ("resnet152", 1000, 60_192_808),
        ("densenet121", 1000, 7_978_856),
        # The paper rounds these to 0.27, 0.46, 0.66, 0.85 and 1.7 million.
        ("resnet20", 10, 269_722),
        ("resnet32", 10, 464_154),
        ("resnet44", 10, 658_586),
        ("resnet56", 10, 853_018),
        ("resnet110", 10, 1_727_962),
        ("plain20", 10, 269_722),
        # ResNet-34 less its three projections and their batch norms.
        ("plain34", 1000, 21_797_672 - sum(c * 2 * c + 4 * c for c in (64, 128, 256))),
    ],
)
def test_published_parameter_counts(name, classes, count):
    model = build_model(NETWORKS[name], 32, 3, classes)
    assert sum(math.prod(weight.shape) for weight in model.trainable_weights) == count
    assert len(by_name(model.weights)) == len(model.weights)


@pytest.mark.parametrize(
    ("name", "size", "channels", "last_map", "features", "kernels", "norms"),
    [
        ("resnet_mnist", 28, 1, (7, 7, 64), 7 * 7 * 64, 1 + 12 + 2 + 1, 12 + 2),
        ("resnet_regressor", 28, 3, (7, 7, 16), 7 * 7 * 16, 12 + 2 + 1, 0),
        ("resnet26_projected", 224, 3, (14, 14, 512), 512, 1 + 24 + 12 + 1, 1 + 24 + 12),
        ("densenet121", 8, 3, (1, 1, 1024), 1024, 121, 121),
    ],
)
def test_shapes(name, size, channels, last_map, features, kernels, norms):
    model = build_model(NETWORKS[name], size, channels, 10)
    x = tf.zeros([1, size, size, channels])
    for block in model.chain[:-1]:
        x = block(x)
    kinds = [weight.name for weight in model.weights]
    assert x.shape[1:] == last_map
    assert model.trainable_weights[-2].shape == (features, 10)
    assert (kinds.count("kernel"), kinds.count("gamma")) == (kernels, norms)


def test_every_block_adds_its_shortcut():
    model = build_model(NETWORKS["resnet34"], 32, 3, 10, zero_init_residual=True)
    blocks = [block for block in model.chain if isinstance(block, ResidualBlock)]
    identities = [block for block in blocks if not block.projection]
    assert (len(blocks), len(identities)) == (16, 13)
    for block in identities:
        x = tf.random.uniform([2, 4, 4, block.chain[0].width])
        assert (block(x).numpy() == x.numpy()).all()


@pytest.mark.parametrize(
    ("name", "blocks", "size"), [("resnet18", [2] * 4, 28), ("resnet20", [3] * 3, 15)]
)
def test_outputs_match_stock_keras_layers(name, blocks, size):
    ours = build_model(NETWORKS[name], size, 3, 5)
    theirs = keras_fit.resnet(blocks, size, 5, small=name == "resnet20")
    support.copy_weights(ours, theirs)
    x = np.random.default_rng(0).normal(size=(16, size, size, 3)).astype(np.float32)
    for training in (False, True):
        expected = theirs(x, training=training).numpy()
        assert ours(x, training=training).numpy() == pytest.approx(expected, rel=1e-3, abs=1e-3)


@pytest.mark.parametrize("side", [1, 2, 3, 8])
@pytest.mark.parametrize(("size", "stride"), [(1, 1), (1, 2), (3, 1), (3, 2), (7, 2), (2, 1)])
def test_every_path_of_the_convolution_pads_evenly(side, size, stride):
    x = np.random.default_rng(0).normal(size=(2, side, side, 3)).astype(np.float32)
    conv = Conv(4, size, stride, initializer="he_normal", name="conv")
    found, margin = conv(x).numpy(), (size // 2, size // 2)
    padded = np.pad(x, ((0, 0), margin, margin, (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (size, size), (1, 2))
    expected = np.einsum("bhwcij,ijcd->bhwd", windows[:, ::stride, ::stride], conv.kernel.numpy())
    assert found == pytest.approx(expected, abs=1e-5)


def test_the_seed_decides_the_initial_weights():
    kernels = [build_model(support.TINY, 8, 3, 2, seed=s).weights[0].numpy() for s in (1, 1, 2)]
    assert (kernels[0] == kernels[1]).all() and (kernels[0] != kernels[2]).all()


def assert_matches_float64(convolve, shapes, stride=1):
    """The output and both gradients. In float64, TensorFlow uses its own kernels, not oneDNN's."""

    def results(convolve, x, kernel):
        with tf.GradientTape() as tape:
            tape.watch([x, kernel])
            y = convolve(x, kernel)
            loss = tf.reduce_sum(y * y)
        return [y, *tape.gradient(loss, [x, kernel])]

    arrays = list(map(np.random.default_rng(0).standard_normal, shapes))
    margin = [shapes[1][0] // 2] * 2
    plain = functools.partial(
        tf.nn.conv2d, strides=stride, padding=[[0, 0], margin, margin, [0, 0]]
    )
    found = results(convolve, *(tf.constant(array, tf.float32) for array in arrays))
    for a, b in zip(found, results(plain, *map(tf.constant, arrays)), strict=True):
        assert np.abs(a.numpy() - b.numpy()).max() < 1e-4 * np.abs(b).max(), (shapes, stride)


def test_convolutions_and_their_gradients_match_float64_on_any_shape():
    random = np.random.default_rng(0)
    for size, stride, channels in itertools.product((1, 3, 7), (1, 2), (1, 3, 8, 12, 16, 40)):
        side, width, batch = (
            int(random.choice(n)) for n in ((1, 2, 7, 28), (2, 8, 24), (1, 5, 32))
        )
        shapes = (batch, side, side, channels), (size, size, channels, width)
        ours = functools.partial(layers.convolve, stride=stride, pad=size // 2)
        assert_matches_float64(ours, shapes, stride)


def test_convolutions_by_patches_match_float64_on_any_small_map():
    random = np.random.default_rng(0)
    for size, stride, height, width in itertools.product((3, 7), (1, 2), (1, 2, 5), (2, 7)):
        batch, channels, outputs = random.integers(2, 40, 3).tolist()
        shapes = (batch, height, width, channels), (size, size, channels, outputs)
        ours = functools.partial(patches.convolve, stride=stride, pad=size // 2)
        assert_matches_float64(ours, shapes, stride)


def test_winograd_and_its_gradients_match_float64_on_any_side():
    random = np.random.default_rng(0)
    for side in (*range(2, 15), 56):
        batch, channels, width = random.integers(2, 70, 3).tolist()
        shapes = (batch, side, side, channels), (3, 3, channels, width)
        assert_matches_float64(winograd.trainable, shapes)


@pytest.mark.parametrize("xla", [False, True])
def test_a_wide_model_has_the_same_gradients_with_winograd_as_without(xla, monkeypatch):
    model = build_model(Network(Stem(3, 64, 1, max_pool=False), (Stage(1, 64, 1),)), 6, 3, 4)
    x = tf.random.stateless_normal([8, 6, 6, 3], [0, 0])

    def gradients():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    quick = tf.function(gradients, jit_compile=xla).get_concrete_function()
    assert sum(op.type == "Conv2D" for op in quick.graph.get_operations()) == 1  # The stem's.
    monkeypatch.setattr(winograd, "pays", lambda *_: False)
    for a, b in zip(quick(), gradients(), strict=True):
        assert np.abs(a - b).max() < 1e-4 * np.abs(b).max()
