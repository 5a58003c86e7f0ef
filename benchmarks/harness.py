"""Runs each contender in a process of its own, and installs the peers under `.peers/`."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pipeline.runtime.text import markdown_table

ROOT = Path(__file__).parent.parent
PYTORCH = ["torch==2.16.0", "torchvision==0.29.2"]
ENVIRONMENTS = {
    "torch": [*PYTORCH, "timm"],
    # FFCV compiles against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config.
    "loaders": [*PYTORCH, "numba", "opencv-python-headless", "ffcv", "nvidia-dali-cuda130"],
    "streaming": [*PYTORCH, "mosaicml-streaming"],
    "jax": ["jax"],
    "garden": ["tf-models-official", "numpy<2.6"],  # TensorFlow cannot be imported beside 2.6.
}
# Model Garden needs TensorFlow 2.20, and MosaicML needs NumPy 2.1. Neither is built for 3.14.
OLDER_PYTHON = {"garden": "python3.13", "streaming": "python3.13"}
# What we set for ourselves: oneDNN, and an allocator that keeps freed memory for the next step.
AT_THEIR_BEST: dict[str, Any] = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "MALLOC_TRIM_THRESHOLD_": str(2**32 - 1),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TOP_PAD_": str(2**26),
}


def python(environment: str | None) -> str:
    """The interpreter of a peer's environment, or the project's own for None."""
    if environment is None:
        return sys.executable
    folder = ROOT / ".peers" / environment
    interpreter = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        base = OLDER_PYTHON.get(environment, sys.executable)
        subprocess.run([base, "-m", "venv", "--clear", folder], check=True)
        subprocess.run(
            [interpreter, "-m", "pip", "install", *ENVIRONMENTS[environment]], check=True
        )
        (folder / "installed").touch()
    return interpreter


def call(
    environment: str | None,
    function: str,
    *arguments: Any,
    within: Sequence[str] = (),
    **variables: str,
) -> Any:
    """Calls `module:function` in a new process, `within` a command such as taskset.

    Arguments and result travel as JSON.
    """
    module, name = function.split(":")
    code = (
        f"import json, os, sys, {module}\n"
        f"print('\\n' + json.dumps({module}.{name}(*json.loads(sys.argv[1]))), flush=True)\n"
        "os._exit(0)"
    )
    # A peer must not inherit the switches that importing our packages sets.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    words = [*within, python(environment), "-c", code, json.dumps(arguments)]
    return json.loads(_output(function, words, inherited | variables).splitlines()[-1])


def timed(module: str, *flags: object, **variables: str) -> tuple[float, str]:
    """The wall time of one of our commands, from start to exit, and what it printed."""
    began = time.perf_counter()
    printed = _output(
        module, [sys.executable, "-m", module, *map(str, flags)], os.environ | variables
    )
    return time.perf_counter() - began, printed


def _output(name: str, words: list[str], env: dict[str, str] | None = None) -> str:
    done = subprocess.run(words, cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{name} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def train(*flags: object, workers: int = 1) -> dict[str, Any]:
    """The result of a run in a scratch folder, with its `seconds` and the `lines` it logged."""
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(workers)
        ]
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:

        def worker(index: int) -> float:
            own = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            return timed("trainer.main", f"--model_dir={folder}", *flags, TF_CONFIG=own)[0]

        seconds = max(pool.map(worker, range(workers)))
        result = json.loads(Path(folder, "result.json").read_text())
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return result | {"seconds": seconds, "lines": list(map(json.loads, lines))}


def kept(path: Path, measure: Callable[..., Any], *arguments: Any) -> Any:
    """The measurement in a JSON file, made first if there is none. So long jobs can go on."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(*arguments)))
    return json.loads(path.read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    print(markdown_table(header, rows), flush=True)
