"""`--best_metric`, `--patience`, and training a finished run further."""

from pathlib import Path

import pytest
import yaml

import trainer
from pipeline.errors import InputError
from tests import support, workers
from trainer.runs import checkpoint

RESTLESS = {"steps": 400, "learning_rate": 0.3, "schedule": "constant", "eval_freq": 1}


@pytest.mark.parametrize("more", [{}, {"best_metric": "loss", "ema_decay": 0.5}])
def test_patience_ends_with_the_best_weights_also_after_a_stop(photos, stop_at, more):
    settings = RESTLESS | more | {"data": photos, "patience": 3}
    result = trainer.train(support.config(model_dir="unbroken", **settings))
    lines = support.lines("unbroken/validation.jsonl")
    best = min(lines, key=lambda x: (0 if more else -x["top1"], x["loss"]))
    assert best == lines[-4] and result.items() >= best.items()
    assert result["stopped_at"] == lines[-1]["step"] < 400
    kept = checkpoint.read(Path("unbroken/checkpoints/best.npz"))
    assert checkpoint.weights_sha256(kept.arrays) == result["weights_sha256"]
    assert support.scores(weights="unbroken", data=photos)["loss"] == pytest.approx(
        best["loss"], 1e-3
    )

    stop_at(lines[-2]["step"] + 1, support.config(**settings))
    for _ in range(2):  # The second time, as if it was killed just before writing its result.
        again = trainer.train(support.config(**settings))
        assert again | {"train_seconds": 0} == result | {"train_seconds": 0}
        assert support.lines("run/validation.jsonl") == lines
        Path("run/result.json").unlink()


def test_all_workers_run_out_of_patience_together(photos):
    lines = workers.finish(workers.start(photos, patience=2, **RESTLESS), 0)
    result = workers.result()
    assert result["step"] < result["stopped_at"] < 400
    assert all(f"top-1 {result['top1']:.2%}" in line for line in lines)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"patience": 2, "eval_freq": 0}, "eval_freq must be at least 1"),
        ({"patience": 2, "eval_freq": 1, "holdout": 0}, "the data has none"),
        ({"best_metric": "roc_auc"}, "With 3 classes.*balanced_accuracy"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(InputError, match=message):
        trainer.train(support.config(**settings), support.fashion(10))


def test_patience_leaves_out_growth_that_a_stop_would_cut_short():
    schedule = support.resolved(images=5000, patience=3).schedule
    assert (schedule.start_size, schedule.shallow_until) == (1, 0)


def test_going_further_keeps_the_recipe_at_a_tenth_of_the_rate(photos, stop_at):
    settings = {"optimizer": "muon", "learning_rate": 0.05, "label_smoothing": 0.2, "steps": 60}
    first = trainer.train(
        support.config(data=photos, model_dir="first", min_crop_area=0.6, **settings)
    )
    config = trainer.Config(data=photos, weights="first", epochs=3, model_dir="second")
    stop_at(2, config)
    trainer.train(config)
    trainer.train(trainer.Config(data=photos, weights="second", steps=1, model_dir="third"))
    for run in ("second", "third"):
        own = yaml.safe_load(Path(run, "config.yaml").read_text())
        names = "defaults", "optimizer", "learning_rate", "label_smoothing", "batch_size"
        assert [own[x] for x in names] == ["further", "muon", pytest.approx(0.005), 0.2, 8]
    assert all(x["loss"] < 1.2 * first["loss"] for x in support.lines("second/validation.jsonl"))
