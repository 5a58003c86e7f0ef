"""What only a program can do: its own loss, augmentation, callbacks and datasets, and `load`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from pipeline.errors import InputError
from tests import support
from tests.bucket import free_port


def losses(run="run"):
    return [line["loss"] for line in support.lines(f"{run}/metrics.jsonl")]


@pytest.mark.parametrize(
    "loss",
    [
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        keras.losses.CategoricalCrossentropy(from_logits=True),
        lambda y, logits: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)),
    ],
)
def test_the_usual_loss_as_the_users_own_trains_alike(loss):
    data, settings = support.fashion(10), {"cpu_replicas": 2}
    trainer.train(support.config(model_dir="usual", **settings), data)
    trainer.train(support.config(**settings), data, loss=loss)
    assert losses() == pytest.approx(losses("usual"), 1e-4)


def test_a_loss_sees_values_in_their_own_units():
    x, y = support.fashion(10)
    trainer.train(support.config(steps=1), (x, 1000.0 + y / 3), loss=lambda y, guess: y + 0 * guess)
    assert 1000 <= losses()[0] <= 1001


def brighter(images, seed):
    return images + tf.random.stateless_uniform([images.shape[0], 1, 1, 1], seed, 0, 50)


@pytest.mark.parametrize("kind", ["function", "layers"])
def test_an_augmentation_acts_and_resumes_exactly(kind):
    layers = keras.Sequential([keras.layers.RandomRotation(0.2), keras.layers.RandomContrast(0.3)])
    data, augment = support.fashion(10), brighter if kind == "function" else layers

    class Crash(trainer.Callback):
        def on_step(self, run):
            assert run.step < 4, "crashed"

    def train(folder, **more):
        config = support.config(model_dir=folder, cpu_replicas=2, checkpoint_steps=1, mixup=0.2)
        return trainer.train(config, data, **more)["weights_sha256"]

    unbroken = train("unbroken", augment=augment)
    assert unbroken != train("plain")
    with pytest.raises(AssertionError, match="crashed"):
        train("run", augment=augment, callbacks=[Crash()])
    with pytest.raises(InputError, match="begun with augment="):
        train("run")
    assert train("run", augment=augment) == unbroken


def test_callbacks_see_every_step_and_the_end():
    heard = []

    class Listener(trainer.Callback):
        def on_step(self, run):
            heard.append(run.step)

        def on_end(self, run):
            heard.append(run.scores["examples"])

    config = support.config(steps=30, log_steps=30, cpu_replicas=2)
    trainer.train(config, support.fashion(10), callbacks=[Listener()])
    assert heard == [*range(1, 31), 3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"loss": "mse"}, "loss= takes a function"),
        ({"loss": keras.losses.SparseCategoricalCrossentropy()}, "from_logits=True"),
        ({"callbacks": [keras.callbacks.EarlyStopping()]}, "trainer.Callback"),
        ({"augment": lambda images: images[:, :4]}, "same shape"),
        ({"augment": lambda images: images.numpy()}, "operations of TensorFlow"),
        ({"data": tf.data.Dataset.from_tensor_slices(support.fashion(2)).repeat()}, "never ends"),
        ({"data": tf.data.Dataset.from_tensor_slices(support.fashion(2)[0])}, "image, target"),
        ({"data": tf.data.Dataset.from_tensor_slices(support.fashion(2)).take(0)}, "is empty"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        trainer.train(support.config(), **{"data": support.fashion(4)} | arguments)


def test_a_dataset_gives_one_run_however_it_is_batched_or_shuffled():
    x, y = support.fashion(10)
    reads = []

    def examples():
        reads.append(1)
        yield from zip(x, y, strict=True)

    signature = tf.TensorSpec((28, 28), tf.uint8), tf.TensorSpec((), tf.int64)
    plain = tf.data.Dataset.from_generator(examples, output_signature=signature)
    forms = [
        plain,
        plain.shuffle(30).batch(7),
        plain.map(lambda x, y: {"image": x[..., None], "label": y}),
    ]
    results = [
        trainer.train(support.config(model_dir=f"run{n}", loader_workers=n), form)
        for n, form in enumerate(forms)
    ]
    assert len({result["weights_sha256"] for result in results}) == 1
    assert (len(reads), results[0]["train_examples"]) == (3, 27)
    assert not [
        x for x in Path(os.environ["XDG_CACHE_HOME"]).rglob("*") if x.is_file() and x.stat().st_size
    ]


@pytest.mark.parametrize("form", ["keras", "encoded", "any size", "floats of any size"])
def test_a_dataset_of_photos_keeps_its_labels(photos, form):
    def dataset(split):
        if form == "keras":
            return keras.utils.image_dataset_from_directory(
                photos / split, image_size=(32, 32), verbose=False
            )
        paths = sorted(photos.glob(f"{split}/*/*"))
        pairs = [path.read_bytes() for path in paths], [path.parent.name for path in paths]
        found = tf.data.Dataset.from_tensor_slices(pairs)
        found = found if form == "encoded" else found.map(lambda x, y: (tf.io.decode_jpeg(x, 3), y))
        return found.map(lambda x, y: (x / 255, y)) if form.startswith("floats") else found

    config = support.config(steps=60, learning_rate=0.05, crop="none", loader_workers=1)
    result, model = trainer.train(config, dataset("train"), dataset("val")), trainer.load("run")
    assert (result["examples"], model.classes) == (21, list(support.CLASSES))
    assert result["top1"] > 0.8 and model.evaluate(photos / "val")["top1"] > 0.8
    assert model.evaluate(dataset("val"))["loss"] == pytest.approx(result["loss"], 1e-3)


def test_load_predicts_paths_pillow_images_and_arrays_alike(trained_run, photos):
    model, paths = trainer.load(trained_run), sorted(photos.glob("val/*/*"))[::7]
    expected = support.predictions(*paths, weights=trained_run)
    images = [Image.open(path) for path in paths]
    arrays = list(map(np.asarray, images))

    def probabilities(records):
        return [x["probability"] for record in records for x in record["top"]]

    for given in (paths, images, arrays, [x / 255 for x in arrays], [paths[0], *arrays[1:]]):
        assert probabilities(model.predict(given)) == pytest.approx(
            probabilities(expected), abs=0.01
        )
    assert model.predict(str(paths[0]), top=1)[0]["file"] == str(paths[0])
    assert [len(model.predict(x)) for x in (photos / "val", images[0], arrays[0], [])] == [
        21,
        1,
        1,
        0,
    ]
    batch = np.stack([x[:90, :90] for x in arrays])
    assert len(model.predict(batch)) == len(model.predict(batch[..., 0])) == 3
    assert model.evaluate(photos) == support.scores(weights=trained_run, data=photos)
    assert model.keras_model(batch[:, :16, :16]).shape == (3, 3)
    Path("broken.jpg").write_text("no image")
    for given, message in (
        ("broken.jpg", "Cannot read"),
        ("absent", "no image"),
        (3, "takes paths"),
        (arrays[0] - 128.0, "floats"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(given)


PROGRAM = """
import os, threading, time
import tensorflow as tf
import trainer
from pipeline.errors import Failure
from tests import keras_models, support

