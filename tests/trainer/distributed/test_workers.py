import contextlib
import json
import os
import re
import resource
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import pytest

import trainer
from pipeline.errors import Failure, InputError
from tests import support, workers
from tests.bucket import free_port
from trainer.distributed import cluster
from trainer.runs import checkpoint


def saved_step(folder="node0/run/checkpoints"):
    return checkpoint.Checkpoints(Path(folder)).latest().metadata["progress"]["step"]


@pytest.mark.slow
def test_stops_and_kills_end_with_the_unbroken_runs_weights(tmp_path):
    support.write_folders(tmp_path, support.examples(80))
    for path in sorted(tmp_path.glob("*/*"))[5::200]:  # Only decoding shows that these are broken.
        path.write_bytes(path.read_bytes().replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\xff"))
    deeper = Path("deeper.yaml").absolute()
    deeper.write_text(support.TINY_YAML.replace("[1, 8, 1]", "[2, 8, 1]"))
    settings = workers.AUGMENTED | support.METHODS | {"steps": 400, "eval_freq": 4, "model": deeper}
    settings |= {"shallow_until": 0.9, "resize_at": 0.9}
    workers.finish(workers.start(tmp_path, model_dir="unbroken", **settings), 0)

    processes = workers.start(tmp_path, **settings)
    workers.advance(processes, 10)
    processes[1].terminate()
    stopped_at = {
        re.search(r"at step (\d+)", line)[1] for line in workers.finish(processes, 75, 30)
    }
    assert stopped_at == {str(saved_step())} == {str(workers.logged()[-1]["step"])}

    for victim in (1, 0):
        processes = workers.start(tmp_path, checkpoint_steps=1, **settings)
        workers.advance(processes, 10)
        support.wait_for(lambda: any(Path("node0/run/checkpoints").glob(".*.partial")), *processes)
        processes[victim].kill()
        assert f"Lost worker {victim}" in workers.finish([processes[1 - victim]], 75, 30)[0]
        support.finish(processes[victim])

    workers.finish(workers.start(tmp_path, **settings), 0)
    assert workers.result() == workers.result("unbroken")
    assert len(workers.result()["skipped"]) == 2
    assert [line["step"] for line in workers.logged()] == list(range(1, 401))
    assert not any(Path("node1").iterdir())

    # Finished: alone with the folder in sight, or told by the chief without.
    shared = str(Path("node0/run").absolute())
    for layout in ({"only": [0]}, {"only": [1], "model_dir": shared}, {}):
        lines = workers.finish(workers.start(tmp_path, **layout, **settings), 0, 60)
        assert all("already finished" in line for line in lines)


def test_ctrl_c_during_evaluation_and_a_restart_at_another_size():
    x, y = support.fashion(100)
    np.savez("d.npz", x_train=x, y_train=y, x_test=np.tile(x, (30, 1, 1)), y_test=np.tile(y, 30))
    data, settings = Path("d.npz").absolute(), {"sync_bn": True, "batch_size": 24, "steps": 20}
    processes = workers.start(data, 3, eval_freq=1, **settings)
    workers.advance(processes, 13)  # The end of the first epoch.
    processes[0].send_signal(signal.SIGINT)
    workers.finish(processes, 75, 30)
    assert (saved_step(), support.lines("node0/run/validation.jsonl")) == (13, [])

    resumed = trainer.train(
        support.config(data=data, model_dir="node0/run", cpu_replicas=2, **settings)
    )
    alone = trainer.train(support.config(data=data, model_dir="node0/alone", **settings))
    losses = [[line["loss"] for line in workers.logged(run)] for run in ("run", "alone")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert (resumed["examples"], resumed["loss"]) == (9000, pytest.approx(alone["loss"], abs=1e-2))


@pytest.mark.parametrize("fault", ["frozen", "stuck"])
def test_a_hang_ends_all_and_says_where_they_stood(photos, fault):
    copy = Path(shutil.copytree(photos, "copy")).absolute()
    processes = workers.start(
        photos, steps=10**5, hang_timeout=4, join_timeout=120, extra={1: [f"--data={copy}"]}
    )
    workers.advance(processes, 5)
    if fault == "frozen":
        processes[1].send_signal(signal.SIGSTOP)
        [line] = workers.finish(processes[:1], 75, 30)
        processes[1].send_signal(signal.SIGCONT)
        workers.finish(processes[1:], 75, 30)
    else:
        os.mkfifo("pipe")  # Opening it blocks for good, as a dead network disk does.
        os.replace("pipe", min(copy.glob("train/*/*")))
        line = workers.finish(processes, 75, 30)[1]
        assert re.search(r"Worker 1: after step \d+, in pipeline\.loading\.", line)
    assert "for 4 s" in line and re.search(r"Worker 0(, 1)?: after step \d+", line)


@pytest.mark.slow
def test_a_frozen_worker_gets_the_whole_time_out(photos):
    processes = workers.start(photos, steps=10**5)
    workers.advance(processes, 5)
    processes[1].send_signal(signal.SIGSTOP)
    time.sleep(16)  # TensorFlow's own limit is 10 s.
    processes[1].send_signal(signal.SIGCONT)
    workers.advance(processes, 20)
    processes[1].send_signal(signal.SIGUSR1)
    assert all("Stopped and saved" in line for line in workers.finish(processes, 75, 30))


@pytest.mark.slow
def test_a_worker_that_loses_its_disk_has_the_chief_save(photos):
    copy = Path(shutil.copytree(photos, "copy")).absolute()
    settings = {"steps": 600, "hang_timeout": 6, "join_timeout": 120, "accumulation_steps": 2}
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)
    processes = workers.start(photos, extra={1: [f"--data={copy}"]}, **settings)
    workers.advance(processes, 5)
    copy.rename("away")
    for line in workers.finish(processes, 75, 30):
        assert f"Cannot read {copy}" in line and f"saved at step {saved_step()}." in line
    assert saved_step() == workers.logged()[-1]["step"]
    Path("away").rename(copy)
    workers.finish(workers.start(photos, extra={1: [f"--data={copy}"]}, **settings), 0)
    assert workers.result() == workers.result("unbroken")


def test_a_worker_that_cannot_validate_has_the_chief_save(photos):
    copy = Path(shutil.copytree(photos, "copy")).absolute()
    settings = {"steps": 10**5, "eval_freq": 10, "hang_timeout": 4, "join_timeout": 120}
    processes = workers.start(photos, extra={1: [f"--data={copy}"]}, **settings)
    workers.advance(processes, 5)
    (copy / "val").rename("away")
    assert all(f"saved at step {saved_step():,}." in x for x in workers.finish(processes, 75, 60))
    scored = support.lines("node0/run/validation.jsonl")
    assert all(line["examples"] == 21 and line["step"] < saved_step() for line in scored)


def test_silent_connections_do_not_keep_workers_out():
    addresses = tuple(f"127.0.0.1:{free_port()}" for _ in range(2))
    chief = cluster.Cluster(addresses, 0)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as probes:
        met = pool.submit(cluster.meet, chief, 10)
        time.sleep(0.5)
        for words in [b"", b"GET / HTTP/1.1\r\n", b"r"] * 10:
            probes.enter_context(socket.create_connection(chief.endpoint(0))).sendall(words)
        assert list(cluster.meet(cluster.Cluster(addresses, 1), 5)) == [0]
        assert list(met.result()) == [1]


def test_workers_that_disagree_all_exit_2(photos):
    shutil.copytree(photos, "copy")
    min(Path("copy").glob("train/*/*")).unlink()
    extra = {1: ["--seed=5", f"--data={Path('copy').absolute()}"]}
    for line in workers.finish(workers.start(photos, extra=extra), 2):
        assert "seed is 0 on the chief, but 5" in line
        assert "training examples is 60 on the chief, but 59" in line


@pytest.mark.parametrize(("index", "awaited"), [(0, r"worker 1 \(127"), (1, "the chief")])
def test_the_wait_for_a_peer_is_bounded(photos, index, awaited):
    [line] = workers.finish(workers.start(photos, only=[index], hang_timeout=1), 1, 60)
    assert re.search(f"waited 1 s in vain for {awaited}", line)


def test_reading_the_data_never_times_out(photos, bucket):
    remote = support.upload(photos, "gs://bucket/data")
    slow = iter([2.0] * 3)
    bucket.fault = lambda method, path: time.sleep(next(slow, 0)) if "alt=media" in path else None
    processes = workers.start(
        photos, hang_timeout=3, join_timeout=120, extra={1: [f"--data={remote.url}"]}
    )
    workers.finish(processes, 0)
    assert next(slow, None) is None and workers.result()["examples"] == 21


def test_workers_wait_for_the_last_and_for_one_that_gave_up():
    addresses = tuple(f"127.0.0.1:{free_port()}" for _ in range(3))
    with ThreadPoolExecutor() as pool:
        chief = pool.submit(cluster.meet, cluster.Cluster(addresses, 0), 30)
        with pytest.raises(Failure, match="a worker that it awaits"):
            cluster.meet(cluster.Cluster(addresses, 1), 1)
        last = pool.submit(cluster.meet, cluster.Cluster(addresses, 2), 30)
        assert not wait([chief, last], timeout=1).done
        assert list(cluster.meet(cluster.Cluster(addresses, 1), 30)) == list(last.result()) == [0]
        assert sorted(chief.result()) == [1, 2]


def test_a_name_that_dns_learns_late_is_waited_for(monkeypatch):
    chief, real = cluster.Cluster((f"localhost:{free_port()}", "late:1"), 0), socket.getaddrinfo
    answers = iter([False, False, True])

    def lookup(host, *arguments):
        if host == "late" and not next(answers, False):
            raise socket.gaierror
        return real("127.0.0.1", *arguments)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    with ThreadPoolExecutor() as pool:
        pool.submit(cluster.meet, cluster.Cluster((chief.addresses[0], "localhost:1"), 1), 20)
        assert list(cluster.meet(chief, 20)) == [1]
        kept = pool.submit(
            cluster.meet, cluster.Cluster((chief.addresses[0], "localhost:1"), 1), 20
        )
        with pytest.raises(Failure, match="DNS to know late:1"):
            cluster.meet(chief, 2)
        assert list(kept.result()) == [0]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, (1, 0)),
        ({"cluster": {"worker": ["a:1", "b:1", "c:1"]}}, (3, 2)),
        ({"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}, (2, 1)),
        (
            {
                "cluster": {"chief": ["a:1"], "worker": ["b:1"]},
                "task": {"type": "worker", "index": 0},
            },
            (2, 1),
        ),
        (
            {
                "cluster": {"chief": ["a:1"], "worker": ["b:1"]},
                "task": {"type": "chief", "index": 0},
            },
            (2, 0),
        ),
        ({"cluster": {"worker": ["a:1", "b:1"]}}, "no task 2"),
        ({"cluster": {"worker": ["a", "b", "c"]}}, "host:port"),
        ({"cluster": {"ps": ["a:1"]}}, "not ps"),
        ([], "TF_CONFIG cannot be used"),
    ],
)
def test_discovery(config, expected, monkeypatch):
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    monkeypatch.setenv("JOB_COMPLETION_INDEX", "2")
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            cluster.discover()
    else:
        assert (cluster.discover().size, cluster.discover().index) == expected


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_stay_whole(photos):
    process = support.start(
        "trainer.main", *support.tiny_flags(photos, steps=10**5, checkpoint_steps=5, log_steps=1000)
    )
    support.wait_for(lambda: len(list(Path("run/checkpoints").glob("step-*"))) > 1, process)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    [line] = workers.finish([process], 1)
    assert line.startswith("Cannot write") and "Earlier files are whole" in line
    kept = list(Path("run/checkpoints").iterdir())
    assert len(kept) == 2 and all(map(checkpoint.read, kept))


