import dataclasses
from pathlib import Path

import numpy as np
import pytest

import trainer
from pipeline.runtime import machine
from tests import support
from trainer.config.hardware import Hardware, together
from trainer.config.networks import Network, Stage
from trainer.training.updater import INITIAL_LOSS_SCALE

OLD_CPU, NEW_CPU = Hardware(), Hardware(precision="bfloat16")
OLD_GPU, NEW_GPU = Hardware(1, True, "float16"), Hardware(1, True, "bfloat16")
WIDE = Network(support.TINY.stem, (Stage(1, 64, 2),))


@pytest.mark.parametrize(
    ("flags", "variables", "has"),
    [
        ("avx2 avx512f avx512_bf16", {}, True),
        ("avx2 avx512f", {}, False),
        ("avx512_bf16", {"ONEDNN_MAX_CPU_ISA": "avx2"}, False),
        ("avx512_bf16", {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16"}, True),
        ("avx512_bf16", {"TF_ENABLE_ONEDNN_OPTS": "0"}, False),
    ],
)
def test_the_processor_has_bfloat16_only_if_it_will_be_used(flags, variables, has, monkeypatch):
    monkeypatch.setattr(machine, "CPUINFO", support.write(Path("cpu"), f"flags : {flags}".encode()))
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert machine.has_bfloat16() == has


@pytest.mark.parametrize(
    ("model", "on_a_new_cpu"),
    [
        ("resnet34", "bfloat16"),
        ("resnet20", "bfloat16"),
        ("keras:ResNet50", "bfloat16"),
        ("keras:EfficientNetV2B0", "float32"),
        (support.TINY, "float32"),
    ],
)
def test_the_default_follows_the_devices_and_the_network(model, on_a_new_cpu):
    devices = OLD_CPU, NEW_CPU, together([NEW_CPU, OLD_CPU]), OLD_GPU, NEW_GPU
    found = [support.resolved(hardware=x, model=model).model.precision for x in devices]
    assert found == ["float32", on_a_new_cpu, "float32", "float16", "bfloat16"]


@pytest.mark.parametrize(
    ("first", "then", "precision"),
    [
        (NEW_CPU, OLD_CPU, "float32"),
        (OLD_CPU, NEW_CPU, "float32"),
        (NEW_GPU, NEW_CPU, "bfloat16"),
        (NEW_GPU, OLD_GPU, "float16"),
        (OLD_GPU, NEW_GPU, "float16"),
        (OLD_GPU, OLD_CPU, "float32"),
    ],
)
def test_a_resume_keeps_its_precision_where_the_devices_have_it(first, then, precision):
    earlier = support.resolved(hardware=first)
    assert support.resolved(hardware=then, earlier=earlier).model.precision == precision


def test_a_run_goes_on_where_the_processor_lacks_bfloat16(stop_at, monkeypatch):
    data, config = support.fashion(10), support.config(model=WIDE, learning_rate=0.01)
    monkeypatch.setattr(machine, "has_bfloat16", lambda: True)
    stop_at(3, config, data)
    assert "precision: bfloat16" in Path("run/config.yaml").read_text()
    monkeypatch.setattr(machine, "has_bfloat16", lambda: False)
    unbroken = trainer.train(dataclasses.replace(config, model_dir="unbroken"), data)
    assert trainer.train(config, data)["loss"] == pytest.approx(unbroken["loss"], rel=0.03)
    assert "precision: bfloat16" not in Path("run/config.yaml").read_text()


def test_a_run_that_goes_on_in_float16_starts_its_loss_scale(stop_at):
    data, config = support.fashion(10), support.config(learning_rate=0.01)
    stop_at(3, config, data)
    trainer.train(dataclasses.replace(config, precision="float16"), data)
    with np.load(sorted(Path("run/checkpoints").glob("step-*.npz"))[-1]) as saved:
        assert saved["optimizer/loss_scale"] >= INITIAL_LOSS_SCALE / 8
