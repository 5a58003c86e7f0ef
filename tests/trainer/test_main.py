import contextlib
import dataclasses
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import pytest

import trainer
from pipeline.runtime import machine
from tests import support


def main(*flags, **options):
    return support.command("trainer.main", *flags, **options)


def test_help_lists_every_setting_without_loading_tensorflow():
    done = main("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert all(f"--{field.name}\n" in done.stdout for field in dataclasses.fields(trainer.Config))
    examples, common, *groups = re.split(r"\n\n(?=\S.*:\n  --)", done.stdout)
    assert (examples.count("python -m"), common.count("\n  --"), len(groups)) == (3, 13, 11)
    assert "yaml" in done.stderr and "tensorflow" not in done.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch-size=4"], "Did you mean batch_size?"),
        (["--lr=1"], "Did you mean learning_rate?"),
        (["--rate=1"], "learning_rate"),
        (["--epochs=-1"], "epochs must be above 0"),
        (["--epochs"], "--epochs"),
        (["--data="], "--data is empty"),
        (["photos"], "Unexpected argument 'photos'"),
        (["--config=mnst"], "Did you mean mnist?"),
        (["--config=imagenet"], "Pass --data"),
        (["--data=absent"], "absent does not exist"),
        (["--data=."], "Found no labelled images"),
        (["--cpu_replicas=3", "--batch_size=64"], "--batch_size=63"),
    ],
)
def test_mistakes_exit_2_with_a_short_message(flags, message):
    done = main(*flags)
    assert (done.returncode, done.stdout) == (2, "")
    lines = [x for x in done.stderr.splitlines() if not x.startswith(("Data: ", "  "))]
    assert message in lines[-1] and len(lines) <= 2
    assert len(done.stderr.splitlines()[-1]) < 400


def test_a_loss_that_is_not_finite_exits_3(photos):
    done = main(*support.tiny_flags(photos, learning_rate=1e30))
    assert done.returncode == 3 and "no longer finite" in done.stderr.splitlines()[-1]


def test_signals_kills_and_a_second_process_change_nothing(photos):
    settings = {"steps": 900, "checkpoint_steps": 7}
    flags = support.tiny_flags(photos, **settings)
    for number, status in ((signal.SIGINT, 75), (signal.SIGKILL, -9)):
        goal = len(support.lines("run/metrics.jsonl")) + 20
        process = support.start("trainer.main", *flags)
        support.wait_for(lambda n=goal: len(support.lines("run/metrics.jsonl")) > n, process)
        process.send_signal(signal.SIGSTOP)
        with pytest.raises(ValueError, match="Another process is training"):
            trainer.train(support.config(data=photos, **settings))
        process.send_signal(number)
        process.send_signal(signal.SIGCONT)
        assert support.finish(process).returncode == status
    done = main(*flags)
    assert done.returncode == 0 and "Resuming from step" in done.stderr
    assert [line["step"] for line in support.lines("run/metrics.jsonl")] == list(range(1, 901))
    unbroken = trainer.train(support.config(data=photos, model_dir="unbroken", **settings))
    assert (
        json.loads(Path("run/result.json").read_text())["weights_sha256"]
        == unbroken["weights_sha256"]
    )


def test_a_terminal_gets_a_bar(photos):
    reader, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    process = support.start("trainer.main", *support.tiny_flags(photos), stderr=terminal)
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(reader, 4096):
            shown += chunk
    assert support.finish(process).returncode == 0
    bar = [part for part in shown.decode().split("\r") if "100%|" in part][-1]
    assert all(word in bar for word in ("6/6", "loss", "images/s", "left"))


def test_a_wheel_from_a_git_url_runs_the_main_job_quietly_from_any_folder(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        support.ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info")
    )
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    ]
    for step in (
        [*git, "init"],
        [*git, "add", "."],
        [*git, "commit", "-m", "all"],
        [*pip, "--target", site, f"git+file://{source}"],
    ):
        subprocess.run(step, check=True, capture_output=True)
    assert {"sample.yaml", "fashion_mnist.npz", "NOTICE"} <= {path.name for path in site.rglob("*")}

    flags = ["--strategy=mirrored", "--cpu_replicas=2", "--steps=2", "--batch_size=32"]
    done = main(*flags, env={"PYTHONPATH": str(site)})
    assert (done.returncode, done.stdout) == (0, "")
    sample, _, classes, _, headline, *steps, last = done.stderr.splitlines()
    assert "10 classes: Ankle boot (500)" in classes
    assert "built-in sample" in sample and "--data=" in sample
    precision = "bfloat16" if machine.has_bfloat16() else "float32"
    assert f"resnet34 on 2 x CPU (mirrored), {precision}, XLA off" in headline
    assert "batch 32" in headline
    assert all(line.startswith("step ") for line in steps) and last.startswith("Finished")
    assert json.loads(Path("runs/sample/result.json").read_text())["examples"] == 1000
