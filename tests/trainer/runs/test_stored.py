"""What a release stored must open in every later one. `stored/README.md` says how it was made."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import ANY

import pytest

import trainer
from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.sources import datasets, prepared
from pipeline.sources.settings import DataSettings
from tests import support
from trainer import evaluate
from trainer.inference import exporting
from trainer.weights import opening

STORED = support.ROOT / "tests" / "stored"
USUAL = {"data": "images", "holdout": 0.25, "steps": 6, "histogram_freq": 0, "eval_freq": 0}
RUNS_OF_0_2 = {
    "rate": USUAL | {"model": support.TINY, "learning_rate": 0.05},
    "imagenet": USUAL | {"recipe": "imagenet", "model": support.TINY, "image_size": 8, "steps": 40},
    "joined": USUAL | {"model": support.DEEPER, "shallow_until": 0.34},
}


@pytest.fixture
def unbroken():
    """Copies what release 0.2 stored into the working folder, and gives its results."""
    shutil.copytree(STORED / "release-0.2", ".", dirs_exist_ok=True)
    return json.loads(Path("unbroken.json").read_text())


def test_a_format_1_run_resumes_under_the_command_that_began_it():
    shutil.copytree(STORED / "run-1", "run")
    config = trainer.Config(data="sample", model=support.TINY, steps=6, model_dir="run")
    with pytest.raises(InputError, match=r"ema_decay was 0\.0, and is now 0\.9"):
        trainer.train(replace(config, ema_decay=0.9))
    unbroken = json.loads((STORED / "run-1-unbroken.json").read_text())
    assert trainer.train(config)["loss"] == pytest.approx(unbroken["loss"], rel=1e-4)


def test_a_format_1_checkpoint_scores_what_it_scored():
    flags = {"weights": STORED / "checkpoint-1.npz", "data": "sample", "json": True}
    unbroken = json.loads((STORED / "run-1-unbroken.json").read_text())
    assert json.loads(support.printed(evaluate, **flags))["loss"] == pytest.approx(
        unbroken["loss"], rel=1e-4
    )


@pytest.mark.parametrize("name", RUNS_OF_0_2)
def test_a_run_of_0_2_goes_on_as_it_began(unbroken, stop_at, name):
    config = trainer.load_config(model_dir=name, **RUNS_OF_0_2[name])
    stop_at(4, config)  # So it also resumes from what this release has written over it.
    result = trainer.train(config)
    assert result["loss"] == pytest.approx(unbroken[name]["loss"], rel=1e-3)
    assert (result["examples"], trainer.train(config)) == (6, result)


def test_a_run_of_0_2_is_not_scored_on_its_training_images(unbroken):
    # Two of the six that it held out are copies of training images.
    assert support.scores(weights="rate", data="images")["examples"] == 4
    further = support.config(data="images", weights="rate", image_size=14)
    assert trainer.train(further)["examples"] == 4
    Path("images/Bag/00.png").rename("images/Bag/99.png")
    with pytest.raises(InputError, match="trained on all 24"):
        support.scores(weights="rate", data="images")
    assert support.scores(weights="rate", data="images", split="all")["examples"] == 24


def test_data_that_0_2_began_to_prepare_keeps_its_holdout(unbroken):
    settings = {"data": "images", "output": "half-prepared", "holdout": 0.25, "shard_size": 6}
    for _ in range(2):
        prepared.prepare(prepared.PrepareSettings(**settings))
    dataset = datasets.read(DataSettings(data="half-prepared"))
    held_out = [dataset.validation.name(n).split("/", 1)[1] for n in range(6)]
    assert (len(dataset.train), sorted(held_out)) == (18, unbroken["held_out"])


def test_format_1_prepared_data_opens():
    dataset = datasets.read(DataSettings(data=str(STORED / "prepared-1")))
    assert (dataset.classes, len(dataset.train), len(dataset.validation)) == (support.CLASSES, 6, 3)
    assert sorted(dataset.train.targets) == [0, 0, 1, 1, 2, 2]
    assert all(min(decode.decode(dataset.train.read(n)).shape[:2]) == 16 for n in range(6))
    result = trainer.train(support.config(data=STORED / "prepared-1"))
    assert (
        result["examples"] == support.scores(weights="run", data=STORED / "prepared-1")["examples"]
    )


def test_what_was_stored_at_format_2_opens(unbroken):
    shutil.copytree(STORED / "format-2", "two")
    result = trainer.train(trainer.load_config(model_dir="two/run", model=support.TINY, **USUAL))
    assert result["loss"] == pytest.approx(
        json.loads(Path("two/unbroken.json").read_text())["loss"], rel=1e-3
    )
    assert support.scores(weights="two/run", data="two/prepared")["examples"] == result["examples"]
    before = json.loads(Path("two/model.keras.json").read_text())
    now = exporting.describe(opening.load("two/run", DataSettings()))
    assert now == before | {
        "resize": before["resize"] | {"pixel_range": None, "cover": ANY, "rule": ANY}
    }
