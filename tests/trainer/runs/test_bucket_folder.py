import contextlib
import json
import os
import re
import time
import urllib.request
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import trainer
from pipeline.errors import Failure, InputError, Stopped
from pipeline.storage import gcs, retry, staging, store
from tests import support, workers
from tests.bucket import free_port
from trainer.callbacks.events import EventFile
from trainer.runs import bucket_folder, checkpoint

URL = "gs://bucket/runs/a"


def download():
    remote = store.open_store(URL)
    staging.mirror(remote, list(remote.objects()), Path("copy").absolute())
    return Path("copy")


@pytest.mark.slow
def test_a_run_survives_a_kill_a_stop_and_a_failing_bucket(photos, bucket, monkeypatch):
    settings = {"steps": 1000, "checkpoint_steps": 100, "eval_freq": 40, "log_steps": 10}
    flags, remote = support.tiny_flags(photos, model_dir=URL, **settings), store.open_store(URL)
    config = support.config(data=photos, model_dir=URL, cache_dir="elsewhere", **settings)

    process = support.start("trainer.main", *flags)
    local = Path(os.environ["XDG_CACHE_HOME"])
    support.wait_for(lambda: any(local.glob("*/runs/*/checkpoints/step-*")), process)
    # Signals keep coming, as from the supervisor, while a slow upload is under way.
    bucket.fault = lambda method, path: time.sleep(0.2) if method == "POST" else None
    support.wait_for(lambda: process.terminate() or process.poll(), pause=0.5, timeout=30)
    bucket.fault = lambda method, path: None
    done = support.finish(process)
    step = checkpoint.Checkpoints(download() / "checkpoints").latest().metadata["progress"]["step"]
    assert done.returncode == 75 and f"at step {step:,}" in done.stderr

    process = support.start("trainer.main", *flags)
    support.wait_for(lambda: any(local.glob("*/runs/*/tensorboard")), process)
    process.kill()
    support.finish(process)
    assert remote.find(".owner")

    monkeypatch.setattr(bucket_folder, "BEAT_SECONDS", 0.3)
    monkeypatch.setattr(bucket_folder, "SYNC_SECONDS", 0.1)
    bucket.requests.clear()
    bucket.fault = lambda method, path: (
        503
        if 60 < len(bucket.requests) < 65
        else "cut"
        if "compose" in path and len(bucket.requests) % 3 == 0
        else None
    )
    result = trainer.train(config)
    bucket.fault = lambda method, path: None
    assert (
        result["weights_sha256"]
        == trainer.train(support.config(data=photos, **settings))["weights_sha256"]
    )

    copy, steps = download(), list(range(10, 1001, 10))
    assert json.loads((copy / "result.json").read_text()) == result == trainer.train(config)
    assert [line["step"] for line in support.lines(copy / "metrics.jsonl")] == steps
    assert [
        e.step for e in EventAccumulator(str(copy / "tensorboard")).Reload().Scalars("train/loss")
    ] == steps
    assert sorted(p.name for p in (copy / "checkpoints").iterdir()) == [
        "best.npz",
        "step-0000000900.npz",
        "step-0000001000.npz",
    ]
    assert not remote.find(".owner")


def test_uploads_do_not_grow_with_the_run(bucket):
    folder = bucket_folder.BucketFolder(URL, trainer.Config())
    sent = []
    with folder.claim():
        for step in range(8):
            folder.append("metrics.jsonl", {"step": step, "padding": "x" * 10_000})
            bucket.requests.clear()
            folder._sync()
            sent.append(sum(size for *_, size in bucket.requests))
    assert min(sent) > 10_000 and max(sent) < 12_000
    assert [line["step"] for line in support.lines(download() / "metrics.jsonl")] == list(range(8))


def test_a_second_process_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(bucket_folder, "BEAT_SECONDS", 1)
    first, second = (
        bucket_folder.BucketFolder(URL, trainer.Config(cache_dir=name)) for name in "ab"
    )
    with first.claim(), pytest.raises(InputError, match="Another process"), second.claim():
        pass


def test_write_access_is_checked_before_training(photos, bucket):
    bucket.fault = lambda method, path: 403 if method == "POST" else None
    with pytest.raises(InputError, match="Access to gs://bucket/runs/a is refused"):
        trainer.train(support.config(data=photos, model_dir=URL, steps=10**9))


