import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from sklearn import metrics

import trainer
from pipeline.index.dataset import label_rows
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support
from trainer import export, predict
from trainer.config.settings import LossSettings
from trainer.tasks import label_scores
from trainer.tasks.multilabel import Multilabel
from trainer.tasks.task import Mix

COLOURS = ("blue", "green", "red")


def expected(truths, scores):
    return {
        "mean_average_precision": metrics.average_precision_score(truths, scores),
        "macro_f1": metrics.f1_score(truths, scores > 0.5, average="macro", zero_division=0),
        "micro_f1": metrics.f1_score(truths, scores > 0.5, average="micro", zero_division=0),
    }


@pytest.mark.parametrize("seed", range(5))
def test_scores_agree_with_scikit_learn(seed):
    random = np.random.default_rng(seed)
    truths = random.random((80, 6)) < np.linspace(0.1, 0.8, 6)
    logits = (random.normal(size=truths.shape) + truths - 0.5).round(seed)  # With ties.
    targets = label_rows([row.nonzero()[0].tolist() for row in truths])
    found = label_scores.totals(label_scores.by_label(logits, targets))
    assert found == pytest.approx(expected(truths, label_scores.sigmoid(logits)))


def test_mixed_images_have_mixed_labels():
    logits, targets = (
        tf.constant([[2.0, -1.0, 0.5], [0.0, 1.0, -3.0]]),
        tf.constant([[0, 2], [1, -1]]),
    )
    mix = Mix(tf.constant([0.75, 0.75]), targets[::-1])
    losses, _ = Multilabel(COLOURS).losses(logits, targets, mix, LossSettings(label_smoothing=0))
    labels, p = (
        np.array([[0.75, 0.25, 0.75], [0.25, 0.75, 0.25]]),
        label_scores.sigmoid(logits.numpy()),
    )
    assert losses.numpy() == pytest.approx(
        -(labels * np.log(p) + (1 - labels) * np.log(1 - p)).sum(1)
    )


def test_it_trains_resumes_scores_reports_predicts_and_exports(stop_at):
    random, lines = np.random.default_rng(0), ["file,tags,split"]
    truths = random.random((120, 3)) < 0.4
    for n, own in enumerate(truths):
        pixels = random.integers(0, 100, (16, 16, 3)) + 120 * own[::-1]
        support.write(
            Path(f"d/{n:03}.png"), support.encode(Image.fromarray(pixels.astype("u1")), "PNG")
        )
        lines.append(
            f"{n:03}.png,{'|'.join(np.array(COLOURS)[own])},{'train' if n >= 21 else 'val'}"
        )
    Path("d/labels.csv").write_text("\n".join(lines))
    config = support.config(
        data="d",
        steps=60,
        batch_size=16,
        mixup=0.2,
        cpu_replicas=2,
        crop="none",
        learning_rate=0.05,
    )
    stop_at(30, config)
    result = trainer.train(config)
    assert result["mean_average_precision"] > 0.95 and result["micro_f1"] > 0.85

    scores = support.scores(weights="run", data="d", output="d/report")
    files = [f"d/{n:03}.png" for n in range(21)]
    answers = support.predictions(*files, weights="run")
    p = np.array(
        [[x["probability"] for x in sorted(a["top"], key=lambda x: x["index"])] for a in answers]
    )
    for name, value in expected(truths[:21], p).items():
        assert scores[name] == pytest.approx(value) and result[name] == pytest.approx(value)
    assert [set(a["labels"]) for a in answers] == [set(np.array(COLOURS)[row > 0.5]) for row in p]
    row = next(
        csv.DictReader(support.printed(predict, files[0], weights="run", csv=True).splitlines())
    )
    assert row["labels"] == "|".join(answers[0]["labels"])
    by_label = csv.DictReader(
        Path("d/report/scores_by_label.csv").read_text("utf-8-sig").splitlines()
    )
    assert {x["label"]: int(x["examples"]) for x in by_label} == dict(
        zip(COLOURS, truths[:21].sum(0), strict=True)
    )
    assert not any(x.images for x in datasets.read(DataSettings(data="d")).reading.unused)

    support.printed(export, weights="run", output="m.tflite")
    served = subprocess.check_output(
        [sys.executable, "-I", support.ROOT / "tests/serve.py", "litert", "m.tflite", files[0]]
    )
    assert list(json.loads(served)[0].values()) == pytest.approx(p[0], abs=1e-4)
