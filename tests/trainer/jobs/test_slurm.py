import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from pipeline.errors import InputError
from tests import slurm as daemons
from tests import support, workers
from tests.trainer.jobs.test_kubernetes import render
from trainer.distributed import cluster, slurm

DISCOVER = """
import json, os
from trainer.distributed import cluster
found = cluster.discover("multi_worker")
print(json.dumps([found.index, found.addresses, os.environ["CUDA_VISIBLE_DEVICES"]]))
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("-- --data=absent", "--data=absent does not exist"),
        ("-- --config=imagenet", "has no data"),
        ("-- --model=resnet43", "Did you mean"),
        ("-- --model_dir=/dev/null/run", "Cannot write"),
        ("--volume=v --", "--volume is for Kubernetes"),
        ("--queue=a;b --", "name of a partition"),
    ],
)
def test_launch_refuses(words, message):
    with pytest.raises(InputError, match=message):
        render("--scheduler=slurm", *words.split())


def test_multi_worker_without_a_cluster_is_an_error():
    with pytest.raises(InputError, match="found no cluster"):
        cluster.discover("multi_worker")


def test_in_a_container_the_nodes_go_by_their_names(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    step = {"STEP_NODELIST": "a[09-10],b", "STEP_TASKS_PER_NODE": "2(x2),1", "PROCID": "2"}
    for name, value in (step | {"NODEID": "1"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    found = cluster.discover()
    assert [found.endpoint(n)[0] for n in range(5)] == ["a09", "a09", "a10", "a10", "b"]
    assert (found.index, len(set(found.addresses))) == (2, 5)
    monkeypatch.setenv("SLURM_NODEID", "2")
    with pytest.raises(InputError, match="--distribution=block"):
        cluster.discover()
    assert list(slurm.expand("r[1-2]n[8,10]x,c")) == ["r1n8x", "r1n10x", "r2n8x", "r2n10x", "c"]


@pytest.fixture
def run(tmp_path):
    if not shutil.which("slurmctld", path=daemons.PATH) or os.geteuid():
        pytest.skip("needs root, and Debian's slurmctld, slurmd and slurm-client")
    with daemons.start(tmp_path) as run:
        yield run


def test_tasks_find_each_other_and_their_own_gpus(run):
    for words, cards in {
        "--ntasks-per-node=1 --gres=gpu:2": ["0,1", "0,1"],
        "--ntasks-per-node=2 --gres=gpu:2": ["0", "1", "0", "1"],
        "--ntasks-per-node=2 --gpus-per-task=1": ["0", "1", "0", "1"],
        "--ntasks-per-node=1": ["-1", "-1"],
    }.items():
        printed = run("srun", "--nodes=2", *words.split(), sys.executable, "-c", DISCOVER)
        indices, addresses, seen = zip(*sorted(map(json.loads, printed.splitlines())), strict=True)
        assert (list(indices), list(seen)) == (list(range(len(cards))), cards)
        assert all(own == addresses[0] for own in addresses) and len(set(addresses[0])) == len(
            cards
        )


def test_a_job_that_is_warned_queues_itself_and_ends_with_the_unbroken_weights(run, photos):
    settings, name = workers.AUGMENTED | {"steps": 300}, "it's $(id) `x` %j\n#SBATCH \\"
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)
    flags = support.tiny_flags(photos, model_dir=f"node0/{name}", **settings)
    script = render("--scheduler=slurm", "--workers=2", "--gpus=0", "--env=A=$(id)", "--", *flags)
    job = run("sbatch", "--parsable", input=script)

    def wait(condition):
        support.wait_for(lambda: condition() or run.job(job)["JobState"] == "FAILED", pause=0.1)

    wait(lambda: workers.logged(name))
    run("scancel", "--signal=USR1", job)  # As `--signal` does before the time limit.
    wait(lambda: run.job(job)["JobState"] == "PENDING")
    stopped_at = len(workers.logged(name))
    run("scontrol", "update", f"JobId={job}", "StartTime=now")  # Or it waits for two minutes.
    wait(lambda: run.job(job)["JobState"] == "COMPLETED")
    said = Path(f"resnet-{job}.out").read_text()
    assert f"Resuming from step {stopped_at}." in said and 0 < stopped_at < 300, said
    assert run.job(job)["Restarts"] == "1" and workers.result(name) == workers.result("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("event", "state"),
    [("time limit", "PENDING"), ("scontrol requeue", "PENDING"), ("scancel", "CANCELLED")],
)
def test_a_job_saves_however_it_is_ended(run, photos, event, state):
    flags = support.tiny_flags(photos, model_dir="node0/run", steps=10**6, log_steps=20)
    script = render("--scheduler=slurm", "--workers=2", "--gpus=0", "--", *flags)
    job = run("sbatch", "--parsable", "--time=60", input=script)
    support.wait_for(workers.logged, pause=0.1)
    shorten = f"scontrol update TimeLimit=2 JobId={job}"
    run(*(shorten if event == "time limit" else f"{event} {job}").split())
    support.wait_for(
        lambda: run.job(job)["JobState"] == state and not run("squeue", "-h", "-tCG"), pause=0.3
    )
    assert "Stopped and saved at step" in Path(f"resnet-{job}.out").read_text()
    assert (run.job(job)["JobState"], run.job(job)["Restarts"]) == (
        state,
        str(int(state == "PENDING")),
    )
