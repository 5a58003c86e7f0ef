"""Faults and signals lose nothing, hopeless runs come to an end, and advice can be followed."""

import contextlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import psutil
import pytest

import trainer
from pipeline.errors import Diverged, InputError, Stopped
from pipeline.runtime.flags import parse
from pipeline.storage import retry
from tests import support, workers
from trainer import main
from trainer.config.recipes import FLAGS
from trainer.jobs.supervisor import supervise
from trainer.runs import checkpoint


def saved_step():
    return checkpoint.Checkpoints(Path("run/checkpoints")).latest().metadata["progress"]["step"]


def begun(process, steps=5):
    goal = len(support.lines("run/metrics.jsonl")) + steps
    support.wait_for(lambda: len(support.lines("run/metrics.jsonl")) >= goal, process)
    return process


@pytest.mark.parametrize("part", ["", "val"])
def test_data_that_is_away_is_waited_for_and_then_the_run_saves(photos, monkeypatch, part):
    data = Path(shutil.copytree(photos, "data")).absolute()
    settings = {"data": data, "steps": 100, "eval_freq": 2, "accumulation_steps": 2}
    unbroken = trainer.train(support.config(model_dir="unbroken", **settings))

    def move_away(run):
        if run.step in (5, 45):
            (data / part).rename("away")
        if run.step == 5:
            threading.Timer(1, Path("away").rename, [data / part]).start()

    monkeypatch.setattr(retry, "SECONDS", 3)
    with monkeypatch.context() as patch, pytest.raises(Stopped, match="Cannot read") as caught:
        support.after_each_step(patch, move_away)
        trainer.train(support.config(**settings))
    assert f"saved at step {saved_step()}." in str(caught.value) and saved_step() >= 45
    if not part:
        with pytest.raises(Stopped, match="no longer there"):  # Exit 2 would end a whole Job.
            trainer.train(support.config(**settings))
    Path("away").rename(data / part)
    resumed = trainer.train(support.config(**settings))
    assert resumed | {"train_seconds": 0} == unbroken | {"train_seconds": 0}
    assert support.lines("run/validation.jsonl") == support.lines("unbroken/validation.jsonl")


def test_a_checkpoint_that_cannot_be_read_is_not_passed_over(photos, stop_at, monkeypatch):
    def fail(*_):
        raise OSError(5, "Input/output error")

    config = support.config(data=photos, checkpoint_steps=1)
    stop_at(3, config)
    monkeypatch.setattr(retry, "SECONDS", 0.1)
    monkeypatch.setattr(checkpoint, "load", fail)
    with pytest.raises(Stopped, match="Input/output error"):
        trainer.train(config)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2])
def test_other_stop_signals_save_too(photos, monkeypatch, number):
    def send(run):
        if run.step == 3:
            os.kill(os.getpid(), number)

    before = signal.signal(number, signal.SIG_DFL)
    support.after_each_step(monkeypatch, send)
    with pytest.raises(Stopped, match="saved at step 3"):
        trainer.train(support.config(data=photos))
    signal.signal(number, signal.SIG_IGN)  # As under nohup.
    assert trainer.train(support.config(data=photos, model_dir="other"))["step"] == 6
    signal.signal(number, before)


def test_a_closed_standard_error_ends_nothing(photos):
    flags = support.tiny_flags(photos, steps=10**5, eval_freq=1)
    process = begun(support.start("trainer.main", *flags, stdout=subprocess.DEVNULL))
    process.stderr.close()
    begun(process, 30).send_signal(signal.SIGHUP)  # Validations were printed meanwhile.
    assert process.wait(60) == 75 and saved_step() == support.lines("run/metrics.jsonl")[-1]["step"]

    flags = support.tiny_flags(photos, model_dir="other")
    assert support.command("trainer.main", *flags, preexec_fn=lambda: os.close(2)).returncode == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_the_trainer_saves_and_ends_with_its_supervisor(photos, number):
    process = begun(support.start("trainer.supervise", *support.tiny_flags(photos, steps=10**6)))
    [child] = psutil.Process(process.pid).children()
    process.send_signal(number)
    try:
        done = support.finish(process, 60)  # Its output ends only once the child has ended.
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    assert f"saved at step {saved_step():,}" in done.stderr


