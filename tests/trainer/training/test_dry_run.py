import json
from pathlib import Path

import pytest

from pipeline.errors import InputError
from pipeline.runtime import machine
from pipeline.storage import store
from tests import support
from trainer import main


def plan(data, **settings):
    return support.printed(
        main, dry_run=True, **dict(x[2:].split("=") for x in support.tiny_flags(data, **settings))
    )


def test_it_prints_the_plan_and_writes_nothing(photos, stop_at, monkeypatch):
    printed = plan(photos, steps=30)
    assert "60 + 21 images" in printed and "30 steps make 4 epochs" in printed
    assert "begin a new run" in printed and not Path("run").exists()
    stop_at(2, support.config(data=photos))
    before = support.snapshot("run")
    assert "resume the run" in plan(photos) and support.snapshot("run") == before
    with pytest.raises(InputError, match="seed was 0"):
        plan(photos, seed=1)
    cluster = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 0}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(cluster))
    assert "each of 2 workers" in (printed := plan(photos)) and "its 4 images" in printed


def test_it_finds_what_would_stop_the_run(photos, bucket, monkeypatch):
    assert "passed" in plan(photos, model_dir="gs://bucket/run")
    assert not store.open_store("gs://bucket").names()
    bucket.fault = lambda method, path: 403 if method == "POST" else None
    for settings, message in (
        ({"data": "absent"}, "does not exist"),
        ({"model_dir": "/dev/null/run"}, "Cannot write"),
        ({"model_dir": "gs://bucket/run"}, "is refused"),
        ({"cpu_replicas": 3}, "does not divide"),
    ):
        with pytest.raises(InputError, match=message):
            plan(**{"data": photos} | settings)
    monkeypatch.setattr(machine, "memory", lambda: 1000)
    with pytest.raises(InputError, match="does not fit"):
        plan(photos)