def test_several_devices_on_each_of_several_workers_learn_what_one_device_learns(photos):
    """The layout of a cluster of GPU nodes: stages, loader workers and several steps a call."""
    settings = {"batch_size": 16, "steps": 24, "log_steps": 12, "learning_rate": 0.01, "mixup": 0.2}
    processes = workers.start(photos, cpu_replicas=2, loader_workers=1, sync_bn=True, **settings)
    alone = trainer.train(support.config(data=photos, model_dir="node0/alone", **settings))
    assert "4 x CPU (multi_worker, 2 workers)" in processes[0].communicate()[1]
    losses = [[line["loss"] for line in workers.logged(run)] for run in ("run", "alone")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3) and processes[1].wait(30) == 0
    assert (workers.result()["examples"], workers.result()["loss"]) == (
        21,
        pytest.approx(alone["loss"], abs=1e-2),
    )


@pytest.mark.slow
def test_compiled_stages_with_16_bit_sums_resume_exactly(photos):
    settings = {"precision": "bfloat16", "xla": True, "cpu_replicas": 2, "clip_norm": 1}
    settings |= {"batch_size": 32, "steps": 300, "log_steps": 10}
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)
    assert "reduce_precision: bfloat16" in Path("node0/unbroken/config.yaml").read_text()
    processes = workers.start(photos, **settings)
    workers.advance(processes, 3)
    processes[1].terminate()
    workers.finish(processes, 75, 30)
    workers.finish(workers.start(photos, **settings), 0)
    assert workers.result() == workers.result("unbroken")
