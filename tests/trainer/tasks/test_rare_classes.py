import csv

import numpy as np
import pytest
from sklearn import metrics

import trainer
from pipeline.errors import InputError
from pipeline.index.dataset import ArraySplit
from pipeline.loading.balance import Balance
from tests import support
from trainer.tasks import class_scores
from trainer.tasks.known import summary


@pytest.mark.filterwarnings("ignore:y_pred contains classes", "ignore:A single label")
@pytest.mark.parametrize("seed", range(20))
def test_scores_are_scikit_learns(seed):
    rng = np.random.default_rng(seed)
    classes, count = rng.integers(2, 9), rng.integers(2, 60)
    truths, guesses = (rng.choice(classes, count, p=rng.dirichlet([0.5] * classes)) for _ in "ab")
    own = class_scores.by_class(truths, guesses, classes)
    totals = class_scores.totals(own, list("abcdefgh"))
    assert totals["balanced_accuracy"] == pytest.approx(
        metrics.balanced_accuracy_score(truths, guesses)
    )
    assert totals["macro_f1"] == pytest.approx(metrics.f1_score(truths, guesses, average="macro"))
    theirs = metrics.precision_recall_fscore_support(
        truths, guesses, labels=range(classes), average=None, zero_division=0
    )
    assert np.allclose([own.precision, own.recall, own.f1, own.examples], theirs)
    scores, is_own = rng.integers(0, 5, count), np.arange(count) % 3 == 0
    assert class_scores.roc_auc(scores, is_own) == pytest.approx(
        metrics.roc_auc_score(is_own, scores)
    )
    assert class_scores.roc_auc(scores, is_own | True) is None


def test_a_rare_class_is_named_when_it_fails_and_learned_with_balance():
    (x, y), (x_val, y_val) = support.fashion(200), support.fashion(30, "test")
    kept, scored = np.r_[0:3, 200:400], y_val < 2
    names = np.array(support.CLASSES)
    data, validation = (x[kept], names[y[kept]]), (x_val[scored], names[y_val[scored]])
    plain, balanced = (
        trainer.train(support.config(steps=40, balance=n, model_dir=f"run{n}"), data, validation)
        for n in (0, 1)
    )
    assert "the class Bag has a recall of only" in summary(plain)
    assert "recall" not in summary(balanced)
    assert balanced["balanced_accuracy"] > plain["balanced_accuracy"] + 0.2

    model = trainer.load("run1")
    second = [
        next(c["probability"] for c in x["top"] if c["index"]) for x in model.predict(validation[0])
    ]
    truths, guesses = y_val[scored], np.greater(second, 0.5)
    scores = model.evaluate(validation, output="report")
    assert scores["roc_auc"] == pytest.approx(metrics.roc_auc_score(truths, second))
    assert scores["macro_f1"] == balanced["macro_f1"]
    with open("report/accuracy_by_class.csv", encoding="utf-8-sig") as file:
        row = next(row for row in csv.DictReader(file) if row["class"] == "Sneaker")
    theirs = metrics.precision_recall_fscore_support(truths, guesses, average="binary")[:3]
    assert [float(row[x]) for x in ("precision", "recall", "f1")] == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("strength", [0.3, 0.5, 1])
def test_each_class_gets_its_due_share_of_an_epoch(strength):
    rng, counts = np.random.default_rng(0), np.array([900, 90, 10])
    y = rng.permutation(np.repeat(np.arange(3), counts))
    balance = Balance(ArraySplit.of(np.zeros((1000, 1, 1, 1), np.uint8), y), 0, strength)
    shown = np.concatenate([balance.stand_ins(epoch, np.arange(1000)) for epoch in range(40)])
    due = counts ** (1.0 - strength)
    assert np.bincount(y[shown]) / len(shown) == pytest.approx(due / due.sum(), abs=0.01)
    assert len(set(shown)) > 990


@pytest.mark.parametrize("shuffle", ["global", "blocks"])
def test_a_balanced_run_resumes_exactly(photos, stop_at, shuffle):
    settings = {"data": photos, "balance": 0.7, "steps": 12, "shuffle": shuffle}
    unbroken = trainer.train(support.config(model_dir="unbroken", **settings))
    stop_at(5, support.config(loader_workers=1, **settings))
    assert trainer.train(support.config(**settings))["weights_sha256"] == unbroken["weights_sha256"]


def test_values_cannot_be_balanced():
    x, y = support.fashion(4)
    with pytest.raises(InputError, match="is for classes"):
        trainer.train(support.config(balance=1), (x, y + 0.5))