def test_a_bucket_that_stays_down_is_an_error_and_keeps_what_it_had(bucket, monkeypatch):
    monkeypatch.setattr(gcs, "RETRY_SECONDS", 0.5)
    monkeypatch.setattr(retry, "SECONDS", 0.1)
    folder = bucket_folder.BucketFolder(URL, trainer.Config())
    with pytest.raises(Failure, match="keeps failing"), folder.claim():
        folder.checkpoints.folder.mkdir()
        for step in (1, 2, 3):
            folder._sync()
            folder.checkpoints.save(checkpoint.Checkpoint({"progress": {"step": step}}, {}))
            folder.checkpoints.wait()
        bucket.fault = lambda method, path: 503 if method == "POST" else None
    kept = checkpoint.Checkpoints(download() / "checkpoints").paths()
    assert [checkpoint.read(path).metadata["progress"]["step"] for path in kept] == [2, 1]


def refuse_uploads_from_step_2(bucket, monkeypatch):
    def refuse(run):
        if run.step == 2:
            bucket.fault = lambda method, path: 403 if method == "POST" else None

    monkeypatch.setattr(retry, "SECONDS", 0.2)
    monkeypatch.setattr(bucket_folder, "BEAT_SECONDS", 0.3)
    support.after_each_step(monkeypatch, refuse)


def test_a_refused_last_upload_keeps_the_model_for_the_same_command(photos, bucket, monkeypatch):
    config = support.config(data=photos, model_dir=URL)
    refuse_uploads_from_step_2(bucket, monkeypatch)
    for _ in range(2):  # The second time, the bucket refuses from the start.
        with pytest.raises(Stopped, match="is refused") as caught:
            trainer.train(config)
        kept = Path(re.search(r"kept in (\S+)\. ", str(caught.value))[1])
        result = json.loads((kept / "result.json").read_text())
    files = {p.relative_to(kept): x for p, x in support.snapshot(kept).items() if p.name[0] != "."}
    bucket.fault = lambda method, path: None
    assert trainer.train(config) == result and not kept.exists()
    assert {p.relative_to("copy"): x for p, x in support.snapshot(download()).items()} == files


def test_a_kept_run_does_not_overwrite_what_another_machine_began(
    photos, bucket, monkeypatch, stop_at
):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        refuse_uploads_from_step_2(bucket, patch)
        trainer.train(support.config(data=photos, model_dir=URL, cache_dir="first"))
    bucket.fault = lambda method, path: None
    stop_at(3, support.config(data=photos, model_dir=URL, seed=1))
    with pytest.raises(InputError, match="seed was 1"):
        trainer.train(support.config(data=photos, model_dir=URL, cache_dir="first"))
    assert len(list(Path("first").glob("runs/*/result.json"))) == 1


def test_workers_finish_together_in_a_bucket(photos, bucket):
    workers.finish(workers.start(photos, model_dir=URL, checkpoint_seconds=1e-6), 0)
    assert json.loads((download() / "result.json").read_text())["examples"] == 21
    by_time = checkpoint.Checkpoints(Path("copy/checkpoints")).paths()
    assert [path.name for path in by_time] == ["step-0000000006.npz", "step-0000000005.npz"]
    [line] = workers.finish(workers.start(photos, only=[1], model_dir=URL), 0, 60)
    assert "already finished" in line


def test_files_that_grow_are_replaced_little(bucket):
    folder, graph = bucket_folder.BucketFolder(URL, trainer.Config()), "x" * 300_000
    with folder.claim():
        events = EventFile(folder.path / "tensorboard", 0, folder.EVENT_FILE_BYTES)
        for step in range(10):
            events.text(step, "large", graph)
            events.scalars(step, "train", {"loss": step})
            folder._sync(False)
        assert sum("compose" in path for _, path, _ in bucket.requests) <= 3  # Not for each step.
        events.close()
    copy = download() / "tensorboard"
    assert [path.stat().st_size < 1.3e6 for path in copy.iterdir()] == [True] * 3
    losses = EventAccumulator(str(copy)).Reload().Scalars("train/loss")
    assert [event.value for event in losses] == list(range(10))


def test_tensorboard_shows_a_run_in_s3(s3, trained_run):
    support.upload(trained_run, f"{s3.url}/run")
    flags = f"--logdir={s3.url}", "--host=127.0.0.1", f"--port={(port := free_port())}"
    server = support.start("trainer.tensorboard", *flags)

    def tags():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(
                f"http://127.0.0.1:{port}/data/plugin/scalars/tags"
            ).read()
        return b""

    try:
        support.wait_for(lambda: b"train/loss" in tags(), server, timeout=60, pause=0.3)
    finally:
        server.kill()
        server.communicate()
