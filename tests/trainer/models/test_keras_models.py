"""Keras models that are not ours, from flags, from Python and from files."""

import sys
from pathlib import Path

import keras
import numpy as np
import pytest

import trainer
from pipeline.errors import InputError
from pipeline.images.settings import Preprocessing
from tests import keras_models, support, workers
from trainer import export
from trainer.config.networks import KerasNetwork
from trainer.models import foreign
from trainer.runs import checkpoint

STOCK, CUSTOM = "tests.keras_models:stock", "tests.keras_models:custom"


def arrays(run="run"):
    return checkpoint.Checkpoints(Path(run, "checkpoints")).latest(False).arrays


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (STOCK, {"cpu_replicas": 2, "optimizer": "muon", "ema_decay": 0.9, "mixup": 0.2}),
        (STOCK, {"precision": "bfloat16", "xla": True, "accumulation_steps": 2}),
        ("tests.keras_models:subclassed", {}),
    ],
)
def test_random_layers_resume_exactly(photos, stop_at, model, settings):
    settings = settings | {"data": photos, "model": model, "eval_freq": 1, "steps": 10}
    unbroken = trainer.train(support.config(model_dir="unbroken", **settings))
    stop_at(4, support.config(**settings))
    assert trainer.train(support.config(**settings))["weights_sha256"] == unbroken["weights_sha256"]


def test_dropout_differs_from_step_to_step():
    def dropped(shape, outputs):
        layers = keras.layers.Flatten(), keras.layers.Dropout(0.5), keras.layers.Dense(outputs)
        return keras.Sequential([keras.Input(shape), *layers])

    masks = []

    class Watch(trainer.Callback):
        def on_step(self, run):
            masks.append(bytes(run.gradients()["dense/kernel"][:, 0] == 0))

    config = support.config(batch_size=1, crop="none", holdout=0)
    trainer.train(config, support.fashion(2), model=dropped, callbacks=[Watch()])
    assert len(set(masks)) == 6 and all(80 < sum(mask) < 176 for mask in masks)


def test_a_built_model_learns_and_is_itself_left_alone(photos):
    model = keras_models.stock((16, 16, 3), 3)
    before = model.get_weights()
    config = support.config(data=photos, steps=80, learning_rate=0.01, min_crop_area=0.6)
    result, saved = trainer.train(config, model=model), arrays()
    assert result["top1"] > 0.8
    assert all(map(np.array_equal, before, model.get_weights(), strict=True))
    assert np.array_equal(saved["model/frozen/kernel"], before[0])
    assert not np.array_equal(saved["model/free/kernel"], before[2])
    assert saved["model/bounded/kernel"].min() == 0
    assert support.scores(weights="run", data=photos)["loss"] == pytest.approx(result["loss"], 1e-3)


def test_a_layers_own_loss_counts_once_on_any_replicas(photos):
    for replicas in (1, 2):
        settings = {"optimizer": "sgd", "learning_rate": 0.01, "warmup": 0, "steps": 1}
        run = f"run{replicas}"
        trainer.train(
            support.config(
                data=photos, model=CUSTOM, cpu_replicas=replicas, model_dir=run, **settings
            )
        )
        assert arrays(run)["model/pull/level"] == pytest.approx(0.06)
        assert support.lines(f"{run}/metrics.jsonl")[0]["loss"] > 9


def test_opening_a_run_never_imports_what_it_names(photos, monkeypatch):
    source = Path(keras_models.__file__).read_text()
    Path("mine.py").write_text(f"{source}\nopen('imported', 'w').close()\n")
    monkeypatch.syspath_prepend(Path.cwd())
    results = {
        name: trainer.train(support.config(data=photos, model=f"mine:{name}", model_dir=name))
        for name in ("stock", "custom")
    }
    Path("imported").unlink()
    del sys.modules["mine"]
    assert support.scores(weights="stock", data=photos)["top1"] == results["stock"]["top1"]
    trainer.train(support.config(data=photos, model=None, weights="stock", model_dir="more"))
    with pytest.raises(InputError, match=r"custom layers.*--model=MODULE:FUNCTION"):
        support.scores(weights="custom", data=photos)
    with pytest.raises(InputError, match="model was mine:custom"):
        trainer.train(support.config(data=photos, model=None, model_dir="custom"))
    assert not Path("imported").exists()
    scores = support.scores(weights="custom", data=photos, model="mine.py:custom")
    assert scores["loss"] == pytest.approx(results["custom"]["loss"], 1e-3)
    assert trainer.load("custom", model=keras_models.custom).evaluate(photos) == scores
    support.printed(export, weights="custom", model=CUSTOM, output="custom.onnx")


