import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support
from tests.collection import picture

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


COLOUR = np.stack([np.asarray(picture(n).resize((32, 32))) for n in range(30)])


def read(path="d", **settings):
    return datasets.read(DataSettings(data=path, **settings))


@pytest.mark.parametrize("names", ["{}_images {}_labels", "X_{} Y_{}", "{}X {}Y"])
def test_other_usual_names_of_arrays(names):
    arrays = {}
    for split, count in (("train", 30), ("validation", 20), ("test", 10)):
        arrays |= dict(
            zip(names.format(split, split).split(), (X[:count], Y[:count, None]), strict=True)
        )
    np.savez("d.npz", **arrays)
    for name, array in arrays.items():
        Path("d").mkdir(exist_ok=True)
        np.save(f"d/{name}.npy", array)
    for dataset in (read("d.npz"), read()):
        assert (len(dataset.train), len(dataset.validation), dataset.reading.unused[0].images) == (
            30,
            20,
            10,
        )


@pytest.mark.parametrize("coarse", [b"", b"\1"])
def test_binary_batches(coarse):
    for name, rows in (
        ("data_batch_1", slice(20)),
        ("data_batch_2", slice(20, 30)),
        ("test_batch", slice(4)),
    ):
        planes = COLOUR[rows].transpose(0, 3, 1, 2)
        records = (coarse + bytes([k]) + x.tobytes() for x, k in zip(planes, Y[rows], strict=True))
        support.write(Path(f"d/inner/{name}.bin"), b"".join(records))
    Path("d/inner", "fine_label_names.txt" if coarse else "batches.meta.txt").write_text(
        "c\nb\na\n\n"
    )
    dataset = read()
    assert (dataset.train.images == COLOUR).all() and (dataset.train.targets == Y).all()
    assert (dataset.classes, len(dataset.validation)) == (("c", "b", "a"), 4)
    os.truncate("d/inner/data_batch_2.bin", 5000)
    with pytest.raises(InputError, match=r"data_batch_2\.bin is damaged"):
        read()


def test_a_pickle_is_never_opened():
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("opened",)

    support.write(Path("d/data_batch_1"), pickle.dumps(Trap(), 2))
    with pytest.raises(InputError, match=r"is a pickle.*binary version"):
        read()
    assert not Path("opened").exists()


@pytest.mark.parametrize(
    ("images", "header", "row"),
    [
        (X[..., None], "label,{names}", lambda x, k: [k, *x.ravel()]),
        (X[..., None], "", lambda x, k: [k, *x.ravel()]),
        (X[..., None], "", lambda x, k: [*x.ravel(), k]),
        (X[..., None], "id,{names},kind", lambda x, k: [7, *x.ravel(), "abc"[k]]),
        (X[..., None], "emotion,pixels", lambda x, k: [k, " ".join(map(str, x.ravel()))]),
        (COLOUR, "{names},label", lambda x, k: [*x.ravel(), k]),
        (COLOUR, "{names},label", lambda x, k: [*x.transpose(2, 0, 1).ravel(), k]),
    ],
)
def test_rows_of_pixels(images, header, row):
    names = ",".join(f"pixel{n}" for n in range(images[0].size))
    lines = [",".join(map(str, row(x, k))) for x, k in zip(images, Y, strict=True)]
    support.write(Path("d/train.csv"), "\n".join([header.format(names=names), *lines]).encode())
    Path("d/test.csv").write_text(f"{names}\n{','.join(map(str, images[0].ravel()))}\n")
    dataset = read()
    assert (dataset.train.images == images).all() and (dataset.train.targets == Y).all()
    assert list(dataset.reading.unused) == [("test.csv", 1, "it has no labels")]


def test_rows_of_pixels_with_a_column_of_splits():
    usage = ["Training"] * 4 + ["PublicTest", "PrivateTest"]
    rows = (
        f"{k},{' '.join(map(str, x.ravel()))},{usage[n % 6]}"
        for n, (x, k) in enumerate(zip(X, Y, strict=True))
    )
    Path("d.csv").write_text("\n".join(["emotion,pixels,Usage", *rows]))
    assert (len(read("d.csv").train), len(read("d.csv").validation)) == (20, 10)
    Path("d.csv").write_text(Path("d.csv").read_text() + "\n1,0 0 0,Training")
    with pytest.raises(InputError, match="row 31: some pixels are missing"):
        read("d.csv")


def test_arrays_that_may_be_the_same_one_are_not_confused():
    assert len(opened(x_train_2=X[:3], images=X[:4]).train) == 30
    np.savez("d.npz", train_images_1=X, train_images_2=X, train_labels=Y)
    with pytest.raises(InputError, match="train_images_1 and train_images_2 may both be x_train"):
        read("d.npz")
