import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import support
from trainer.config.plan import Plan
from trainer.training import optimizers, schedule


@pytest.mark.parametrize(
    ("settings", "reference", "l2"),
    [
        ({"optimizer": "sgd"}, lambda: keras.optimizers.SGD(0.01, 0.9), 0.3),
        (
            {"optimizer": "sgd", "nesterov": True},
            lambda: keras.optimizers.SGD(0.01, 0.9, True),
            0.3,
        ),
        ({"optimizer": "adam"}, lambda: keras.optimizers.Adam(0.01, epsilon=1e-9), 0.3),
        ({"optimizer": "adamw"}, lambda: keras.optimizers.AdamW(0.01, 0.3, epsilon=1e-9), 0),
    ],
)
def test_rules_match_keras_at_a_constant_rate(settings, reference, l2):
    config, reference = support.resolved(momentum=0.9, **settings).optimizer, reference()
    optimizer = optimizers.OPTIMIZERS[config.optimizer]
    weight, *gradients = np.random.default_rng(0).normal(size=(9, 20)).astype(np.float32)
    expected, slots = keras.Variable(weight), [tf.zeros(20)] * len(optimizer.slots)
    for count, gradient in enumerate(gradients, 1):
        reference.apply([tf.constant(gradient) + l2 * expected], [expected])
        context = optimizers.Context(config, 0.01, tf.constant(float(count)), 0.3)
        weight, *slots = optimizer.rule(context, tf.constant(weight), tf.constant(gradient), *slots)
    assert weight.numpy() == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize(
    ("rule", "decays"), [("kernels", [0, 1, 1]), ("conv_kernels", [0, 0, 1]), ("all", [1, 1, 1])]
)
def test_which_weights_decay(rule, decays):
    config = support.resolved(weight_decay=1, weight_decay_on=rule).optimizer
    assert [optimizers.decay_of(config, rank) for rank in (1, 2, 4)] == decays


@pytest.mark.parametrize(
    ("kind", "after_warmup"),
    [
        ("constant", [2, 2, 2, 2]),
        ("linear", [2, 1.5, 1, 0.5]),
        ("cosine", [2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5]),
        ("step", [2, 0.2, 0.2, 0.02]),
    ],
)
def test_schedules(kind, after_warmup):
    config = support.resolved(
        learning_rate=2, warmup=0.34, schedule=kind, decay_at=(0.5, 0.83)
    ).schedule
    rates = [schedule.learning_rate(config, done, 6) for done in range(6)]
    assert rates == pytest.approx([1, 2, *after_warmup])


def test_epochs_end_within_a_batch():
    plan = Plan(steps=10, batch_size=4, examples=10)
    assert [[s for s in range(1, 11) if plan.completes(s, n)] for n in (0, 1, 2)] == [
        [],
        [3, 5, 8, 10],
        [5, 10],
    ]


def test_lamb_matches_keras():
    config, reference = (
        support.resolved(momentum=0.9, epsilon=1e-6).optimizer,
        keras.optimizers.Lamb(0.01, epsilon=1e-6),
    )
    weight, *gradients = np.random.default_rng(0).normal(size=(6, 5, 4)).astype(np.float32)
    expected, slots = keras.Variable(weight), [tf.zeros(weight.shape)] * 2
    for count, gradient in enumerate(gradients, 1):
        reference.apply([tf.constant(gradient)], [expected])
        context = optimizers.Context(config, 0.01, tf.constant(float(count)), 0.0)
        weight, *slots = optimizers.lamb(
            context, tf.constant(weight), tf.constant(gradient), *slots
        )
    assert weight.numpy() == pytest.approx(expected.numpy(), abs=1e-5)


@pytest.mark.parametrize("shape", [(3, 3, 8, 16), (1, 1, 4, 16), (12, 1)])
@pytest.mark.parametrize("scale", [0, 1e-15, 1, 1e15])
def test_muon_maps_each_singular_value_as_newton_schulz_does(shape, scale):
    random = np.random.default_rng(0)
    weight, gradient, velocity = random.normal(size=(3, *shape)).astype(np.float32)
    matrix = (gradient + 0.8 * (0.8 * velocity + gradient)).reshape(-1, shape[-1])
    left, values, right = np.linalg.svd(matrix.astype(float), full_matrices=False)
    values /= np.sum(values**4) ** 0.25
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    direction = (left * values @ right).reshape(shape) * max(shape[-1] / len(matrix), 1) ** 0.5
    context = optimizers.Context(
        support.resolved(momentum=0.8).optimizer, 0.1, tf.constant(1.0), 0.5
    )
    found, _ = optimizers.muon(
        context, *map(tf.constant, (weight, gradient * scale, velocity * scale))
    )
    assert found.numpy() == pytest.approx(
        weight - 0.1 * (direction * bool(scale) + 0.5 * weight), abs=1e-4
    )


@pytest.mark.parametrize("falloff", [0, 1, 2, 20])
def test_muon_in_bfloat16_stays_bounded_however_low_the_rank(falloff):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=(576, 64)), full_matrices=False)
    gradient = tf.constant(left * np.arange(1.0, 65) ** -falloff @ right, tf.float32)
    own, zeros = support.resolved().optimizer, tf.zeros_like(gradient)
    exact, found = (
        optimizers.muon(optimizers.Context(own, 1.0, 1.0, 0.0, dtype), zeros, gradient, zeros)[0]
        for dtype in ("float32", "bfloat16")
    )
    assert np.linalg.norm(found, 2) < 1.3
    assert 0 < np.linalg.norm(found - exact) < 0.25 * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("settings", "steps", "expected"),
    [
        ({}, 100, [(50, 112, True), (70, 160, True), (80, 160, False), (100, 224, False)]),
        ({"image_size": 28}, 100, [(70, 28, True), (100, 28, False)]),
        ({"model": "resnet_mnist", "shallow_until": 0}, 100, [(100, 224, False)]),
        ({}, 1, [(1, 224, False)]),
    ],
)
def test_phases(settings, steps, expected):
    usual = {"model": "resnet34", "image_size": 224, "start_size": 0.5, "shallow_until": 0.7}
    own = support.resolved(resize_at=(0.5, 0.8), **usual | settings)
    found = schedule.phases(own, steps)
    assert found == [schedule.Phase(*phase) for phase in expected]
