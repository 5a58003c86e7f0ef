import itertools
import shutil
from pathlib import Path

import google.auth.exceptions
import pytest

from pipeline.errors import Failure, InputError
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from pipeline.storage import gcs, staging, store
from tests import layouts
from tests.support import upload


def fingerprint(data):
    return datasets.open_dataset(DataSettings(data=str(data))).fingerprint()


def downloads(bucket):
    count = sum("alt=media" in path for _, path, _ in bucket.requests)
    bucket.requests.clear()
    return count


def on_downloads(*faults, then=None):
    remaining = itertools.chain(faults, itertools.repeat(then))
    return lambda method, path: next(remaining) if "alt=media" in path else None


def test_staging_survives_faults_and_follows_the_bucket(bucket, tmp_path):
    remote = upload(layouts.folders(tmp_path, layouts.splits()))
    upload(tmp_path / "val", "gs://bucket/data2")  # It only starts alike.
    bucket.fault = on_downloads(503, "cut", "corrupt", 429, None, "cut")
    assert fingerprint("gs://bucket/data/") == fingerprint(tmp_path)
    assert downloads(bucket) == 21 + 5
    assert fingerprint("gs://bucket/data") == fingerprint(tmp_path) and downloads(bucket) == 0

    gone, changed = sorted(tmp_path.glob("train/*/*"))[:2]
    gone.replace(changed)
    remote.delete(str(gone.relative_to(tmp_path)))
    remote.upload(changed, str(changed.relative_to(tmp_path)))
    assert fingerprint("gs://bucket/data") == fingerprint(tmp_path) and downloads(bucket) == 1


def test_a_large_object_goes_on_where_it_stopped(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PIECE", 2048)
    path = layouts.tar_of_folders(tmp_path, layouts.splits())
    upload(tmp_path)
    bucket.fault = on_downloads(*[None] * 40, then=403)
    with pytest.raises(InputError, match="refused"):
        fingerprint("gs://bucket/data/photos.tar")
    bucket.fault = on_downloads()
    downloads(bucket)
    assert fingerprint("gs://bucket/data/photos.tar") == fingerprint(path)
    assert 0 < downloads(bucket) <= path.stat().st_size / 2048 - 20


def test_a_csv_file_brings_its_images(bucket, tmp_path):
    upload(layouts.csv_files(tmp_path, layouts.splits()))
    assert fingerprint("gs://bucket/data/train.csv") == fingerprint(tmp_path / "train.csv")


def test_failures_have_clear_messages(bucket, tmp_path, monkeypatch):
    upload(layouts.webdataset(tmp_path, layouts.splits()))
    for url, message in (
        ("gs://absent/x", "does not exist"),
        ("gs://bucket/dat", "nothing at"),
        ("gs://", "no bucket"),
    ):
        with pytest.raises(InputError, match=message):
            fingerprint(url)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="--cache_dir"):
        usage = shutil.disk_usage(tmp_path)._replace(free=100)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        fingerprint("gs://bucket/data")
    assert downloads(bucket) == 0
    bucket.fault = on_downloads(then="corrupt")
    with pytest.raises(Failure, match="wrong checksum"):
        fingerprint("gs://bucket/data")
    monkeypatch.setattr(gcs, "FIRST_CONTACT_SECONDS", 0.5)
    bucket.fault = lambda method, path: 503
    with pytest.raises(Failure, match="keeps failing"):
        fingerprint("gs://bucket/data")


def test_an_expired_token_is_not_the_users_mistake(bucket, monkeypatch):
    def expire(*_, **__):
        raise google.auth.exceptions.RefreshError("The token has expired.")

    remote = store.open_store("gs://bucket/data")
    monkeypatch.setattr("google.auth.credentials.AnonymousCredentials.before_request", expire)
    with pytest.raises(Failure, match="could not be renewed") as caught:
        remote.find("x")
    assert caught.value.exit_status == 1


def test_missing_credentials_are_named_before_any_request(monkeypatch):
    monkeypatch.delenv("STORAGE_EMULATOR_HOST", raising=False)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(Path("absent.json").absolute()))
    with pytest.raises(InputError, match="No valid credentials"):
        fingerprint("gs://bucket/data")
