"""Real workers on loopback. Each has a working folder of its own, as if on a node of its own."""

import json
from pathlib import Path

from tests import support
from tests.bucket import free_port

AUGMENTED = {
    "randaugment": 5,
    "color_jitter": 0.3,
    "random_erasing": 0.3,
    "mixup": 0.2,
    "cutmix": 1,
}


def start(data, count=2, only=None, extra=None, variables=None, **settings):
    """`model_dir` is relative to each worker's folder. `extra` and `variables` go by worker."""
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(count)]}
    usual = {"model": Path("tiny.yaml").absolute(), "strategy": "multi_worker"}
    flags = support.tiny_flags(data, **usual | settings)
    processes = []
    for index in only or range(count):
        Path(f"node{index}").mkdir(exist_ok=True)
        env = {
            "TF_CONFIG": json.dumps(
                {"cluster": cluster, "task": {"type": "worker", "index": index}}
            )
        }
        env |= variables[index] if variables else {}
        own = (extra or {}).get(index, [])
        processes.append(support.start("trainer.main", *flags, *own, env=env, cwd=f"node{index}"))
    return processes


def finish(processes, status, timeout=240):
    """Each worker's last line, once all have exited with `status`."""
    try:
        done = [support.finish(process, timeout) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [d.returncode for d in done] == [status] * len(done), [d.stderr for d in done]
    return [d.stderr.splitlines()[-1] for d in done]


def logged(run="run"):
    return support.lines(f"node0/{run}/metrics.jsonl")


def advance(processes, steps):
    """Waits until `steps` more than ever before have been logged."""
    goal = len(logged()) + steps
    support.wait_for(lambda: len(logged()) >= goal, *processes)


def result(run="run"):
    return json.loads(Path(f"node0/{run}/result.json").read_text()) | {"train_seconds": None}
