"""Defaults that follow the images' shape, the weights and the replicas."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

import trainer
from pipeline.errors import InputError
from pipeline.images import crops
from pipeline.loading import survey
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from pipeline.storage.cache import CacheSettings
from tests import support
from trainer.config import defaults
from trainer.config.hardware import Hardware
from trainer.weights import opening


def settings_of(run):
    return yaml.safe_load(Path(run, "config.yaml").read_text())


def marked(root, shape, count=40):
    """Noisy images whose class is the colour of a mark near one end of their long side."""
    random = np.random.default_rng(0)
    for number in range(2 * count):
        pixels = random.integers(90, 160, (*sorted(shape), 3), np.uint8)
        pixels[30:66, 4:28] = (255, 0, 0) if number % 2 else (0, 0, 255)
        pixels = pixels[:, :: random.choice([1, -1])]
        image = Image.fromarray(pixels if shape[0] < shape[1] else pixels.swapaxes(0, 1))
        support.write(root / f"{'ab'[number % 2]}/{number}.jpg", support.encode(image))
    return root


@pytest.mark.parametrize(
    ("shape", "crop"), [((96, 384), "none"), ((384, 96), "none"), ((108, 192), "stretched")]
)
def test_wide_and_tall_images_keep_their_ends(tmp_path, shape, crop):
    given = {"model": support.TINY, "image_size": 32, "holdout": 0.25, "eval_freq": 0}
    result = trainer.train(trainer.Config(data=marked(tmp_path, shape), histogram_freq=0, **given))
    settings = settings_of("runs/default")
    assert (result["top1"], settings["crop"], settings["center_crop"]) == (1, crop, 0)


def test_stretched_boxes_have_the_images_shape_and_reach_its_ends():
    draws = np.random.default_rng(0).random((500, crops.DRAWS)).tolist()
    _, left, h, w = np.array([crops.random_box(90, 160, 0.3, row, 16 / 9) for row in draws]).T
    assert np.abs(np.log(w / h / (16 / 9))).max() < np.log(1.36)
    assert (left.min(), (left + w).max(), w.max()) == (0, 160, 160)


def test_a_run_on_squarer_photos_does_not_pass_its_crop_to_strips(trained_run, tmp_path):
    trainer.train(support.config(data=marked(tmp_path, (96, 384), 5), weights=trained_run))
    assert [settings_of("run")[name] for name in ("crop", "center_crop")] == ["none", 0]


@pytest.mark.parametrize(
    "own",
    [
        {"crop": "none", "flip": False},
        {"crop": "pad", "crop_padding": 1, "center_crop": 0.5},
        {"min_crop_area": 0.9, "center_crop": 1},
    ],
)
def test_fine_tuning_keeps_a_runs_crops_and_flips(photos, stop_at, own):
    trainer.train(support.config(data=photos, model_dir="first", **own))
    config = trainer.Config(data=photos, weights="first/checkpoints/best.npz", steps=3)
    stop_at(1, config)
    trainer.train(config)
    before, after = settings_of("first"), settings_of("runs/finetune")
    assert all(after[name] == before[name] for name in ("crop", "flip", "center_crop", *own))


def test_a_new_class_costs_the_others_nothing(trained_run, photos):
    for split, count in (("train", 20), ("test", 7)):
        support.write_folders(Path("data", split), support.examples(count, split))
    support.write_folders(Path("data/train"), [("x", "Hat", support.examples(30)[29][2])])
    config = support.config(data="data", weights=trained_run, freeze=True, learning_rate=1e-9)
    assert trainer.train(config)["top1"] == support.scores(weights=trained_run, data=photos)["top1"]


def test_more_data_leaves_a_regressors_outputs_as_they_were():
    x, y = support.fashion(20)
    trainer.train(support.config(model_dir="first"), (x[:30], y[:30] * 10.5))
    still = support.config(weights="first", freeze=True, learning_rate=1e-9)
    trainer.train(still, (x, y * 10.5))
    Image.fromarray(x[0]).save("a.png")
    before, after = (support.predictions("a.png", weights=run)[0] for run in ("first", "run"))
    assert after["values"] == pytest.approx(before["values"], abs=1e-3)
    assert opening.load("run", CacheSettings()).task.target_mean == pytest.approx([10.5], abs=1)


@pytest.mark.parametrize(
    ("recipe", "images", "replicas", "batch", "rate", "warmup_epochs"),
    [
        ("imagenet", 1_281_167, 1, 256, 0.1, 4.5),
        ("imagenet", 1_281_167, 8, 1024, 0.4, 5),
        ("imagenet", 1_281_167, 32, 4096, 1.6, 5),
        ("imagenet", 1_281_167, 128, 8192, 3.2, 5),
        ("imagenet", 9469, 32, 1024, 0.4, 5),
        ("imagenet_a2", 1_281_167, 32, 4096, 0.005 * 2**0.5, 5),
        ("sample", 5000, 8, 96, 0.05, 0.45),
        (None, 9469, 3, 96, 0.07 * 0.75**0.5, 0.9),
        (None, 9469, 8, 256, 0.07 * 2**0.5, 5),
    ],
)
def test_the_batch_suits_the_replicas(recipe, images, replicas, batch, rate, warmup_epochs):
    settings = support.resolved(recipe, images, Hardware(replicas))
    schedule = settings.schedule
    assert (settings.sampling.batch_size, schedule.learning_rate) == (batch, pytest.approx(rate))
    assert schedule.warmup * schedule.epochs == pytest.approx(warmup_epochs, abs=0.02)
    assert support.resolved(recipe, images, Hardware(2), earlier=settings) == settings


def test_a_batch_and_a_warm_up_that_are_given_are_kept():
    settings = support.resolved("imagenet", 1_281_167, Hardware(32), batch_size=512, warmup=0)
    assert (settings.sampling.batch_size, settings.schedule.warmup) == (512, 0)


def test_a_run_keeps_the_batch_that_it_chose(photos, stop_at):
    def config(replicas):
        return support.config(data=photos, batch_size=None, cpu_replicas=replicas)

    stop_at(2, config(3))
    assert settings_of("run")["batch_size"] == 15
    with pytest.raises(InputError, match="go on with 3 replicas"):
        trainer.train(config(4))
    assert trainer.train(config(1))["step"] == 6 and settings_of("run")["batch_size"] == 15


def test_ordinary_photos_keep_the_usual_crop():
    dataset = datasets.open_dataset(DataSettings(data=str(support.shared("imagenet-photos"))))
    found = survey.defaults_for(dataset, {})
    assert (found["crop"], found["center_crop"], found["flip"]) == ("resized", 0.875, True)


@pytest.mark.parametrize(
    "given", [{"learning_rate": 0.02}, {"weight_decay": 0.001}, {"momentum": 0.9}, {"beta2": 0.99}]
)
def test_setting_one_value_changes_that_value_alone(given):
    usual, changed = (support.resolved(**x).plain() for x in ({}, given))
    differences = {name: value for name, value in changed.items() if value != usual[name]}
    differences.pop("reference_batch", None)  # A rate that is given is used as it is.
    assert differences == given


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
    found = support.resolved(recipe, images, **given).plain()
    assert found["optimizer"] == expected and given.items() <= found.items()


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
    settings = support.resolved(recipe, **given)
    assert settings.schedule.learning_rate == pytest.approx(rate)
    Path("config.yaml").write_text(yaml.safe_dump(settings.plain()))
    assert support.resolved("config.yaml") == settings


def test_by_default_only_runs_of_some_length_grow():
    short, long = (support.resolved(steps=n).schedule for n in (99, 100))
    assert (short.start_size, short.shallow_until) == (1, 0)
    assert long.start_size < 1 and long.shallow_until


@pytest.mark.parametrize("recipe", [None, "fast"])
@pytest.mark.parametrize("batch_size", [None, 1024])
def test_longer_runs_are_shallow_for_less_unless_asked(recipe, batch_size):
    def share(epochs, **given):  # An epoch is 250 steps at the usual batch of 128.
        settings = support.resolved(recipe, 32_000, epochs=epochs, batch_size=batch_size, **given)
        return settings.schedule.shallow_until

    assert [share(epochs) for epochs in (4, 6, 10, 14, 30)] == [0.7, 0.7, 0.35, 0, 0]
    assert share(30, shallow_until=0.7) == 0.7


@pytest.mark.parametrize("recipe", [None, "fast"])
def test_a_long_run_that_began_shallow_goes_on_so(recipe):
    earlier = support.resolved(recipe, 32_000, shallow_until=0.7)
    assert support.resolved(recipe, 32_000, earlier=earlier) == earlier


def test_the_recipe_fast_keeps_its_staged_depth_over_other_defaults():
    settings = support.resolved("fast", 32_000, epochs=4, defaults="classic")
    assert settings.schedule.shallow_until == 0.7


def test_shorter_runs_get_gentler_crops():
    short, long = (support.resolved(epochs=n, image_size=32).augmentation for n in (2, 100))
    assert (short.crop_padding, long.crop_padding, long.min_crop_area) == (1, 4, 0.08)
    assert short.min_crop_area > 0.5


def test_too_few_images_for_batch_norm_are_caught(caplog, monkeypatch):
    monkeypatch.setattr(defaults.log, "handlers", [caplog.handler])

    def synchronised(replicas, **given):
        settings = support.resolved(hardware=Hardware(replicas), batch_size=32, **given)
        defaults.check_devices(settings, replicas, begun=False)
        return settings.model.sync_bn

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
        support.resolved(**given)
