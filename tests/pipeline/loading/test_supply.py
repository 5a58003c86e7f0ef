"""Streaming from a bucket: what is fetched, what is kept, and that no batch depends on either."""

import contextlib
import threading
import time
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import ReadFailure, Stopped
from pipeline.loading import blocks, fetchers, supply, survey
from pipeline.loading.loader import Loader, Share
from pipeline.loading.settings import InputSettings
from pipeline.loading.workers import Workers
from pipeline.sources import datasets, prepared
from pipeline.sources.settings import DataSettings
from pipeline.storage import cache, segments
from tests import support
from tests.pipeline.storage.test_bucket import on_downloads

TRAIN, BATCH = 600, 12


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Prepared noise, at about 10 KB an image."""
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("noise")
    x, y = rng.integers(0, 256, (TRAIN + 120, 56, 56, 3), np.uint8), np.arange(TRAIN + 120) % 3
    np.savez(
        folder / "d.npz", x_train=x[:TRAIN], y_train=y[:TRAIN], x_val=x[TRAIN:], y_val=y[TRAIN:]
    )
    settings = {"data": str(folder / "d.npz"), "output": str(folder / "out"), "shard_size": 200}
    prepared.prepare(prepared.PrepareSettings(**settings))
    return folder / "out"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 90_000)
    monkeypatch.setattr(blocks, "STRETCHES", 12)
    monkeypatch.setattr(cache, "SMALLEST_LIMIT", 0)
    monkeypatch.setattr(supply, "SEGMENT_BYTES", 2**18)


def size_of(folder, pattern="*"):
    total = 0
    for path in Path(folder).rglob(pattern):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size * path.is_file()
    return total


def loader(data, shuffle="blocks", worker=0, workers=1, split="train", pool=None, **settings):
    dataset = datasets.open_dataset(DataSettings(data=str(data), **settings))
    given = {"shuffle": shuffle, "batch_size": BATCH, "image_size": 8, "channels": 3}
    given |= {"pixel_range": (), "crop": "resized", "flip": True, "mean": (0,), "std": (1,)}
    given |= {
        "min_crop_area": 0.5,
        "crop_padding": 0,
        "interpolation": "bilinear",
        "center_crop": 0,
    }
    share = Share(BATCH // workers, 1, worker, workers)
    return Loader(getattr(dataset, split), InputSettings.of(given), share, (), pool or Workers(0))


def images(source, start=0, stop=2 * TRAIN):
    with source:
        stream = source.training(start, stop) if stop else source.scoring()
        return np.concatenate([batch["images"] for batch in source.iterate(stream)]).tobytes()


@pytest.mark.parametrize(
    ("shuffle", "limit", "stop"),
    [
        ("blocks", "", 1200),
        ("blocks", "4MB", 1200),
        ("blocks", "200kB", 120),
        ("global", "3MB", 240),
    ],
)
def test_the_limit_is_never_passed_and_no_batch_depends_on_it(bucket, shards, shuffle, limit, stop):
    support.upload(shards)
    sizes = []
    bucket.fault = lambda method, path: sizes.append(size_of("cache"))
    source = loader("gs://bucket/data", shuffle, cache_dir="cache", cache_limit=limit)
    assert images(source, stop=stop) == images(loader(shards, shuffle), stop=stop)
    assert max(sizes) <= cache.limit_in_bytes(limit or "8MB")
    if limit == "4MB":  # What it does keep is not fetched again.
        assert 1 < bucket.downloaded("train") / size_of(shards, "*train*") < 1.85


@pytest.mark.parametrize("workers", [1, 3])
def test_each_worker_fetches_only_its_share_and_in_long_ranges(bucket, shards, workers):
    support.upload(shards)
    for worker in range(workers):
        own = {"worker": worker, "workers": workers, "cache_dir": f"cache{worker}"}
        images(loader("gs://bucket/data", **own), stop=3 * TRAIN)
        assert len(bucket.downloads) < TRAIN / workers / 4
        assert bucket.downloaded("train") <= size_of(shards, "*train*") / workers * 1.01
        images(loader("gs://bucket/data", split="validation", **own), stop=0)
        assert bucket.downloaded("validation") <= size_of(shards, "*validation*") / workers * 1.01
        images(loader("gs://bucket/data", **own), 3 * TRAIN, 4 * TRAIN)  # As after a restart.
        assert not bucket.downloads


def test_a_start_or_a_resume_fetches_only_what_lies_ahead(bucket, shards):
    support.upload(shards)
    each = size_of(shards, "*train*") / TRAIN
    with loader("gs://bucket/data", cache_dir="first") as source:
        stream = source.training(0, 10 * TRAIN)
        stream.defers_reading_ahead = True
        next(source.iterate(stream))
        time.sleep(0.3)
        assert bucket.downloaded("train") <= 3.1 * BATCH * each
    images(loader("gs://bucket/data", cache_dir="second"), TRAIN - 5 * BATCH, TRAIN)
    assert bucket.downloaded("train") <= 5.1 * BATCH * each


def test_faults_never_change_a_batch(any_bucket, shards, monkeypatch):
    monkeypatch.setattr("pipeline.storage.gcs.SILENCE_SECONDS", 0.5)
    monkeypatch.setattr("pipeline.storage.s3.SILENCE_SECONDS", 0.5)
    support.upload(shards, url := f"{any_bucket.url}/data")
    source, wanted = loader(url, cache_dir="cache"), images(loader(shards), stop=TRAIN)
    faults = on_downloads(503, "cut", "corrupt", "slow", *[None] * 20, "corrupt", 500, "cut")
    any_bucket.fault = lambda *request: time.sleep(1) if (x := faults(*request)) == "slow" else x
    assert images(source, stop=TRAIN) == wanted

    first, second, third = sorted(
        Path("cache/segments").iterdir(), key=lambda x: -x.stat().st_size
    )[:3]
    content = first.read_bytes()
    first.write_bytes(content[:5000] + bytes(100) + content[5100:])
    second.write_bytes(second.read_bytes()[:5000])
    third.write_bytes(b"no segment")
    assert images(loader(url, cache_dir="cache"), stop=TRAIN) == wanted
    assert not first.exists() and not second.exists()


def test_processes_fetch_and_render_the_same_batches(bucket, shards, monkeypatch):
    monkeypatch.setattr(fetchers, "FEWEST_BYTES", 500_000)
    support.upload(shards)
    with Workers(1) as pool:
        source = loader("gs://bucket/data", pool=pool)
        assert images(source) == images(loader(shards)) and source._fetchers._processes.processes
    assert bucket.downloaded("train") <= size_of(shards, "*train*")


@pytest.mark.parametrize("change", ["one byte", "shorter", "gone"])
def test_an_object_that_changes_in_mid_run_is_noticed(bucket, shards, change):
    remote = support.upload(shards)
    source, shard = loader("gs://bucket/data"), min(shards.glob("*train*"))
    content = bytearray(shard.read_bytes())
    content[5000] ^= 1
    remote.write(shard.name, bytes(content if change == "one byte" else content[:100]))
    if change == "gone":
        remote.delete(shard.name)
    with pytest.raises(ReadFailure, match=shard.name):
        images(source)


def test_a_stop_does_not_wait_for_a_bucket_that_hangs(bucket, shards):
    support.upload(shards)
    source, over = loader("gs://bucket/data"), threading.Event()
    bucket.fault, source.is_stopping = lambda *_: over.wait(60) and None, lambda: True
    with pytest.raises(Stopped, match="awaited"), source:
        source.training(0, TRAIN).require(1)
    assert not bucket.downloaded("train")
    over.set()


def test_only_large_data_in_a_bucket_gets_blocks_by_default(bucket, shards, monkeypatch):
    support.upload(shards)
    local, remote = (datasets.read(DataSettings(data=str(x))) for x in (shards, "gs://bucket/data"))
    assert survey.defaults_for(remote, {})["shuffle"] == "global"
    monkeypatch.setattr(survey, "BYTES_FOR_BLOCKS", 10**6)
    assert [survey.defaults_for(x, {})["shuffle"] for x in (local, remote)] == ["global", "blocks"]


@pytest.mark.parametrize("seed", range(5))
def test_the_table_finds_every_range_that_a_segment_holds(seed):
    rng, data = np.random.default_rng(seed), np.random.default_rng(seed).bytes(3000)
    kept, held = segments.Segments(DataSettings(cache_dir="cache")), []
    for ranges in rng.integers(1, [2500, 400], (4, 5, 2)):
        [made] = kept.reserve([int(segments.offsets(ranges[:, 1])[-1])])
        contents = (data[start : start + length] for start, length in ranges)
        segments.write(segments.path_of(kept.folder, made), ranges, contents)
        held += ranges.tolist()
    kept.reserve([100])  # As if its writer had been killed.
    starts, lengths = rng.integers(1, [2800, 100], (200, 2)).T
    places = segments.Table(kept.folder).find(starts, lengths).tolist()
    for start, length, (segment, offset) in zip(starts, lengths, places, strict=True):
        assert bool(segment) == any(a <= start and start + length <= a + n for a, n in held)
        found = segments.read(segments.path_of(kept.folder, segment), offset, length)
        assert found == data[start : start + length] * bool(segment)
