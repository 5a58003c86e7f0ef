import json
import shutil
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import yaml

import trainer
from pipeline.errors import Failure, InputError
from pipeline.storage.cache import CacheSettings
from tests import support
from trainer import evaluate, predict
from trainer.config.networks import NETWORKS
from trainer.inference import folding
from trainer.models.builder import build_model
from trainer.tasks import class_names
from trainer.tasks.classification import Classification
from trainer.weights import opening, published, transfer

# timm's first logits for `resnet18.a1_in1k`, on the tensor in the test below.
TIMM_LOGITS = [-5.45295, -6.23471, -6.30741, -5.71158, -4.07049, -4.33154]


def load(source):
    return opening.load(str(source), CacheSettings())


def from_the_hub(name):
    try:
        return published.download(f"hf:timm/{name}")
    except Failure as failure:
        if isinstance(failure, InputError):
            raise
        pytest.skip(str(failure))


def test_published_weights_give_timms_logits():
    from_the_hub("resnet18.a1_in1k")
    trained = load("hf:timm/resnet18.a1_in1k")
    assert trained.network == NETWORKS["resnet18"]
    assert (trained.preprocessing.center_crop, trained.preprocessing.interpolation) == (
        0.95,
        "bicubic",
    )
    assert (trained.task.classes[0], class_names.readable(trained.task.classes)[999]) == (
        "n01440764",
        "toilet tissue",
    )
    x = np.sin(np.arange(2 * 64 * 64 * 3, dtype=np.float32) / 50).reshape(2, 64, 64, 3)
    pixels = (x * trained.preprocessing.std + trained.preprocessing.mean).astype(np.float32)
    for logits in transfer.rebuild(trained)(x), folding.forward(trained)(pixels):
        assert logits.numpy()[1, :6] == pytest.approx(TIMM_LOGITS, abs=1e-4)


def test_evaluate_gets_as_many_photos_right_as_timm():
    photos = support.shared("imagenet-photos")
    from_the_hub("resnet34.tv_in1k")
    flags = {"weights": "hf:timm/resnet34.tv_in1k", "data": photos, "json": True}
    scores = json.loads(support.printed(evaluate, **flags))
    assert scores["examples"] == 200 and scores["top1"] * 200 == pytest.approx(179, abs=1.01)


def pytorch_tensors():
    """A ResNet with one narrow block a stage, under PyTorch's names and axes."""
    shapes, inputs = {"conv1": (64, 3, 7, 7), "fc": (2, 8)}, 64
    norms = {"bn1": 64}
    for stage in range(1, 5):
        block = f"layer{stage}.0"
        shapes |= {f"{block}.conv1": (8, inputs, 3, 3), f"{block}.conv2": (8, 8, 3, 3)}
        shapes[f"{block}.downsample.0"], inputs = (8, inputs, 1, 1), 8
        norms |= {f"{block}.{name}": 8 for name in ("bn1", "bn2", "downsample.1")}
    random, kinds = np.random.default_rng(0), ("weight", "bias", "running_mean", "running_var")
    tensors = {f"{name}.weight": random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    tensors |= {
        f"{name}.{k}": random.uniform(0.5, 1, n) for name, n in norms.items() for k in kinds
    }
    return tensors | {"fc.bias": np.zeros(2), "bn1.num_batches_tracked": np.array(7)}


def test_a_local_file_alone_or_with_its_config():
    tensors = pytorch_tensors()
    wrapped = {f"module.{name}": a.astype(ml_dtypes.bfloat16) for name, a in tensors.items()}
    safetensors.numpy.save_file(wrapped, "model.safetensors")
    alone = load("model.safetensors")
    assert (alone.task.classes, alone.preprocessing.image_size) == (("0", "1"), 224)
    kernel = transfer.rebuild(alone).weights[0].numpy()
    assert kernel[1, 2, 0, 5] == pytest.approx(tensors["conv1.weight"][5, 0, 1, 2], rel=0.01)
    config = {"architecture": "resnet18", "label_names": ["cat", "dog"]}
    config["pretrained_cfg"] = {"input_size": [3, 96, 96], "mean": [0.5] * 3}
    Path("config.json").write_text(json.dumps(config), "utf-8-sig")
    found = load(".")
    assert (found.task.classes, found.preprocessing.image_size, found.preprocessing.mean[0]) == (
        ("cat", "dog"),
        96,
        127.5,
    )
    Path("config.json").write_text(json.dumps({"architecture": "resnetblur18"}))
    with pytest.raises(InputError, match="is resnetblur18"):
        load(".")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.se.conv.weight": np.ones((2, 2))}, "unknown tensor 'layer1.0.se.conv.weight'"),
        ({"layer2.0.conv2.weight": np.ones((8, 2, 3, 3))}, "stage2_block1/conv2/kernel should"),
        ({"layer2.0.bn1.running_var": None}, "stage2_block1/norm1/moving_variance should"),
        ({"fc.bias": np.full(2, np.nan)}, "NaN"),
        ({"fc.bias": None}, "lacks conv1 or fc"),
    ],
)
def test_other_networks_are_refused(change, message):
    tensors = {name: a for name, a in (pytorch_tensors() | change).items() if a is not None}
    safetensors.numpy.save_file(tensors, "m.safetensors")
    with pytest.raises(InputError, match=message):
        transfer.rebuild(load("m.safetensors"))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent", "do not exist"),
        ("timm/resnet34", "write hf:OWNER/NAME"),
        ("hf:not a name", "has no model"),
        ("m.pth", "is a pickle"),
        ("m.safetensors", "not a safetensors file"),
        ("m.npz", "not a whole checkpoint"),
        (".", "holds no checkpoint"),
    ],
)
def test_mistaken_weights_are_named(source, message):
    for suffix in ("pth", "safetensors", "npz"):
        Path(f"m.{suffix}").write_bytes(b"PK something else")
    with pytest.raises(InputError, match=message):
        load(source)


