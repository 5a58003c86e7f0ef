"""From SIGTERM to a checkpoint in a bucket: python -m benchmarks.stop

The supervisor runs a worker, as in a pod. The emulator takes uploads at 100 MB/s.
"""

import os
import tempfile
import time
from pathlib import Path

from benchmarks import far_bucket, harness
from pipeline.storage import store
from tests import bucket, support

FLAGS = ["--data=sample", "--image_size=32", "--batch_size=16", "--log_steps=1", "--steps=100000"]
FLAGS += ["--defaults=classic", "--precision=float32"]
CASES = (("resnet34", "sgd"), ("resnet50", "adamw"))


def slowly(proxy: bucket.Proxy, body: bytes, forward: object = bucket.Proxy.forward) -> object:
    time.sleep(len(body) / far_bucket.BYTES_A_SECOND)
    return forward(proxy, body)  # type: ignore[operator]


def measure(model: str, optimizer: str) -> list[str]:
    with bucket.serve() as proxy, tempfile.TemporaryDirectory() as cache:
        os.environ |= {"STORAGE_EMULATOR_HOST": proxy.address, "NO_GCE_CHECK": "true"}
        proxy.fault = lambda *_: time.sleep(far_bucket.DELAY_SECONDS)
        flags = [f"--model={model}", f"--optimizer={optimizer}", f"--cache_dir={cache}", *FLAGS]
        worker = support.start("trainer.supervise", *flags, "--model_dir=gs://bucket/run")
        logs = Path(cache).glob
        support.wait_for(lambda: any(support.lines(x)[5:] for x in logs("runs/*/metrics.jsonl")))
        began = time.perf_counter()
        worker.terminate()
        status, seconds = support.finish(worker).returncode, time.perf_counter() - began
        [saved] = store.open_store("gs://bucket/run/checkpoints").objects()
    return [f"{model}, {optimizer}", f"{saved.size / 1e6:.0f}", f"{seconds:.1f}", str(status)]


if __name__ == "__main__":
    bucket.Proxy.forward = slowly
    harness.print_table(
        ["Run", "Checkpoint, MB", "Seconds", "Status"], [measure(*x) for x in CASES]
    )
