import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import trainer
from pipeline.errors import Diverged, InputError
from tests import support
from trainer.runs import checkpoint


def test_a_run_learns_and_leaves_its_files(photos):
    config = support.config(
        data=photos,
        epochs=20,
        steps=None,
        learning_rate=0.05,
        min_crop_area=0.6,
        log_steps=40,
        eval_freq=5,
    )
    result = trainer.train(config)
    assert result == json.loads(Path("run/result.json").read_text())
    assert result["top1"] > 0.8
    counts = ("step", "examples", "train_examples", "parameters", "skipped", "top5")
    assert [result[key] for key in counts] == [150, 21, 60, 5147, [], 1]
    lines = support.lines("run/metrics.jsonl")
    assert [line["step"] for line in lines] == [40, 80, 120, 150]
    assert lines[-1]["loss"] < lines[0]["loss"] / 2
    assert all(0 <= line["input_wait"] <= 1 < line["images_per_second"] for line in lines)

    saved = checkpoint.read(Path("run/checkpoints/step-0000000150.npz"))
    assert checkpoint.weights_sha256(saved.arrays) == result["weights_sha256"]
    assert (saved.metadata["format"], tuple(saved.metadata["classes"])) == (2, support.CLASSES)
    assert saved.metadata["preprocessing"]["image_size"] == 16
    validations = support.lines("run/validation.jsonl")
    best = checkpoint.read(Path("run/checkpoints/best.npz")).metadata["progress"]["validation"]
    assert [line["step"] for line in validations] == [38, 75, 113, 150]
    assert best == max(validations, key=lambda line: (line["top1"], -line["loss"]))

    settings = yaml.safe_load(Path("run/config.yaml").read_text())
    assert {name for name, value in settings.items() if value is None} == {
        "steps",
        *("cache_dir", "cache_limit"),
        "target_columns",
        *("validation_data", "labels", "label_pattern", "group_by", "pixel_range"),
        *("loader_workers", "accumulation_steps"),
        "join_timeout",
        "weights",
        "reference_batch",
        "base_batch_size",
        *("test_size", "best_metric", "patience"),
    }
    again = trainer.train(trainer.load_config("run/config.yaml", model_dir="again"))
    assert again["weights_sha256"] == result["weights_sha256"]


@pytest.mark.parametrize(
    "settings", [{"cpu_replicas": 2}, {"optimizer": "adamw", "precision": "float16"}]
)
def test_a_resume_is_exact(photos, stop_at, settings):
    settings = settings | {"data": photos, "steps": 20, "log_steps": 3, "eval_freq": 1}
    unbroken = trainer.train(support.config(model_dir="unbroken", **settings))
    for step in (8, 20):  # Each cuts a validation short.
        stop_at(step, support.config(**settings))
    resumed = trainer.train(support.config(**settings))
    assert resumed | {"train_seconds": 0} == unbroken | {"train_seconds": 0}
    for name in ("metrics.jsonl", "validation.jsonl"):
        logs = [
            [(x["step"], x["loss"]) for x in support.lines(f"{d}/{name}")]
            for d in ("run", "unbroken")
        ]
        assert logs[0] == logs[1]


def test_a_resume_may_change_the_replicas_and_move_the_data(photos, stop_at):
    trainer.train(support.config(data=photos, sync_bn=True, model_dir="unbroken"))
    stop_at(3, support.config(data=photos, sync_bn=True, cpu_replicas=4))
    moved = shutil.copytree(photos, "moved")
    trainer.train(support.config(data=moved, sync_bn=True, cpu_replicas=2, checkpoint_steps=2))
    losses = [[x["loss"] for x in support.lines(f"{d}/metrics.jsonl")] for d in ("run", "unbroken")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(photos, caplog):
    config = support.config(data=photos, checkpoint_steps=2)
    unbroken = trainer.train(config)
    older, newest = sorted(Path("run/checkpoints").glob("step-*"))
    data = bytearray(newest.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 400] = bytes(400)
    newest.write_bytes(data)
    Path("run/result.json").unlink()
    assert trainer.train(config)["weights_sha256"] == unbroken["weights_sha256"]
    assert f"{newest.name} is damaged" in caplog.text
    assert [line["step"] for line in support.lines("run/metrics.jsonl")] == [1, 2, 3, 4, 5, 6]

    for path in (older, newest, Path("run/result.json")):
        path.unlink() if path.suffix == ".json" else path.write_bytes(b"")
    with pytest.raises(InputError, match="Every checkpoint"):
        trainer.train(config)


@pytest.mark.parametrize("finished", [False, True])
def test_changes_are_refused_by_name_and_nothing_is_touched(photos, stop_at, finished):
    data = Path(shutil.copytree(photos, "data"))
    config = support.config(data=data, learning_rate=0.01)
    result = trainer.train(config) if finished else stop_at(2, config)
    before = support.snapshot("run")
    if finished:
        assert trainer.train(config) == result
    with pytest.raises(InputError, match=r"learning_rate was 0\.01, and is now 0\.02"):
        trainer.train(support.config(data=data, learning_rate=0.02))
    first, second = sorted(data.glob("train/Bag/*"))[:2]
    shutil.copy(first, second)
    with pytest.raises(InputError, match="other data: checksum of images and labels"):
        trainer.train(config)
    first.unlink()
    with pytest.raises(InputError, match="training examples was 60, and is now 59"):
        trainer.train(config)
    assert support.snapshot("run") == before


def test_a_folder_of_the_users_own_is_not_overwritten(photos):
    support.write(Path("run/config.yaml"), b"seed: 1  # Mine.")
    with pytest.raises(InputError, match=r"config\.yaml that no run wrote"):
        trainer.train(support.config(data=photos))


def test_divergence_keeps_only_finite_checkpoints(photos):
    config = support.config(
        data=photos, learning_rate=1e4, weight_decay=1, steps=200, checkpoint_steps=1, log_steps=100
    )
    with pytest.raises(Diverged):
        trainer.train(config)
    saved = checkpoint.Checkpoints(Path("run/checkpoints")).latest()
    assert all(np.isfinite(array).all() for array in saved.arrays.values())
    assert not Path("run/result.json").exists()


def test_regression_learns_values_of_any_scale():
    x, x_val = support.fashion(100)[0] / 255, support.fashion(20, "test")[0] / 255
    y, y_val = (2e5 + 1e5 * images.mean(axis=(1, 2)) for images in (x, x_val))
    config = trainer.load_config("regression", epochs=15, histogram_freq=0, eval_freq=0)
    result = trainer.train(config, ((x, y), (x_val, y_val)))
    assert result["examples"] == 60 and "top1" not in result
    assert result["mae"] ** 2 < result["mse"] < 0.25 * y_val.var()


def test_data_too_small_for_a_holdout_still_trains():
    result = trainer.train(support.config(), support.fashion(1))
    assert (result["examples"], result["top1"], result["train_examples"]) == (0, None, 3)
