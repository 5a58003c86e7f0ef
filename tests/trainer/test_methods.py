"""What shortens a run, or regularises a long one."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import yaml

import trainer
from benchmarks import ours
from pipeline import datasets, mixing, order
from pipeline.errors import InputError
from pipeline.settings import InputSettings
from tests import support
from trainer import Config, defaults, evaluate, optimizers, schedule
from trainer.hardware import Hardware
from trainer.models import build_model
from trainer.objective import Classification, judge


def dataset(count=60):
    x, y = support.fashion(20)
    rows = np.arange(count) % 60
    return datasets.open_dataset(
        Config(holdout=0), {"x_train": x[rows, :4, :4], "y_train": y[rows]}
    )


def assemble(**settings):
    x, y = support.fashion(20)
    config = support.config(**{"model": support.DEEPER} | settings)
    return ours.assemble(config, datasets.open_dataset(config, {"x_train": x, "y_train": y}))


def test_lamb_matches_keras():
    config, reference = (
        Config(momentum=0.9, epsilon=1e-6),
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
    context = optimizers.Context(Config(momentum=0.8), 0.1, tf.constant(1.0), 0.5)
    found, _ = optimizers.muon(
        context, *map(tf.constant, (weight, gradient * scale, velocity * scale))
    )
    assert found.numpy() == pytest.approx(
        weight - 0.1 * (direction * bool(scale) + 0.5 * weight), abs=1e-4
    )


@pytest.mark.parametrize("threshold", [0, 0.2])
def test_the_binary_loss_matches_keras(threshold):
    logits = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    targets, own = np.array([0, 1, 2, 2], np.int32), np.array([0.7, 0.9, 0.5, 0.5], np.float32)
    labels = np.array([[0.7, 0.3, 0], [0.1, 0.9, 0], [0, 0, 1], [0, 0, 1]]) * 0.9 + 0.1 / 3
    labels = (labels > threshold) * 1.0 if threshold else labels
    config = Config(loss="binary", binary_threshold=threshold, label_smoothing=0.1)
    losses, _ = judge(
        Classification(support.CLASSES), config, *map(tf.constant, (logits, targets, own))
    )
    expected = keras.losses.binary_crossentropy(labels, logits, from_logits=True)
    assert losses.numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_the_average_is_what_is_saved():
    run, batches = assemble(ema_decay=0.3)
    expected = 0
    for count in range(1, 8):
        run.step(batches, 0.1)
        now = np.concatenate([weight.numpy().ravel() for weight in run.step.model.weights])
        expected += max(0.7, 9 / (count + 8)) * (now - expected)
    saved = np.concatenate([array.ravel() for array in run.snapshot(False).arrays.values()])
    assert saved == pytest.approx(expected, abs=1e-5) and saved != pytest.approx(now, abs=1e-3)


def test_stochastic_depth_skips_branches_image_by_image(monkeypatch):
    run, batches = assemble(stochastic_depth=0.6, batch_size=2000)
    seen, call = [], run.step.model.call
    monkeypatch.setattr(run.step.model, "call", lambda x, **kw: (seen.append(kw), call(x, **kw))[1])
    run.step._backward(next(batches), False)
    scales = seen[0]["scales"].numpy()
    assert (scales == 0).mean(0) == pytest.approx([0, 0.2, 0.4, 0.6], abs=0.04)
    assert scales.mean(0) == pytest.approx([1] * 4, abs=0.1)
    model, x = build_model(support.DEEPER, 8, 3, 3), np.ones((2, 8, 8, 3))
    skipped, whole = model(x, scales=tf.constant([[1.0, 0, 1, 0], [1, 1, 1, 1]])).numpy()
    assert (skipped == model(x, shallow=True)[0]).numpy().all() and (skipped != whole).any()
    assert (whole == model(x)[1]).numpy().all()


def test_blocks_rest_while_shallow_and_join_as_the_identity():
    run, batches = assemble(shallow_until=0.5, weight_decay=0.1)
    before = run.snapshot(False).arrays
    run.step(batches, 0.1, shallow=True)
    for name, array in run.snapshot(False).arrays.items():
        assert (array == before[name]).all() == ("block2" in name), name
    x, model = np.random.default_rng(0).normal(size=(2, 16, 16, 1)), run.step.model
    assert (model(x).numpy() == model(x, shallow=True).numpy()).all()
    run.step(batches, 0.1)
    assert run.step.weights["stage1_block2/norm2/gamma"].numpy().any()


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
    config = Config(resize_at=(0.5, 0.8), **usual | settings)
    assert schedule.phases(config, steps) == [schedule.Phase(*phase) for phase in expected]


def test_late_blocks_take_a_first_step_as_small_as_any_other():
    """Adam's first step is as long as the rate. By the run's count it would be 4.5 times that."""
    run, batches = assemble(shallow_until=0.5, optimizer="muon", momentum=0.85)
    run.step(batches, 0.01, shallow=True)
    run.step.updates.assign(5000)
    run.step(batches, 0.01)
    gamma = run.step.weights["stage1_block2/norm2/gamma"].numpy()
    assert np.abs(gamma).max() == pytest.approx(0.01, rel=1e-3)


def test_fast_learns_and_loses_nothing_when_its_blocks_join():
    data = (support.fashion(100), support.fashion(50, "test"))
    config = trainer.Config(model=support.DEEPER, batch_size=60, epochs=60, histogram_freq=0)
    assert trainer.train(config, data)["top1"] > 0.95
    settings = yaml.safe_load(Path("runs/default/config.yaml").read_text())
    assert (settings["optimizer"], settings["shallow_until"]) == ("muon", 0.7)
    losses = {x["step"]: x["loss"] for x in support.lines("runs/default/validation.jsonl")}
    assert max(losses[215], losses[220]) < max(losses[200], losses[205], losses[210]) + 0.05


@pytest.mark.parametrize(
    "given", [{"learning_rate": 0.02}, {"weight_decay": 0.001}, {"momentum": 0.9}, {"beta2": 0.99}]
)
def test_setting_one_value_changes_that_value_alone(given):
    usual, changed = (vars(defaults.resolve(Config(**x), dataset())) for x in ({}, given))
    differences = {name: value for name, value in changed.items() if value != usual[name]}
    differences.pop("reference_batch", None)  # A rate that is given is used as it is.
    assert differences == given


def test_repeats_cover_every_example_and_never_pair_copies():
    for batch_size, repeats in itertools.product((2, 6, 8, 64), (2, 3, 5)):
        shown = order.repeated(np.arange(50 * batch_size), batch_size, repeats)
        counts = np.bincount(shown)
        assert counts.min() >= 1 and counts.max() <= repeats and np.ptp(counts) <= 1
        assert (shown[::2] != shown[1::2]).all()
    assert np.bincount(order.repeated(np.arange(12), 12, 3)).tolist() == [3] * 4
    mix = mixing.draw(np.arange(4), np.array([7, 7, 1, 2]), InputSettings(mixup=1), 8)
    assert (mix[:, 0] == 1).tolist() == [True, True, False, False]


def test_copies_are_augmented_differently():
    batch = assemble(repeats=2, crop_padding=4)[0].loaders["train"].batch(np.arange(8))
    assert (batch["targets"][:4] == batch["targets"][4:]).all()
    assert (batch["images"][:4] != batch["images"][4:]).any()


def test_every_method_resumes_exactly_and_is_scored_as_evaluate_scores(photos, stop_at):
    config = support.config(data=photos, model=support.DEEPER, steps=5, **support.METHODS)
    whole = trainer.train(replace(config, model_dir="whole"))
    stop_at(1, config)
    assert trainer.train(config)["weights_sha256"] == whole["weights_sha256"]
    found = json.loads(support.printed(evaluate, weights="run", data=photos, json=True))
    assert found["loss"] == pytest.approx(whole["loss"], rel=1e-4)
    assert (
        found["loss"]
        != json.loads(
            support.printed(evaluate, weights="run", data=photos, json=True, image_size=48)
        )["loss"]
    )


def test_no_method_depends_on_the_replicas():
    def losses(**layout):
        run, batches = assemble(
            **support.METHODS | {"optimizer": "lamb", "image_size": 16} | layout
        )
        return [(run.step(batches, 0.02), run.step.read_metrics()["loss"])[1] for _ in range(3)]

    assert losses(cpu_replicas=2, sync_bn=True) == pytest.approx(losses(), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "given", "images", "expected"),
    [
        (None, {}, 60, "muon"),
        (None, {"epochs": 3, "batch_size": 4, "warmup": 0}, 100_000, "muon"),
        (None, {}, 100_001, "sgd"),
        (None, {"learning_rate": 0.05}, 60, "muon"),
        (None, {"optimizer": "sgd"}, 60, "sgd"),
        (None, {"defaults": "classic"}, 60, "sgd"),
        ("mine.yaml", {}, 60, "sgd"),
    ],
)
def test_fast_is_the_default_for_small_data(recipe, given, images, expected):
    Path("mine.yaml").write_text("epochs: 2")
    config = defaults.resolve(trainer.load_config(recipe, **given), dataset(images))
    assert config.optimizer == expected
    assert all(getattr(config, name) == value for name, value in given.items())


@pytest.mark.parametrize(
    ("recipe", "given", "rate"),
    [
        ("imagenet", {"batch_size": 1024}, 0.4),
        ("imagenet", {"batch_size": 1024, "learning_rate": 0.3}, 0.3),
        ("imagenet_a2", {"batch_size": 512}, 0.0025),
        (None, {"batch_size": 32, "learning_rate": 1, "reference_batch": 128}, 0.5),
        ("imagenet", {"optimizer": "adam"}, 0.001),
        (None, {"defaults": "finetune", "optimizer": "sgd", "batch_size": 128}, 0.05),
    ],
)
def test_rates_follow_the_batch_once(recipe, given, rate):
    config = defaults.resolve(trainer.load_config(recipe, **given), dataset())
    assert config.learning_rate == pytest.approx(rate)
    assert defaults.resolve(config, dataset()) == config


def test_by_default_only_runs_of_some_length_grow():
    short, long = (defaults.resolve(Config(steps=n), dataset()) for n in (99, 100))
    assert (short.start_size, short.shallow_until) == (1, 0)
    assert long.start_size < 1 and long.shallow_until


def test_shorter_runs_get_gentler_crops():
    short, long = (defaults.resolve(Config(epochs=n, image_size=32), dataset()) for n in (2, 100))
    assert (short.crop_padding, long.crop_padding, long.min_crop_area) == (1, 4, 0.08)
    assert short.min_crop_area > 0.5


def test_too_few_images_for_batch_norm_are_caught(caplog, monkeypatch):
    monkeypatch.setattr(defaults.log, "handlers", [caplog.handler])

    def synchronised(replicas, **given):
        config = defaults.resolve(Config(batch_size=32, **given), dataset())
        return defaults.for_devices(config, Hardware(replicas, False, "float32")).sync_bn

    assert [synchronised(n) for n in (1, 4, 8)] == [False, False, True] and not caplog.text
    assert not synchronised(8, sync_bn=False) and "sees only 4 images" in caplog.text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freeze": True}, "needs --weights"),
        ({"model": "resnet_mnist", "test_size": 9}, "flattens"),
    ],
)
def test_contradictions_are_named(given, message):
    with pytest.raises(InputError, match=message):
        defaults.resolve(Config(**given), dataset())


def test_a_profile_holds_the_steps(photos):
    from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

    trainer.train(support.config(data=photos, steps=18, profile=True))
    (trace,) = Path("run/tensorboard/plugins/profile").glob("*/*.xplane.pb")
    planes = XSpace.FromString(trace.read_bytes()).planes
    names = [
        p.event_metadata[e.metadata_id].name for p in planes for x in p.lines for e in x.events
    ]
    assert names.count("train") == 10 and any("Conv2D" in name for name in names)
