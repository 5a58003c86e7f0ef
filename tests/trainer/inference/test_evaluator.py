import numpy as np
import pytest

from benchmarks import ours
from tests import support


@pytest.mark.parametrize(("batch_size", "replicas"), [(1, 1), (7, 1), (6, 2), (8, 4), (64, 4)])
def test_each_image_is_scored_exactly_once(batch_size, replicas):
    x, _ = support.fashion(11)
    y = np.arange(33) % 8
    config = support.config(batch_size=batch_size, cpu_replicas=replicas, image_size=28)
    arrays = {"x_train": x, "y_train": y, "x_val": x[:29], "y_val": y[:29]}
    run, _ = ours.assemble(config, arrays)
    logits = run.step.model(
        (x[:29, ..., None] - np.array(run.settings.preprocessing.mean))
        / run.settings.preprocessing.std
    ).numpy()
    hits = np.argsort(-logits) == y[:29, None]
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(29), y[:29]]
    expected = {
        "examples": 29,
        "loss": losses.mean(),
        "top1": hits[:, 0].mean(),
        "top5": hits[:, :5].sum() / 29,
    }
    found = run.evaluator()
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-5)
