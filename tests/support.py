"""Real images, a tiny network and real processes, for all tests."""

import contextlib
import functools
import io
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import trainer
from pipeline.index.dataset import ArraySplit, Dataset
from pipeline.runtime import schema
from pipeline.storage import store
from trainer import evaluate, predict
from trainer.config.hardware import Hardware
from trainer.config.networks import Network, Stage, Stem
from trainer.config.settings import GROUPS
from trainer.training.request import Request

ROOT = Path(__file__).parent.parent
SERVERS = ROOT / ".servers"  # From `make servers`.
CLASSES = ("Bag", "Sneaker", "Trouser")
TINY = Network(Stem(3, 8, 2, max_pool=False), (Stage(1, 8, 1), Stage(1, 16, 2)))
DEEPER = Network(TINY.stem, (Stage(2, 8, 1), Stage(2, 16, 2)))
# Every method that has a state or random numbers of its own.
METHODS = {"optimizer": "muon", "ema_decay": 0.9, "stochastic_depth": 0.3, "repeats": 2}
METHODS |= {"loss": "binary", "mixup": 0.4, "shallow_until": 0.4, "test_size": 64}
METHODS |= {"image_size": 48, "start_size": 0.6, "resize_at": 0.4}
TINY_YAML = "stem: {kernel: 3, width: 8, max_pool: false}\nstages: [[1, 8, 1], [1, 16, 2]]\n"


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return path


@functools.cache
def fashion(count, split="train"):
    """`count` grey images of each of CLASSES from the built-in sample, and their indices."""
    with np.load(ROOT / "pipeline/sample/fashion_mnist.npz") as file:
        images, names = file[f"x_{split}"], file[f"y_{split}"]
    x = np.concatenate([images[names == name][:count] for name in CLASSES])
    return x, np.repeat(np.arange(len(CLASSES)), count)


def encode(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@functools.cache
def examples(count, split="train"):
    """(stem of a file name, class name, JPEG) for images enlarged to the sizes of small photos."""
    found = []
    for number, (pixels, label) in enumerate(zip(*fashion(count, split), strict=True)):
        image = Image.fromarray(pixels).resize((96 + number % 40, 130 - number % 30))
        image = ImageOps.colorize(image, (20, 40, 90), (250, 200, 60))
        found.append((f"{split}_{number:04}", CLASSES[label], encode(image, quality=92)))
    return found


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def write_folders(root, labelled):
    for stem, label, data in labelled:
        write(root / label / f"{stem}.jpg", data)
    return root


def config(**settings):
    """A run of the tiny network that takes a moment."""
    usual = {"model": TINY, "image_size": 16, "batch_size": 8, "steps": 6, "model_dir": "run"}
    usual |= {"log_steps": 1, "histogram_freq": 0, "eval_freq": 0}
    usual |= {"defaults": "classic", "sync_bn": False}
    return trainer.load_config(**(usual | settings))


def resolved(recipe=None, images=60, hardware=None, earlier=None, **given):
    """The Settings of a run on so many tiny images. `earlier` are those of a run to resume."""
    x, y = fashion(2)
    split = ArraySplit.of(x[:, :4, :4, None], y)
    dataset = Dataset(CLASSES, split.take(np.arange(images) % 6), split, {})
    request = Request(schema.check(GROUPS, schema.plain(trainer.load_config(recipe, **given))))
    record = earlier and {"format": 2, "settings": earlier.plain()}
    return request.settings(dataset, hardware or Hardware(), record)


def after_each_step(monkeypatch, action):
    """Calls `action` with the run's view where histograms would be written."""

    def on_step(self, run):
        action(run)

    monkeypatch.setattr("trainer.callbacks.tensorboard.TensorBoard.on_step", on_step)


def printed(module, *arguments, **flags):
    """Runs a command's `main` in this process, and returns its standard output."""
    given = {name: value if value is True else str(value) for name, value in flags.items()}
    with contextlib.redirect_stdout(io.StringIO()) as output:
        module.main(given | ({"arguments": list(map(str, arguments))} if arguments else {}))
    return output.getvalue()


def predictions(*paths, **flags):
    return list(map(json.loads, printed(predict, *paths, json=True, **flags).splitlines()))


def scores(**flags):
    return json.loads(printed(evaluate, json=True, **flags))


def lines(path):
    text = Path(path).read_text() if Path(path).exists() else ""
    return [json.loads(line) for line in text.splitlines(True) if line.endswith("\n")]


def start(module, *flags, env=None, **options):
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return subprocess.Popen(
        [sys.executable, "-m", module, *map(str, flags)], env=variables, **options
    )


def finish(process, timeout=240):
    try:
        output = process.communicate(timeout=timeout)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *output)


def command(module, *flags, **options):
    return finish(start(module, *flags, **options))


def tiny_flags(data, **settings):
    Path("tiny.yaml").write_text(TINY_YAML)
    usual = {"data": data, "model": "tiny.yaml", "image_size": 16, "batch_size": 8, "steps": 6}
    usual |= {"model_dir": "run", "log_steps": 1, "histogram_freq": 0, "eval_freq": 0}
    usual |= {"defaults": "classic", "sync_bn": False}
    return [f"--{name}={value}" for name, value in (usual | settings).items()]


def wait_for(condition, *processes, timeout=180, pause=0.005):
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def copy_weights(ours, stock):
    """From our model to the same network in `benchmarks.peers.keras_fit`."""
    named = {weight.path.replace(".", "/"): weight for weight in stock.weights}
    assert len(named) == len(ours.weights)
    for weight in ours.weights:
        named[weight.path.removeprefix("model/")].assign(weight.numpy())


def content(split):
    """The (target, encoded image) pairs of a split, in no particular order."""
    return sorted((split.targets[n].tolist(), split.read(n)) for n in range(len(split)))


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def upload(folder, url="gs://bucket/data"):
    remote = store.open_store(url)
    for path in snapshot(folder):
        remote.upload(path, str(path.relative_to(folder)))
    return remote
