"""What shortens a run, or regularises a long one."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import yaml

import trainer
from benchmarks import ours
from pipeline.images import mixing
from tests import support
from trainer import evaluate
from trainer.models.builder import build_model


def assemble(**settings):
    x, y = support.fashion(20)
    config = support.config(**{"model": support.DEEPER} | settings)
    return ours.assemble(config, {"x_train": x, "y_train": y})


def test_the_average_is_what_is_saved():
    run, batches = assemble(ema_decay=0.3)
    expected = 0
    for count in range(1, 8):
        ours.step_at(run, batches, 0.1)
        now = np.concatenate([weight.numpy().ravel() for weight in run.step.model.weights])
        expected += max(0.7, 9 / (count + 8)) * (now - expected)
    saved = np.concatenate([array.ravel() for array in run.snapshot(False).arrays.values()])
    assert saved == pytest.approx(expected, abs=1e-5) and saved != pytest.approx(now, abs=1e-3)


def test_stochastic_depth_skips_branches_image_by_image():
    run, batches = assemble(stochastic_depth=0.6, batch_size=2000)
    scales = run.step.backward._inputs(next(batches))[1]["scales"].numpy()
    assert (scales == 0).mean(0) == pytest.approx([0, 0.2, 0.4, 0.6], abs=0.04)
    assert scales.mean(0) == pytest.approx([1] * 4, abs=0.1)
    model, x = build_model(support.DEEPER, 8, 3, 3), np.ones((2, 8, 8, 3))
    skipped, whole = model(x, scales=tf.constant([[1.0, 0, 1, 0], [1, 1, 1, 1]])).numpy()
    assert (skipped == model(x, shallow=True)[0]).numpy().all() and (skipped != whole).any()
    assert (whole == model(x)[1]).numpy().all()


def test_blocks_rest_while_shallow_and_join_as_the_identity():
    run, batches = assemble(shallow_until=0.5, weight_decay=0.1)
    before = run.snapshot(False).arrays
    ours.step_at(run, batches, 0.1, shallow=True)
    for name, array in run.snapshot(False).arrays.items():
        assert (array == before[name]).all() == ("block2" in name), name
    x, model = np.random.default_rng(0).normal(size=(2, 16, 16, 1)), run.step.model
    assert (model(x).numpy() == model(x, shallow=True).numpy()).all()
    ours.step_at(run, batches, 0.1)
    assert run.step.weights["stage1_block2/norm2/gamma"].numpy().any()


def test_late_blocks_take_a_first_step_as_small_as_any_other():
    """Adam's first step is as long as the rate. By the run's count it would be 4.5 times that."""
    run, batches = assemble(shallow_until=0.5, optimizer="muon", momentum=0.85)
    ours.step_at(run, batches, 0.01, shallow=True)
    run.step.updater.updates.assign(5000)
    ours.step_at(run, batches, 0.01)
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


def test_copies_of_an_image_are_not_mixed():
    mix = mixing.draw(
        np.arange(4), np.array([7, 7, 1, 2]), 0, support.resolved(mixup=1).augmentation, 8
    )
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
        return [
            (ours.step_at(run, batches, 0.02), run.step.read_metrics()["loss"])[1] for _ in range(3)
        ]

    assert losses(cpu_replicas=2, sync_bn=True) == pytest.approx(losses(), abs=1e-4)
