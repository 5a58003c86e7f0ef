import subprocess
import sys

import pytest

from pipeline.runtime import machine


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "50000 100000", "memory.max": "1073741824"},
        {
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1073741824",
        },
    ],
)
def test_a_containers_limits_count(files, tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    unlimited = machine.cores(), machine.memory()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (machine.cores(), machine.memory()) == (1, 2**30)
    for name in files:
        (tmp_path / name).write_text("-1\n" if "/" in name else "max 100000\n")
    assert (machine.cores(), machine.memory()) == unlimited


def test_a_command_starts_tensorflow_without_optional_packages_and_can_import_them_later():
    code = """
import gc, sys
from pipeline.runtime import command, machine
def main(given):
    machine.import_tensorflow()
    print("keras" in sys.modules, "sklearn" in sys.modules, gc.isenabled())
    import sklearn.metrics
command.run(main, "", [])
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout == "True False True\n"
