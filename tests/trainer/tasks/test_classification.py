import keras
import numpy as np
import pytest
import tensorflow as tf

from pipeline.images import mixing
from tests import support
from trainer.tasks import class_names
from trainer.tasks.classification import Classification
from trainer.tasks.task import Mix


@pytest.mark.parametrize("threshold", [0, 0.2])
def test_the_binary_loss_matches_keras(threshold):
    logits = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    targets, own = np.array([0, 1, 2, 2], np.int32), np.array([0.7, 0.9, 0.5, 0.5], np.float32)
    labels = np.array([[0.7, 0.3, 0], [0.1, 0.9, 0], [0, 0, 1], [0, 0, 1]]) * 0.9 + 0.1 / 3
    labels = (labels > threshold) * 1.0 if threshold else labels
    config = support.resolved(loss="binary", binary_threshold=threshold, label_smoothing=0.1).loss
    logits, targets, own = map(tf.constant, (logits, targets, own))
    mix = Mix(own, mixing.partners(targets))
    losses, _ = Classification(support.CLASSES).losses(logits, targets, mix, config)
    expected = keras.losses.binary_crossentropy(labels, logits, from_logits=True)
    assert losses.numpy() == pytest.approx(expected.numpy(), abs=1e-5)


def test_ties_and_nans_are_not_counted_as_right():
    logits = tf.constant([[0.0, 0, 0], [0, 0, 0], [np.nan] * 3])
    scores = Classification(support.CLASSES).score(logits, tf.constant([0, 2, 0]))
    assert scores["top1"].numpy().tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [
        (["b", "a"], ["a", "b", "c"], [1, 0]),
        (["Golden_Retriever", "tench, Tinca tinca"], ["n01440764", "n02099601", "x"], [1, 0]),
        (["crane"], ["n02012849", "n03126707"], [None]),
        (["0", "1"], ["cat", "dog"], [None, None]),
        (["007"], ["3", "7"], [1]),
        (["0", "1"], ["cat", "dog", "owl"], [None, None]),
        (["1", "2"], ["0", "1"], [1, None]),
        (["cat", "owl"], ["cat", "dog"], [0, None]),
        (["oak, old"], ["oak, young", "elm"], [None]),
    ],
)
def test_classes_are_matched_by_name(theirs, ours, expected):
    assert class_names.match(theirs, ours) == expected
