import gzip
import struct
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support

X, Y = support.fashion(10)


def opened(x=X, y=Y, task="", **more):
    return datasets.open_dataset(
        DataSettings(task=task, holdout=0), {"x_train": x, "y_train": y} | more
    )


def idx(array):
    return (
        struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
        + array.astype("u1").tobytes()
    )


@pytest.mark.parametrize(
    "y", [Y, Y[:, None], Y.tolist(), Y.astype("u1"), np.eye(3)[Y], np.eye(3, dtype=bool)[Y]]
)
def test_every_form_of_class_gives_the_same_labels(y):
    dataset = opened(y=y)
    assert dataset.classes == ("0", "1", "2")
    assert dataset.train.targets.tolist() == Y.tolist()


def test_names_are_joined_by_name():
    names = np.array(support.CLASSES, object)
    dataset = opened(y=names[Y], x_test=X[-2:], y_test=names[Y[-2:]])
    assert (dataset.classes, dataset.validation.targets.tolist()) == (support.CLASSES, [2, 2])


@pytest.mark.parametrize("x", [X, X[..., None], X.astype(np.int64), list(X)])
def test_whole_pixels_become_uint8(x):
    images = opened(x).train.images
    assert images.dtype == np.uint8
    assert (images == X[..., None]).all()


def test_floats_stay_floats():
    dataset = opened(X / 255 - 3, Y + 0.5)
    assert dataset.classes == ()
    assert dataset.train.images[..., 0] == pytest.approx(X / 255 - 3)
    assert dataset.train.targets.tolist() == (Y[:, None] + 0.5).tolist()


def test_the_task_settles_whole_floats():
    assert opened(y=Y * 1.0, task="classification").outputs == 3
    assert opened(y=Y, task="regression").outputs == 1


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": Y * 1.0}, "--task=classification or --task=regression"),
        ({"y": np.full((30, 4), 0.25)}, "soft labels"),
        ({"y": Y - 1}, "label -1"),
        ({"y": Y * 10**9}, "label 1000000000"),
        ({"y": Y * 0}, "only the class '0'"),
        ({"y": Y[1:]}, "30 images, but y_train 29"),
        ({"y": Y * np.nan}, "finite numbers"),
        ({"x": X.reshape(30, -1)}, r"not uint8 \[30, 784\]"),
        ({"x": X[:, None]}, "channels come last"),
        ({"x": np.where(np.arange(30)[:, None, None] == 4, np.nan, X)}, "Image 4 of x_train"),
        ({"x_test": X}, "no array y_test"),
        ({"x_test": X, "y_test": Y + 1}, "y_test has the label 3"),
        ({"x_test": X / 255, "y_test": Y}, "x_test is float32"),
    ],
)
def test_bad_arrays_are_named(arrays, message):
    with pytest.raises(InputError, match=message):
        opened(**arrays)


@pytest.mark.parametrize(
    ("pack", "suffix", "dash"),
    [(bytes, "", "-"), (gzip.compress, ".gz", "-"), (bytes, ".gz", "-"), (bytes, "", ".")],
)
def test_idx_files(pack, suffix, dash):
    for split, rows in (("train", slice(None)), ("t10k", slice(0, None, 5))):
        support.write(Path(f"d/{split}-images{dash}idx3-ubyte{suffix}"), pack(idx(X[rows])))
        support.write(Path(f"d/{split}-labels{dash}idx1-ubyte{suffix}"), pack(idx(Y[rows])))
    dataset = datasets.read(DataSettings(data="d"))
    assert (dataset.train.images[..., 0] == X).all()
    assert dataset.validation.targets.tolist() == Y[::5].tolist()


def test_damaged_files_are_named():
    support.write(Path("d/train-images-idx3-ubyte"), idx(X)[:-9])
    with pytest.raises(InputError, match="needs a file train-labels"):
        datasets.read(DataSettings(data="d"))
    support.write(Path("d/train-labels-idx1-ubyte"), idx(Y))
    with pytest.raises(InputError, match="train-images-idx3-ubyte is damaged"):
        datasets.read(DataSettings(data="d"))
    np.savez("pickled.npz", x_train=np.array([{}]), y_train=Y)
    with pytest.raises(InputError, match=r"pickled\.npz is not a readable"):
        datasets.read(DataSettings(data="pickled.npz"))


def test_an_npz_without_validation_gets_a_holdout():
    np.savez("d.npz", x_train=X, y_train=Y)
    dataset = datasets.open_dataset(DataSettings(data="d.npz"))
    assert sorted(dataset.validation.targets) == [0, 1, 2]
    assert sorted([*dataset.train.rows, *dataset.validation.rows]) == list(range(30))


def test_the_real_mnist():
    dataset = datasets.read(DataSettings(data=str(support.shared("mnist"))))
    assert (len(dataset.train), len(dataset.validation), dataset.outputs) == (60_000, 10_000, 10)
