"""A batch that does not fit. A GPU's errors are simulated here, and real in tests/gpu."""

import dataclasses
from pathlib import Path

import pytest
import tensorflow as tf

import trainer
from benchmarks import ours
from pipeline.errors import InputError
from pipeline.runtime import machine
from tests import support
from trainer.distributed import devices
from trainer.training import memory

XLA_ERROR = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 12 GiB"


def test_the_passes_are_chosen_stored_and_kept_on_a_larger_machine(monkeypatch, stop_at, caplog):
    data, settings = support.fashion(20), {"batch_size": 48, "cpu_replicas": 2}
    caplog.set_level("INFO", "trainer")
    given = trainer.train(support.config(accumulation_steps=3, model_dir="given", **settings), data)
    with monkeypatch.context() as patch:
        patch.setattr(machine, "memory", lambda: 500_000)  # An image takes 18,432 bytes.
        stop_at(3, support.config(**settings), data)
    assert "split into 3 passes of 8 images" in caplog.text
    assert "accumulation_steps: 3" in Path("run/config.yaml").read_text()
    assert (
        trainer.train(support.config(**settings), data)["weights_sha256"] == given["weights_sha256"]
    )


def test_a_device_is_asked_by_a_rehearsal_that_changes_nothing(monkeypatch):
    x, y = support.fashion(20)
    config = support.config(batch_size=48, cpu_replicas=2, mixup=1, stochastic_depth=0.1)
    run, _ = ours.assemble(config, {"x_train": x, "y_train": y})
    cards = dataclasses.replace(devices.set_up(run.settings.devices), on_gpu=True)
    before, inputs, room = run.snapshot().arrays, run.step.backward._inputs, 9

    def with_little_room(batch):
        if batch["images"].shape[0] > room:
            raise tf.errors.InternalError(None, None, XLA_ERROR)
        return inputs(batch)

    monkeypatch.setattr(run.step.backward, "_inputs", with_little_room)
    assert memory.fewest_passes(run.step, run.loaders["train"].split, cards) == 3
    assert all((array == before[name]).all() for name, array in run.snapshot().arrays.items())
    monkeypatch.setattr(memory, "_rehearse", lambda *_: False)
    with pytest.raises(InputError, match="Even the smallest part"):
        memory.fewest_passes(run.step, run.loaders["train"].split, cards)


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, ""),
        tf.errors.InternalError(None, None, XLA_ERROR),
    ],
)
def test_a_shortage_in_mid_run_names_the_setting(monkeypatch, error):
    def exhaust(*_):
        raise error

    monkeypatch.setattr("trainer.training.step.Step.__call__", exhaust)
    config = support.config(batch_size=24, cpu_replicas=2, accumulation_steps=2)
    with pytest.raises(InputError, match=r"6 images at a time .* --accumulation_steps=6"):
        trainer.train(config, support.fashion(10))
