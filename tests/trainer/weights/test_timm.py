"""The variants of ResNet, and folders for timm. `benchmarks.timm_logits` has timm's side."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import trainer
from benchmarks import timm_logits
from pipeline.errors import InputError
from tests import support
from tests.trainer.inference.test_export import check_the_client
from trainer import export
from trainer.config.networks import Network, Stage, Stem
from trainer.models.layers import convolve

RECORDED = json.loads((support.ROOT / "tests/timm_logits.json").read_text())
EVERYTHING = Network(
    Stem(3, 8, inner=(4, 4)),
    (Stage(2, 8, 1), Stage(1, 8, 2), Stage(1, 16, 2), Stage(1, 16, 2)),
    "bottleneck",
    groups=4,
    group_width=16,
    average_shortcut=True,
    squeeze=True,
)


@pytest.mark.parametrize("name", timm_logits.NAMES)
def test_a_named_network_has_timms_tensors_and_logits(name):
    assert timm_logits.ours(name, "folder") == pytest.approx(RECORDED[name], abs=2e-4)


@pytest.mark.parametrize(("channels", "groups", "stride"), [(8, 4, 1), (128, 32, 2), (256, 32, 1)])
def test_a_grouped_convolution_has_the_gradients_of_its_parts(channels, groups, stride):
    rng = np.random.default_rng(0)
    x = tf.constant(rng.standard_normal((2, 6, 5, channels), np.float32))
    kernel = tf.constant(rng.standard_normal((3, 3, channels // groups, channels), np.float32))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([x, kernel])
        parts = zip(tf.split(x, groups, 3), tf.split(kernel, groups, 3), strict=True)
        ys = convolve(x, kernel, stride, 1), tf.concat([convolve(*p, stride, 1) for p in parts], 3)
        sums = [tf.reduce_sum(tf.sin(y)) for y in ys]
    for ours, theirs in zip(*(tape.gradient(s, [x, kernel]) for s in sums), strict=True):
        assert np.allclose(ours, theirs, atol=1e-3)


@pytest.mark.parametrize("task", ["classes", "values"])
def test_all_variants_at_once_train_and_come_back_from_a_timm_folder(photos, task):
    x, y = support.fashion(8)
    data = (photos,) if task == "classes" else ((x, 100.5 + y),)
    settings = {
        "model": EVERYTHING,
        "image_size": "36x44",
        "shallow_until": 0.5,
        "optimizer": "muon",
    }
    if task == "classes":
        trainer.train(support.config(data=photos, **settings))
    else:
        trainer.train(support.config(**settings), *data)
    support.printed(export, weights="run", format="safetensors", output="folder")
    ours, again = (trainer.load(x).evaluate(*data, split="all") for x in ("run", "folder"))
    assert again["loss"] == pytest.approx(ours["loss"], 1e-3)
    for kind, output in (("onnx", "m.onnx"), ("keras", "m.keras")):
        support.printed(export, weights="run", output=output)
        check_the_client("run", kind, output, sorted(photos.glob("val/*/*0.jpg")))

    config = json.loads(Path("folder/config.json").read_text())
    for change in (
        {"global_pool": "max"},
        {"model_args": {"output_stride": 8}},
        {"model_args": {"aa_layer": "blur"}},
    ):
        Path("folder/config.json").write_text(json.dumps(config | change))
        with pytest.raises(InputError, match="cannot be obeyed"):
            trainer.load("folder")


def test_a_network_that_timm_lacks_is_refused(trained_run):
    with pytest.raises(InputError, match="timm has no such network"):
        support.printed(export, weights=trained_run, format="safetensors", output="folder")
    assert not Path("folder").exists()
