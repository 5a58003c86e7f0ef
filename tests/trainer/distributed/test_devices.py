import pytest
import tensorflow as tf

from pipeline.errors import Failure, InputError
from tests import support
from trainer.config import batch_size
from trainer.config.hardware import Hardware, together
from trainer.config.settings import DeviceSettings
from trainer.distributed import devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A machine whose PCI bus and programs are in a folder."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(devices, "PCI_DEVICES", tmp_path / "pci")
    return tmp_path


def test_a_card_without_cuda_is_an_error_unless_hidden(machine, monkeypatch):
    support.write(machine / "bin/nvidia-smi", b"#!/bin/sh\necho 'GPU 0: NVIDIA L4'\n").chmod(0o755)
    with pytest.raises(Failure, match="gpu extra") as caught:
        devices.set_up(DeviceSettings())
    assert caught.value.exit_status == 1  # 2 would fail a whole Job for one node's fault.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.set_up(DeviceSettings()).description == "1 x CPU (one_device)"


def test_a_card_without_a_driver_is_an_error(machine):
    support.write(machine / "pci/0/vendor", b"0x10de\n")
    support.write(machine / "pci/0/class", b"0x068000\n")  # A bridge, not a card.
    assert devices.set_up(DeviceSettings(cpu_replicas=2)).description == "2 x CPU (mirrored)"
    support.write(machine / "pci/0/class", b"0x030200\n")
    with pytest.raises(Failure, match="NVIDIA driver"):
        devices.set_up(DeviceSettings())


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [([(9, 0)], "bfloat16"), ([(7, 5)], "float16"), ([(8, 0), (7, 0)], "float16")],
)
def test_the_default_precision(capabilities, precision):
    assert devices.best_precision([{"compute_capability": c} for c in capabilities]) == precision


@pytest.mark.parametrize(
    ("layout", "nearest"), [((128, 3, 1), 129), ((1, 4, 1), 4), ((36, 4, 4), 32)]
)
def test_an_uneven_batch_names_the_nearest_even_one(layout, nearest):
    with pytest.raises(InputError, match=f"--batch_size={nearest}\\."):
        batch_size.check(*layout, pairs=False)


def test_workers_with_mixed_cards_agree_on_the_oldest_ones_precision():
    new, old = Hardware(8, True, "bfloat16"), Hardware(8, True, "float16")
    assert together([new, old, new]) == Hardware(24, True, "float16", workers=3)
    assert together([new, new]).precision == "bfloat16"
    with pytest.raises(Failure, match="chief has 8 x GPU and worker 1 has 7 x GPU") as caught:
        together([new, Hardware(7, True, "bfloat16")])
    assert caught.value.exit_status == 1


def test_the_devices_own_datasets_are_not_autotuned(monkeypatch):
    made, untuned = [], devices.without_autotuning
    monkeypatch.setattr(
        devices, "without_autotuning", lambda d: made.append(untuned(d)) or made[-1]
    )
    replicas = devices.set_up(DeviceSettings(cpu_replicas=2))
    assert len(list(replicas.distribute(tf.data.Dataset.range(4)))) == 2
    assert [dataset.options().autotune.enabled for dataset in made] == [False, False]


def test_gradients_travel_in_16_bits_only_between_workers():
    node = Hardware(8, True, "bfloat16")
    found = [support.resolved(hardware=together([node] * n), batch_size=64) for n in (1, 2)]
    assert [settings.model.reduce_precision for settings in found] == ["float32", "bfloat16"]


def test_a_card_that_cudnn_has_dropped_is_named():
    v100, t4 = ({"compute_capability": x, "device_name": "V100"} for x in ((7, 0), (7, 5)))
    with pytest.raises(Failure, match=r"V100.* pip install nvidia-cudnn-cu12==9\.10\.2\.21"):
        devices.refuse_old_cards([t4, v100], "9.29.0.40")
    for cards, version in (([v100], "9.10.2.21"), ([t4], "9.29.0.40"), ([v100], "")):
        assert devices.refuse_old_cards(cards, version) is None
