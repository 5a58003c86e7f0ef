"""A disk that fails for a while, files that change, and labels that cannot be used."""

import errno
import os
import shutil
import threading

import pyarrow.parquet
import pytest
import tensorflow as tf

from pipeline.errors import InputError, ReadFailure
from pipeline.sources import cached, datasets, listing, prepared
from pipeline.sources.settings import DataSettings
from pipeline.storage import retry
from tests import layouts, support


def read(path, **settings):
    return datasets.read(DataSettings(data=str(path), **settings))


@pytest.fixture
def failing(monkeypatch):
    """Makes the next `times` attempts to open files whose paths hold `part` fail."""
    monkeypatch.setattr(retry, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(retry, "SECONDS", 0.5)
    monkeypatch.setattr(listing, "OPEN_SECONDS", 0.5)
    real = os.open

    def fail(part, code, times):
        left = iter(range(times))

        def open_or_fail(path, *arguments, **options):
            if part in str(path) and next(left, None) is not None:
                raise OSError(code, os.strerror(code), path)
            return real(path, *arguments, **options)

        monkeypatch.setattr(os, "open", open_or_fail)

    return fail


@pytest.mark.parametrize("code", [errno.ENOENT, errno.EACCES, errno.EIO])
def test_a_passing_fault_changes_neither_the_index_nor_an_image(photos, failing, code):
    clean = read(photos)
    images = support.content(clean.train)
    failing("train_0003", code, 3)
    assert read(photos).fingerprint() == clean.fingerprint()
    failing("train_0003", code, 3)
    assert support.content(clean.train) == images
    failing("train_0003", code, 10**6)
    with pytest.raises(ReadFailure, match=f"train_0003.jpg: {os.strerror(code)}"):
        support.content(clean.train)


def test_a_failing_shard_is_not_called_damaged(tmp_path, failing):
    path = layouts.webdataset(tmp_path, layouts.splits())
    failing(".tar", errno.EIO, 10**6)
    with pytest.raises(ReadFailure, match="Input/output error"):
        read(path)
    failing(".tar", errno.EIO, 3)
    assert len(read(path).train) == 15


def test_prepare_waits_for_data_that_is_away(photos, tmp_path, monkeypatch):
    data, encode = shutil.copytree(photos, tmp_path / "data"), prepared.encode

    def encode_after_a_move(split, example, settings):
        if example == 30:
            data.rename(tmp_path / "away")
            threading.Timer(1, (tmp_path / "away").rename, [data]).start()
        return encode(split, example, settings)

    monkeypatch.setattr(prepared, "encode", encode_after_a_move)
    prepared.prepare(prepared.PrepareSettings(data=str(data), output="out"))
    assert (len(read("out").train), read("out").skipped["train"]) == (60, [])


def test_a_stored_index_remembers_no_failure_and_no_old_length(tmp_path, failing, monkeypatch):
    monkeypatch.setattr(cached, "MANY_FILES", 10)
    first, second, *_ = sorted(support.write_folders(tmp_path, support.examples(5)).glob("*/*"))
    failing(first.name, errno.EACCES, 10**6)
    assert len(read(tmp_path).train) == 14
    failing(first.name, errno.EACCES, 0)
    assert len(read(tmp_path).train) == 15

    for content, count in (
        (second.read_bytes(), 15),
        (b"broken", 14),
        (support.examples(9)[-1][2], 15),
    ):
        first.write_bytes(content)  # In place, which its folder does not show.
        train = read(tmp_path).train
        assert len(train) == count and (count == 14 or train.read(0) == content)
    first.write_bytes(content + b"more")
    with pytest.raises(ReadFailure, match="length has changed"):
        train.read(0)


def write_records(folder, labels):
    image, kinds = support.examples(1)[0][2], tf.train
    folder.mkdir()
    with tf.io.TFRecordWriter(str(folder / "train.tfrecord")) as writer:
        for label in labels:
            name, kind = {
                int: ("int64_list", kinds.Int64List),
                float: ("float_list", kinds.FloatList),
                bytes: ("bytes_list", kinds.BytesList),
            }[type(label[0])]
            features = {
                "image": kinds.Feature(bytes_list=kinds.BytesList(value=[image])),
                "label": kinds.Feature(**{name: kind(value=label)}),
            }
            example = kinds.Example(features=kinds.Features(feature=features))
            writer.write(example.SerializeToString())
    return folder


def write_parquet(folder, labels):
    folder.mkdir()
    table = pyarrow.table({"image": [support.examples(1)[0][2]] * len(labels), "labels": labels})
    pyarrow.parquet.write_table(table, folder / "train.parquet")
    return folder


@pytest.mark.parametrize("write", [write_records, write_parquet])
@pytest.mark.parametrize(
    "labels",
    [[[0], [1, 2]], [[0, 3], [1, 2]], [[b"cat"], [b"cat", b"dog"]], [[1.0, 1.0], [0.0, 1.0]]],
)
def test_several_labels_an_image_are_refused(tmp_path, write, labels):
    with pytest.raises(InputError, match="several labels"):
        read(write(tmp_path / "data", labels))


@pytest.mark.parametrize("write", [write_records, write_parquet])
def test_lists_of_amounts_are_read_whole(tmp_path, write):
    for labels, task in (([[0, 300], [1, 2]], "regression"), ([[0.5, 3.0], [1.0, 2.0]], "")):
        assert (
            read(write(tmp_path / f"for {task}", labels), task=task).train.targets.tolist()
            == labels
        )


@pytest.mark.parametrize("member", [("x.cls", b"1 5"), ("x.json", b'{"label": [1, 5]}')])
def test_several_labels_in_a_webdataset_are_refused(tmp_path, member):
    image = support.examples(1)[0][2]
    support.write(tmp_path / "train-0.tar", layouts.tar([("x.jpg", image), member]))
    with pytest.raises(InputError, match="several labels"):
        read(tmp_path)