def test_the_supervisor_gives_up_after_its_limit(monkeypatch, capsys):
    support.write(Path("python"), b"#!/bin/sh\necho >>starts\nexit 75\n").chmod(0o755)
    monkeypatch.setattr("sys.executable", "./python")
    monkeypatch.setattr("pipeline.runtime.command.catch_stop_signals", lambda handler: None)
    assert supervise([]) == 1 and len(Path("starts").read_text()) == 30
    assert "Giving up after 30 restarts" in capsys.readouterr().err


def test_a_hang_that_repeats_is_not_retried_for_ever(photos):
    script = (
        "import sys, time, runpy\n"
        "from pipeline.runtime import machine; machine.import_tensorflow()\n"
        "from trainer.callbacks.tensorboard import TensorBoard\n"
        "TensorBoard.on_step = lambda _, run: time.sleep(999 * (run.step == 8))\n"
        "runpy.run_module('trainer.main', run_name='__main__')\n"
    )
    Path("hanging.py").write_text(script)
    flags = support.tiny_flags(photos, steps=20, hang_timeout=2, checkpoint_steps=3)
    assert "No progress for 2 s" in workers.finish([support.start("hanging", *flags)], 75)[0]
    assert "got no further" in workers.finish([support.start("hanging", *flags)], 1)[0]
    assert support.command("trainer.main", *flags).returncode == 0


@pytest.mark.parametrize("content", [b"{}", b"[1]", b'{"format": "mine"}', b"null", b"\xff", b""])
@pytest.mark.parametrize("names", [["run.json"], ["result.json"], ["run.json", "result.json"]])
def test_a_file_of_the_users_own_is_named_and_kept(photos, names, content):
    files = {support.write(Path("run", name), content): content for name in names}
    with pytest.raises(InputError, match=r"json.*no run wrote.*another --model_dir"):
        trainer.train(support.config(data=photos))
    assert files.items() <= support.snapshot("run").items()


def follow(*flags):
    """Runs trainer.main in this process, and returns the result."""
    given = parse(FLAGS, list(flags))
    main.main(dict(given))
    return json.loads(Path(given["model_dir"], "result.json").read_text())


def test_the_advice_after_a_nan_works(photos):
    # Each step multiplies the weights by 1 - rate * decay, which is -9 at first.
    flags = support.tiny_flags(photos, learning_rate=1, weight_decay=10, momentum=0, steps=200)
    with pytest.raises(Diverged) as caught:
        follow(*flags, "--checkpoint_steps=2")
    assert saved_step()
    advice = shlex.split(re.search(r"add: (.*)\. In the same", str(caught.value))[1])
    assert follow(*flags, *advice)["step"] == 200


def test_a_diverged_run_goes_on_at_a_lower_rate(photos, stop_at, monkeypatch):
    stop_at(3, support.config(data=photos, learning_rate=0.1))
    lower = support.config(data=photos, learning_rate=0.01, clip_norm=1)
    with pytest.raises(InputError, match="learning_rate was"):
        trainer.train(lower)
    with monkeypatch.context() as patch, pytest.raises(Diverged):
        patch.setattr("trainer.training.schedule.learning_rate", lambda *_, **__: float("inf"))
        trainer.train(support.config(data=photos, learning_rate=0.1))
    assert trainer.train(lower)["step"] == 6
    rates = [line["learning_rate"] for line in support.lines("run/metrics.jsonl")]
    assert min(rates[:3]) > 0.01 > max(rates[3:])


def test_the_advice_on_a_longer_run_works(photos):
    data = shutil.copytree(photos, "my photos")
    flags = support.tiny_flags(data, steps="auto", learning_rate=0.05, min_crop_area=0.6)
    first = follow(*flags, "--epochs=10")
    with pytest.raises(InputError, match=r"epochs was 10\.0, and is now 14\.0") as caught:
        follow(*flags, "--epochs=14")
    further = follow(*shlex.split(str(caught.value).partition("python -m trainer.main ")[2]))
    assert further["step"] == 30 and first["top1"] > 0.7
    assert further["top1"] > first["top1"] - 1.5 / first["examples"]  # One image may tip over.
    assert follow(*flags, "--epochs=14", "--model_dir=longer")["step"] == 105
