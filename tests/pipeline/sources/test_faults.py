"""A disk that fails for a while, and files that change."""

import errno
import os
import shutil
import threading

import pytest

from pipeline.errors import ReadFailure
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