def test_a_run_in_a_bucket_gives_its_newest_checkpoint(trained_run, bucket):
    support.upload(trained_run, "gs://bucket/run")
    local = load(trained_run).arrays
    for url in ("gs://bucket/run/", "gs://bucket/run/checkpoints/best.npz"):
        assert all((array == local[name]).all() for name, array in load(url).arrays.items())
    with pytest.raises(InputError, match="holds no checkpoint"):
        load("gs://bucket/other")


def renamed(root):
    """The same photos under names that the weights do not know."""
    for split, examples in ("train", support.examples(20)), ("val", support.examples(7, "test")):
        support.write_folders(root / split, [(s, label[::-1], data) for s, label, data in examples])
    return root


def test_fine_tuning_needs_no_other_flag_and_resumes_without_the_weights(
    trained_run, tmp_path, stop_at
):
    shutil.copytree(trained_run, "start")
    config = trainer.Config(weights="start", data=str(renamed(tmp_path)))
    stop_at(20, config)
    shutil.rmtree("start")
    assert trainer.train(config)["top1"] > 0.8
    settings = yaml.safe_load(Path("runs/finetune/config.yaml").read_text())
    assert (settings["optimizer"], settings["epochs"], settings["image_size"]) == ("adamw", 10, 16)
    before, after = load(trained_run), load("runs/finetune")
    assert (after.preprocessing, after.task.classes) == (
        before.preprocessing,
        ("gaB", "rekaenS", "resuorT"),
    )


def test_a_frozen_backbone_stays_as_it_is(trained_run, photos):
    result = trainer.train(
        support.config(data=photos, weights=trained_run, freeze=True, cpu_replicas=2)
    )
    before, after = load(trained_run).arrays, load("run").arrays
    changed = {name for name in before if (before[name] != after[name]).any()}
    assert changed == {"head/dense/kernel", "head/dense/bias"} and result["parameters"] == 17 * 3


@pytest.mark.parametrize(
    ("names", "columns"),
    [(("trouser", "Bag"), [2, 0]), (("Bag", "Hat", "Trouser"), [0, 3, 2]), (("0", "1", "2"), None)],
)
def test_the_head_keeps_the_classes_that_it_knows(trained_run, names, columns):
    trained, model = load(trained_run), build_model(support.TINY, 16, 3, len(names))
    transfer.start_from(model, trained, Classification(names))
    kernel = trained.arrays["head/dense/kernel"]
    expected = np.c_[kernel, kernel.mean(1)][:, columns] if columns else 0
    assert (model.weights[-2].numpy() == expected).all()


def test_deepening_leaves_the_outputs_unchanged_and_trains_on(trained_run, photos):
    trained, deep = load(trained_run), build_model(support.DEEPER, 16, 3, 3)
    transfer.start_from(deep, trained, trained.task)
    shallow, x = transfer.rebuild(trained), np.random.default_rng(0).normal(size=(4, 16, 16, 3))
    for training in (False, True):
        assert (deep(x, training=training).numpy() == shallow(x, training=training).numpy()).all()
    config = support.config(data=photos, weights=trained_run, model=support.DEEPER)
    assert trainer.train(config)["top1"] > 0.7
    assert load("run").arrays["stage2_block2/norm2/gamma"].any()
    with pytest.raises(InputError, match="same with more blocks"):
        trainer.train(replace(config, model="resnet18", model_dir="other"))


def test_a_model_from_floats_takes_files_on_its_own_scale():
    x, y = support.fashion(20)
    config = support.config(image_size=28, steps=30, learning_rate=0.05, crop="none", holdout=0)
    trainer.train(config, (x / 255, y))
    for number in (0, 20, 40):
        support.write(
            Path(f"in/{number:02}.png"), support.encode(support.Image.fromarray(x[number]), "PNG")
        )
    found = map(json.loads, support.printed(predict, "in", weights="run", json=True).splitlines())
    trained = load("run")
    logits = folding.forward(trained)((x[[0, 20, 40], ..., None] / 255).astype(np.float32)).numpy()
    expected = np.exp(logits).max(1) / np.exp(logits).sum(1)
    assert [line["top"][0]["probability"] for line in found] == pytest.approx(expected, abs=1e-4)
    with pytest.raises(InputError, match="neither from 0 to 1"):
        replace(trained, pixel_max=None).for_pixels(255)
