"""Data in a bucket is indexed as it is on a disk."""

import gzip
import itertools
import shutil
from pathlib import Path

import google.auth.exceptions
import numpy as np
import pytest

from pipeline.errors import Failure, InputError
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from pipeline.storage import bucket as buckets
from pipeline.storage import cache, gcs, staging, store
from pipeline.storage.windows import Sweep
from tests import layouts, support
from tests.support import upload

CONVERTED = ("Parquet", "zip", "tar.gz", "two zips", "gzipped WebDataset")
LAYOUTS = {k: v for k, v in (layouts.NAMED | layouts.NUMBERED).items() if k != "linked folders"}


def read(data, **settings):
    return datasets.open_dataset(DataSettings(data=str(data), **settings))


def fingerprint(data, **settings):
    return read(data, **settings).fingerprint()


def downloads(bucket):
    count, bucket.downloads = len(bucket.downloads), []
    return count


def on_downloads(*faults, then=None):
    remaining = itertools.chain(faults, itertools.repeat(then))
    return lambda method, path: next(remaining) if path.endswith("#download") else None


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_as_from_a_disk_and_only_conversions_are_copied(
    bucket, tmp_path, monkeypatch, layout
):
    monkeypatch.setattr(buckets, "PIECE", 30_000)
    path = LAYOUTS[layout](tmp_path, layouts.splits())
    upload(tmp_path)
    local, remote = read(path), read(str(path).replace(str(tmp_path), "gs://bucket/data"))
    assert remote.fingerprint() == local.fingerprint()
    assert (remote.train.hashes() == local.train.hashes()).all()
    assert support.content(remote.validation) == support.content(local.validation)
    assert (cache.root(DataSettings()) / "staged").exists() == (layout in CONVERTED)


def test_arrays_tables_and_splits_from_other_places(bucket, tmp_path):
    x, y = support.fashion(5)
    np.savez(tmp_path / "arrays.npz", x_train=x, y_train=y)
    images = layouts.csv_files(tmp_path / "d", layouts.splits())
    upload(tmp_path, "gs://bucket")
    assert fingerprint("gs://bucket/arrays.npz") == fingerprint(tmp_path / "arrays.npz")
    assert fingerprint("gs://bucket/d/train.csv") == fingerprint(images / "train.csv")
    wanted = fingerprint(images, labels="train.csv")
    shutil.copy(images / "train.csv", "mine.csv")
    for labels in ("train.csv", "gs://bucket/d/train.csv", "mine.csv"):
        assert fingerprint("gs://bucket/d", labels=labels)["classes"] == wanted["classes"]
    mixed = read("gs://bucket/d/train.csv", validation_data=str(images / "val.csv"))
    assert mixed.train.ranges and not mixed.validation.ranges and len(mixed.validation) == 6


def test_a_scan_survives_faults_and_follows_the_bucket(any_bucket, tmp_path):
    bucket, url = any_bucket, f"{any_bucket.url}/data"
    remote = upload(layouts.folders(tmp_path, layouts.splits()), url)
    upload(tmp_path / "val", f"{url}2")  # It only starts alike.
    bucket.fault = on_downloads(503, "cut", "corrupt", 500, None, "cut")
    assert fingerprint(f"{url}/") == fingerprint(tmp_path)
    assert read(url).train.rows["sum"].all() and downloads(bucket) >= 21 + 5
    assert fingerprint(url) == fingerprint(tmp_path) and downloads(bucket) == 0

    gone, changed = sorted(tmp_path.glob("train/*/*"))[:2]
    gone.replace(changed)
    remote.delete(str(gone.relative_to(tmp_path)))
    remote.upload(changed, str(changed.relative_to(tmp_path)))
    assert fingerprint(url) == fingerprint(tmp_path) and downloads(bucket) == 1


@pytest.mark.parametrize("seed", range(10))
def test_a_sweep_gives_the_bytes_of_its_file(monkeypatch, seed):
    monkeypatch.setattr(Sweep, "LOOK_BACK", 20)
    monkeypatch.setattr(Sweep, "MOST_HELD", 200)
    rng = np.random.default_rng(seed)
    data, step, at = rng.bytes(5000), int(rng.integers(1, 300)), 100
    pieces = (data[start : start + step] for start in range(100, 5000, step))
    with Sweep("file", 5000, lambda x, count: data[x : x + count], pieces, 100) as sweep:
        while at < 5100:
            at, length = max(at + int(rng.integers(-250, 400)), 0), int(rng.integers(0, 400))
            assert sweep.read(at, length) == data[at : at + length]


@pytest.mark.parametrize("packed", ["*.csv", "*.*"])
def test_objects_that_are_stored_gzipped_stand_for_their_content(bucket, tmp_path, packed):
    remote = upload(layouts.csv_files(tmp_path, layouts.splits()))
    for path in tmp_path.rglob(packed):
        blob = remote._blob(str(path.relative_to(tmp_path)))
        blob.content_encoding = "gzip"
        blob.upload_from_string(gzip.compress(path.read_bytes()))
    for _ in range(2):
        bucket.downloads.clear()
        assert fingerprint("gs://bucket/data") == fingerprint(tmp_path)
    assert not bucket.downloads
    assert store.read_whole(remote, "train.csv") == (tmp_path / "train.csv").read_bytes()


def test_a_large_archive_goes_on_where_it_stopped(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "PIECE", 512)
    path = Path(layouts.archive("zip")(tmp_path, layouts.splits()))
    upload(tmp_path)
    bucket.fault = on_downloads(*[None] * 40, then=403)
    with pytest.raises(InputError, match="refused"):
        fingerprint(url := f"gs://bucket/data/{path.name}")
    bucket.fault = on_downloads()
    downloads(bucket)
    assert fingerprint(url) == fingerprint(path)
    assert 0 < downloads(bucket) <= path.stat().st_size / 512 - 20


@pytest.mark.parametrize("layout", CONVERTED)
def test_a_conversion_that_would_pass_the_limit_is_refused(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(cache, "SMALLEST_LIMIT", 0)
    with pytest.raises(InputError, match="raise any --cache_limit"):
        read(LAYOUTS[layout](tmp_path, layouts.splits()), cache_dir="cache", cache_limit="20kB")
    assert sum(map(len, support.snapshot("cache").values())) <= 20_000


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("20GB", 2e10),
        ("1.5 gb", 1.5e9),
        ("2Gi", 2**31),
        ("100M", 1e8),
        ("20", 0),
        ("99MB", 0),
        ("1,5GB", 0),
    ],
)
def test_the_limit_is_read_as_people_write_it(text, size):
    if size:
        assert cache.limit_in_bytes(text) == size
    else:
        with pytest.raises(InputError, match="cache_limit"):
            DataSettings(cache_limit=text)


def test_by_default_the_cache_leaves_a_margin(monkeypatch):
    for total, free, room in ((1e12, 5e11, 4.8e11), (1e11, 5e10, 4e10), (1e12, 1e10, 5e9)):
        usage = shutil.disk_usage(".")._replace(total=total, free=free)
        monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=usage: usage)
        assert cache.room(DataSettings()) == cache.room(DataSettings(cache_limit="9TB")) == room


def test_failures_have_clear_messages(bucket, tmp_path, monkeypatch):
    upload(layouts.tfrecords(tmp_path, layouts.splits()))
    for url, message in (
        ("gs://absent/x", "does not exist"),
        ("gs://bucket/dat", "nothing at"),
        ("gs://", "no bucket"),
    ):
        with pytest.raises(InputError, match=message):
            fingerprint(url)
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
