"""Runs each contender in a process of its own, and installs the peers under `.peers/`."""

import itertools
import json
import os
import subprocess
import sys
import venv
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
ENVIRONMENTS = {
    "torch": ["torch==2.14.1", "torchvision==0.29.1", "timm"],
    # FFCV compiles against Debian's libopencv-dev, libturbojpeg0-dev and pkg-config.
    "loaders": [
        "torch==2.14.1",
        "torchvision==0.29.1",
        "numba",
        "opencv-python-headless",
        "ffcv",
        "nvidia-dali-cuda130",
    ],
    "garden": ["tf-models-official"],
}


def python(environment: str | None) -> str:
    """The interpreter of a peer's environment, or the project's own for None."""
    if environment is None:
        return sys.executable
    folder = ROOT / ".peers" / environment
    interpreter = str(folder / "bin" / "python")
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run(
            [interpreter, "-m", "pip", "install", *ENVIRONMENTS[environment]], check=True
        )
        (folder / "installed").touch()
    return interpreter


def call(environment: str | None, function: str, *arguments: Any, **variables: str) -> Any:
    """Calls `module:function` in a new process. Arguments and result travel as JSON."""
    module, name = function.split(":")
    code = (
        f"import json, os, sys, {module}\n"
        f"print('\\n' + json.dumps({module}.{name}(*json.loads(sys.argv[1]))), flush=True)\n"
        "os._exit(0)"
    )
    # A peer must not inherit the switches that importing our packages sets.
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    done = subprocess.run(
        [python(environment), "-c", code, json.dumps(arguments)],
        cwd=ROOT,
        env=inherited | variables,
        capture_output=True,
        text=True,
        check=False,
    )
    if done.returncode:
        sys.exit(f"{function} failed:\n{done.stderr[-4000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """As Markdown, ready for the docs."""
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
