import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

from benchmarks import ours
from benchmarks.peers import keras_fit
from pipeline.images import mixing
from tests import support
from trainer.config.networks import Network, Stage, Stem
from trainer.training import updater

CIFAR_STYLE = Network(
    Stem(3, 16, 1, max_pool=False), (Stage(1, 16, 1), Stage(1, 32, 2)), shortcut="pad"
)
RATES = (0.1, 0.1, 0.01, 0.01)


def assemble(**settings):
    config = support.config(**{"batch_size": 16, "channels": 3, "flip": True} | settings)
    x, y = support.fashion(20)
    return ours.assemble(config, {"x_train": x, "y_train": y})


def advance(run, batches, rates=RATES):
    losses = []
    for rate in rates:
        ours.step_at(run, batches, rate)
        losses.append(run.step.read_metrics()["loss"])
    return losses


@functools.cache
def trained(**settings):
    run, batches = assemble(**settings)
    return advance(run, batches), run


def weights(run):
    return np.concatenate([array.ravel() for array in run.snapshot(False).arrays.values()])


def test_sgd_steps_match_stock_keras_layers_and_the_papers_rule():
    run, batches = assemble(model=CIFAR_STYLE, weight_decay=0.05, label_smoothing=0.1)
    stock = keras_fit.resnet([1, 1], 16, 3, small=True)
    support.copy_weights(run.step.model, stock)
    expected, velocities = [], [0.0] * len(stock.trainable_weights)
    for number, rate in enumerate(RATES):
        batch = run.loaders["train"].batch(16 * number + np.arange(16))
        with tf.GradientTape() as tape:
            logits = stock(
                (batch["images"] - np.array(run.settings.preprocessing.mean))
                / run.settings.preprocessing.std,
                training=True,
            )
            judge = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
            loss = judge(np.eye(3)[batch["targets"]], logits)
        expected.append(float(loss))
        for i, gradient in enumerate(tape.gradient(loss, stock.trainable_weights)):
            weight = stock.trainable_weights[i]
            decay = 0.05 * weight.numpy() * (weight.name == "kernel")
            velocities[i] = 0.9 * velocities[i] + gradient.numpy() + decay
            weight.assign_sub(rate * velocities[i])
    assert advance(run, batches) == pytest.approx(expected, abs=1e-4)
    arrays = run.snapshot(False).arrays
    for weight in stock.weights:
        # Keras keeps the biased variance; PyTorch and we keep the unbiased one.
        found = arrays["model/" + weight.path.replace(".", "/")]
        assert found == pytest.approx(weight.numpy(), abs=2e-4, rel=2e-3)


@pytest.mark.parametrize("replicas", [1, 2, 4])
def test_synchronised_replicas_learn_what_one_device_learns(replicas):
    losses, run = trained(strategy="mirrored", cpu_replicas=replicas, sync_bn=True)
    assert losses == pytest.approx(trained()[0], abs=1e-4)
    assert weights(run) == pytest.approx(weights(trained()[1]), abs=1e-3)


@pytest.mark.parametrize("xla", [False, True])
def test_replicas_keep_equal_weights_but_their_own_statistics(xla):
    _, run = trained(cpu_replicas=2, xla=xla)
    for name, variable in run.variables(optimizer=True).items():
        first, second = (copy.numpy() for copy in variable.values)
        assert (first == second).all() == ("moving" not in name), name
    before = weights(run)
    run.evaluator()
    assert (weights(run) == before).all()
    assert all(
        (v.values[0].numpy() == v.values[1].numpy()).all() for v in run.variables(False).values()
    )


def test_accumulation_equals_as_many_replicas():
    assert trained(accumulation_steps=4)[0] == pytest.approx(trained(cpu_replicas=4)[0], abs=1e-4)
    both = trained(accumulation_steps=2, cpu_replicas=2, sync_bn=True)[0]
    assert both == pytest.approx(trained(cpu_replicas=2, xla=False)[0], abs=1e-4)


@pytest.mark.parametrize(
    ("precision", "xla", "tolerance"),
    [
        ("float32", True, 1e-4),
        ("bfloat16", True, 0.03),
        ("bfloat16", False, 0.03),
        ("float16", True, 0.01),
        ("float16", False, 0.01),
    ],
)
def test_xla_and_mixed_precision_follow_float32(precision, xla, tolerance):
    losses, run = trained(precision=precision, xla=xla, cpu_replicas=2)
    assert losses == pytest.approx(trained(cpu_replicas=2, xla=False)[0], abs=tolerance)
    assert run.step.model.chain[0](tf.zeros([1, 16, 16, 3])).dtype == precision
    assert {weight.dtype for weight in run.step.model.weights} == {"float32"}


def test_an_overflow_skips_the_update_and_halves_the_scale(monkeypatch):
    monkeypatch.setattr(updater, "LOSS_SCALE_PATIENCE", 2)
    run, batches = assemble(precision="float16", optimizer="adam", cpu_replicas=2)
    kernel = run.step.weights["stem/conv/kernel"]
    before = kernel.numpy()
    run.step.updater.loss_scale.assign(2.0**40)
    assert np.isfinite(advance(run, batches, [0.01]))
    assert (kernel.numpy() == before).all()
    assert (run.step.updater.loss_scale.numpy(), run.step.updater.updates.numpy()) == (2.0**39, 0)
    run.step.updater.loss_scale.assign(8.0)
    advance(run, batches, [0.01] * 2)
    assert (kernel.numpy() != before).any()
    assert (run.step.updater.loss_scale.numpy(), run.step.updater.updates.numpy()) == (16, 2)


def test_clipping_bounds_the_summed_gradient():
    run, batches = assemble(clip_norm=0.01, weight_decay=0, cpu_replicas=2)
    before = [weight.numpy() for weight in run.step.weights.values()]
    advance(run, batches, [1.0])
    moves = [
        weight.numpy() - old for weight, old in zip(run.step.weights.values(), before, strict=True)
    ]
    assert float(tf.linalg.global_norm(moves)) == pytest.approx(0.01, rel=1e-2)


def test_mixed_pairs_give_the_blended_loss_on_any_number_of_replicas():
    settings = {"mixup": 1.0, "cutmix": 1.0, "randaugment": 5, "random_erasing": 0.5}
    run, batches = assemble(xla=True, **settings)
    batch = run.loaders["train"].batch(np.arange(16))
    images, own = (tensor.numpy() for tensor in mixing.apply(batch["images"], batch["mix"]))
    logs = tf.nn.log_softmax(
        run.step.model(
            (images - run.settings.preprocessing.mean) / run.settings.preprocessing.std,
            training=True,
        )
    )
    first, second = (
        logs.numpy()[np.arange(16), batch["targets"][np.arange(16) ^ n]] for n in (0, 1)
    )
    losses = advance(run, batches)
    assert losses[0] == pytest.approx(-np.mean(own * first + (1 - own) * second), abs=1e-4)
    assert trained(cpu_replicas=4, sync_bn=True, **settings)[0] == pytest.approx(losses, abs=1e-3)