mine, data = tf.Variable(2.0), support.fashion(10)
model = keras_models.stock((16, 16, 1), 3)

def attempt(folder, callbacks=(), **settings):
    try:
        config = support.config(model_dir=folder, **settings)
        print(trainer.train(config, data, model=model, callbacks=callbacks)["step"], flush=True)
    except Failure as failure:
        print(type(failure).__name__, failure, flush=True)

def at_step_3(action):
    class Acting(trainer.Callback):
        def on_step(self, run):
            if run.step == 3:
                action()
    return [Acting()]
"""


def program(text, **variables):
    env = os.environ | {"PYTHONPATH": str(support.ROOT)} | variables
    code = f"{PROGRAM}\n{text}\nprint(float(mine * 2), model(tf.zeros([2, 16, 16, 1])).shape[1])"
    pipe = subprocess.PIPE
    return subprocess.Popen(
        [sys.executable, "-c", code], env=env, stdout=pipe, stderr=pipe, text=True
    )


def printed(process):
    done = support.finish(process, 120)
    assert done.returncode == 0, (done.stdout, done.stderr)
    *lines, last = done.stdout.splitlines()
    assert last == "4.0 3"
    return lines


def test_runs_follow_each_other_and_nothing_ends_the_program():
    first, second, hung, interrupted, resumed = printed(
        program("""
attempt("first", cpu_replicas=2)
attempt("second", cpu_replicas=4)
attempt("third", at_step_3(lambda: time.sleep(600)), hang_timeout=2)
attempt("third", at_step_3(lambda: [os.kill(os.getpid(), 2) for _ in "ab"]))
attempt("third")
""")
    )
    assert first == second == resumed == "6"
    assert hung.startswith("Stopped No progress") and "without saving" in interrupted


@pytest.mark.parametrize("lost", [0, 1])
def test_workers_run_twice_and_one_outlives_the_loss_of_the_other(lost):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(2)]}
    text = f"""
attempt("first")
attempt("second", steps=8)
attempt("second", steps=8)
found = trainer.load("first", model=model).evaluate(data)["loss"]
assert abs(found - support.lines("first/validation.jsonl")[-1]["loss"]) < 1e-4
if os.environ["INDEX"] == "{lost}":
    threading.Timer(8, os._exit, [0]).start()
attempt("third", steps=10**6, log_steps=1000)
time.sleep(15)
"""
    processes = [
        program(
            text,
            INDEX=str(n),
            TF_CONFIG=json.dumps({"cluster": cluster, "task": {"type": "worker", "index": n}}),
        )
        for n in range(2)
    ]
    try:
        *finished, stopped = printed(processes[1 - lost])
    finally:
        support.finish(processes[lost], 5)
    assert finished == ["6", "8", "8"] and stopped.startswith("Stopped Lost")