def test_a_keras_file_is_scored_and_fine_tuned(photos, stop_at):
    pixels = np.random.default_rng(0).integers(0, 256, (4, 16, 16, 3), np.uint8)
    (norm := keras.layers.Normalization()).adapt(pixels)
    body = keras_models.stock((16, 16, 3), 5)
    model = keras.Sequential([keras.Input((16, 16, 3)), norm, body, keras.layers.Softmax()])
    model.save("theirs.keras")
    found = trainer.load("theirs.keras").keras_model(pixels)
    assert np.allclose(found, model(pixels.astype("float32")), atol=1e-5)

    settings = {"data": photos, "model": None, "weights": "theirs.keras"}
    unbroken = trainer.train(support.config(model_dir="unbroken", **settings))
    stop_at(3, support.config(**settings))
    Path("theirs.keras").unlink()
    assert trainer.train(support.config(**settings))["weights_sha256"] == unbroken["weights_sha256"]
    assert np.array_equal(arrays()["model/frozen/kernel"], body.get_weights()[0])
    assert support.scores(weights="run", data=photos)["loss"] == pytest.approx(
        unbroken["loss"], 1e-3
    )


def test_our_own_keras_export_opens_as_weights(trained_run, photos):
    support.printed(export, weights=trained_run, output="m.keras")
    ours, again = (support.scores(weights=x, data=photos) for x in (trained_run, "m.keras"))
    assert again["loss"] == pytest.approx(ours["loss"], 1e-3)


def test_a_keras_file_with_code_in_it_is_refused():
    keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda x: x)]).save("code.keras")
    Path("junk.keras").write_text("junk")
    for name, message in (("code.keras", "custom layers"), ("junk.keras", "damaged")):
        with pytest.raises(InputError, match=message):
            trainer.load(name)


@pytest.mark.parametrize("name", ["MobileNet", "ResNet50", "DenseNet121"])
def test_an_application_has_its_own_preprocessing(name):
    own = Preprocessing(
        image_size=32,
        channels=3,
        center_crop=0,
        mean=(127.5,),
        std=(127.5,),
        interpolation="bilinear",
    )
    *first, application = foreign.build(
        KerasNetwork(f"keras:{name}"), None, own, 4
    ).inner.operations
    pixels = np.random.default_rng(0).uniform(0, 255, (2, 32, 32, 3)).astype("float32")
    x = pixels / 127.5 - 1
    for operation in first[1:]:
        x = operation(x)
    module = sys.modules[getattr(keras.applications, name).__module__]
    assert np.allclose(x, module.preprocess_input(pixels.copy()), atol=1e-3)
    assert application.output_shape == (None, 4)


def test_an_application_trains_on_small_grey_images_and_is_served():
    x, y = support.fashion(10)
    config = trainer.Config(model="keras:mobilenet", steps=2, model_dir="run", histogram_freq=0)
    result, model = trainer.train(config, (x, y)), trainer.load("run")
    assert model.evaluate((x, y))["loss"] == pytest.approx(result["loss"], 1e-3)
    assert model.keras_model.input_shape == (None, 32, 32, 3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"shallow_until": 0.5}, "shallow_until needs one of this package's own"),
        ({"stochastic_depth": 0.1}, "stochastic_depth needs"),
        ({"sync_bn": True}, "sync_bn needs"),
        ({"model": "keras:EfficientNetV2B9"}, "Did you mean EfficientNetV2B"),
        ({"model": "nowhere:model"}, "Cannot import nowhere"),
        ({"model": "tests.keras_models:nothing"}, "has no function nothing"),
        ({"model": "tests.keras_models:too_wide"}, "3 values an image"),
        ({"model": "stored"}, "pass those"),
    ],
)
def test_refusals(photos, settings, message):
    with pytest.raises(InputError, match=message):
        trainer.train(support.config(**{"data": photos, "model": STOCK} | settings))


def test_our_methods_are_left_out_of_a_default_recipe():
    settings = support.resolved(images=5000, model=STOCK, defaults="fast")
    assert (settings.schedule.shallow_until, settings.schedule.start_size) == (0, 1)
    assert settings.optimizer.optimizer == "muon"


def test_two_workers_train_and_resume_a_keras_model(photos):
    settings = {"model": STOCK, "steps": 150, "eval_freq": 5, "log_steps": 5}
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)
    processes = workers.start(photos, **settings)
    workers.advance(processes, 1)
    processes[0].terminate()
    workers.finish(processes, 75)
    workers.finish(workers.start(photos, **settings), 0)
    assert workers.result() == workers.result("unbroken")
