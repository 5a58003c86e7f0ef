"""The loader's worker processes."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from pipeline.errors import InputError, ReadFailure, Stopped
from pipeline.loading import loader as loading
from pipeline.loading import workers as pool
from pipeline.loading.workers import Workers
from pipeline.storage import retry
from tests import support, workers
from tests.pipeline.loading.test_loader import loader

SETTINGS = workers.AUGMENTED | {"image_size": 24, "size": 10}


def everything(source, stream):
    batches = list(source.iterate(stream))  # Kept, so no block may be used twice.
    return {name: np.concatenate([x[name] for x in batches]).tobytes() for name in batches[0]}


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("in_memory", [False, True])
def test_batches_do_not_depend_on_the_workers(photos, monkeypatch, in_memory):
    found, data = [], {"arrays": support.fashion(9)} if in_memory else {"data": photos}
    for count, task in ((0, 256), (1, 256), (3, 4)):
        monkeypatch.setattr(loading, "TASK_IMAGES", task)
        with Workers(count) as own, loader(workers=own, **data, **SETTINGS) as source:
            streams = source.training(7, 200, draws=3), source.training(0, 20, 16), source.scoring()
            found.append([everything(source, stream) for stream in (*streams, streams[-1])])
            assert len(own.processes) == count
    assert found[0] == found[1] == found[2]


def test_batches_reach_tensorflow_without_a_copy_and_blocks_are_used_again(photos):
    with Workers(1) as own, loader(photos, workers=own, image_size=32) as source:
        maps = []
        for batch in source.iterate(source.training(0, 4000)):
            maps.append(np.asarray(memoryview(batch["images"])).ctypes.data)
        shared = [
            x.addr.split("-")
            for x in psutil.Process().memory_maps(False)
            if "memfd:batches" in x.path
        ]
        assert all(any(int(a, 16) <= x < int(b, 16) for a, b in shared) for x in set(maps))
        assert len(set(maps)) < 20


def test_a_killed_worker_is_replaced_and_no_batch_changes(photos, caplog):
    expected = everything(alone := loader(photos, **SETTINGS), alone.training(0, 400))["images"]
    with Workers(2) as own, loader(photos, workers=own, **SETTINGS) as source:
        images = []
        for number, batch in enumerate(source.iterate(source.training(0, 400))):
            images.append(batch["images"].numpy().tobytes())
            if number == 9:
                own.processes[0].process.kill()
                own.processes[1].process.terminate()  # As a scheduler does to all: it is ignored.
    assert b"".join(images) == expected and caplog.text.count("is replaced") == 1


def test_workers_that_keep_dying_stop_the_work(photos, monkeypatch):
    monkeypatch.setattr(pool.sys, "executable", shutil.which("false"))
    with (
        Workers(1) as own,
        pytest.raises(Stopped, match="3 times"),
        loader(photos, workers=own) as source,
    ):
        everything(source, source.training(0, 8))


def test_faults_in_a_worker_reach_the_trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "SECONDS", 0.1)
    files = sorted(support.write_folders(tmp_path, support.examples(40)).glob("*/*"))
    with Workers(1) as own:
        source = loader(tmp_path, workers=own, image_size=16)
        files[7].write_bytes(bytes(files[7].stat().st_size))
        everything(source, source.training(0, 120))
        assert list(source.renderer.skipped) == [source.split.name(7)]
        files[8].write_bytes(bytes(files[8].stat().st_size))
        with pytest.raises(InputError, match="More than 1 %"):
            source.training(0, 120).require(30)
        for path in files:
            path.unlink()
        with pytest.raises(ReadFailure, match="No such file"), source:
            everything(source, source.training(0, 8))


def test_a_script_needs_no_guard_and_no_worker_outlives_it(photos):
    script = Path("script.py")
    script.write_text(
        "import trainer\nfrom tests import support\nprint('began', flush=True)\n"
        f"trainer.train(support.config(data='{photos}', steps=10**6, loader_workers=2))"
    )
    environment = os.environ | {"PYTHONPATH": str(support.ROOT)}
    process = subprocess.Popen(
        [sys.executable, script], env=environment, stdout=subprocess.PIPE, text=True
    )
    support.wait_for(lambda: len(support.lines("run/metrics.jsonl")) > 3, process)
    children = psutil.Process(process.pid).children()
    mapped = [part.path for child in children for part in child.memory_maps()]
    assert len(children) == 2 and not any("/dev/shm" in x or "tensorflow" in x for x in mapped)
    process.send_signal(signal.SIGKILL)
    assert support.finish(process).stdout == "began\n"
    support.wait_for(lambda: not any(map(is_alive, children)), timeout=5)


def test_only_long_work_starts_workers(photos):
    with Workers() as own, loader(photos, workers=own) as files:
        files.training(0, 100)
        loader(arrays=support.fashion(5), workers=own).training(0, 10**6)
        assert not own.processes
        files.training(0, 10**6)
        assert own.processes
