"""Finds the devices and puts a `tf.distribute` strategy over them."""

import os
import shutil
import signal
import subprocess
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from unittest import mock

import tensorflow as tf
from tensorflow.compiler.xla.tsl.protobuf import coordination_config_pb2
from tensorflow.python.data.ops import multi_device_iterator_ops
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context

from pipeline.errors import Failure
from pipeline.loading.loader import Share
from pipeline.loading.stream import without_autotuning
from pipeline.runtime import machine
from trainer.config.hardware import Hardware
from trainer.config.settings import DeviceSettings
from trainer.distributed.cluster import Cluster
from trainer.distributed.team import PATIENCE

PCI_DEVICES = Path("/sys/bus/pci/devices")
_CUDNN = "nvidia-cudnn-cu12"
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_create_device_dataset = multi_device_iterator_ops._create_device_dataset


def _untuned_device_dataset(*arguments: object) -> tf.data.Dataset:
    return without_autotuning(_create_device_dataset(*arguments))


# A distributed iterator gives each device a dataset of its own, which no public option reaches.
# Its autotuning thread can sleep through being cancelled, and then stalls the whole process for
# up to a minute when the iterator is destroyed.
multi_device_iterator_ops._create_device_dataset = _untuned_device_dataset


@dataclass(frozen=True)
class Devices:
    """The replicas of a run."""

    strategy: tf.distribute.Strategy
    cluster: Cluster
    description: str
    on_gpu: bool

    @property
    def replicas(self) -> int:
        return int(self.strategy.num_replicas_in_sync)

    def share(self, images: int) -> Share:
        """This worker's part of `images` at a time."""
        workers = self.cluster.size
        return Share(images // self.replicas, self.replicas // workers, self.cluster.index, workers)

    def distribute(self, dataset: tf.data.Dataset) -> tf.distribute.DistributedDataset:
        """Deals a loader's slices to the replicas, and prefetches them onto the devices."""
        # Slices are always whole, so no replica needs to ask the others whether they have one.
        self.strategy.extended.experimental_enable_get_next_as_optional = False
        return self.strategy.distribute_datasets_from_function(lambda _: dataset)


def hardware(settings: DeviceSettings) -> Hardware:
    """What this worker brings."""
    cards = _cards()
    count = 1 if settings.strategy == "one_device" else len(cards) or settings.cpu_replicas
    return Hardware(count, bool(cards), best_precision(cards))


def _cards() -> list[dict]:
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        refuse_idle_gpu()
    cards = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
    if cards:
        refuse_old_cards(cards, next((x.version for x in metadata.distributions(name=_CUDNN)), ""))
    return cards


def set_up(settings: DeviceSettings, cluster: Cluster = Cluster()) -> Devices:  # noqa: B008
    """Must run before TensorFlow's first operation, which fixes the list of devices."""
    gpus = _cards()
    if cluster.size > 1:
        kind = f"multi_worker, {cluster.size} workers"
        strategy = _multi_worker(cluster, len(gpus), settings)
    else:
        names = [f"/GPU:{number}" for number in range(len(gpus))] or _logical_cpus(
            settings.cpu_replicas
        )
        if settings.strategy == "one_device" or (settings.strategy == "auto" and len(names) == 1):
            kind, strategy = "one_device", tf.distribute.OneDeviceStrategy(names[0])
        else:
            # The default is NCCL through the collective ops. `NcclAllReduce` lacks bfloat16.
            all_reduce = None if gpus else tf.distribute.ReductionToOneDevice()
            kind, strategy = "mirrored", tf.distribute.MirroredStrategy(names, all_reduce)
    name = gpus[0].get("device_name", "GPU") if gpus else "CPU"
    description = f"{strategy.num_replicas_in_sync} x {name} ({kind})"
    return Devices(strategy, cluster, description, bool(gpus))


def _multi_worker(cluster: Cluster, gpus: int, settings: DeviceSettings) -> tf.distribute.Strategy:
    # As the strategy would set it up, but for the time-out. TensorFlow's is 10 s, and no public
    # option reaches it. Ours must come first, since it follows the flag and names the cause.
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader="/job:worker/replica:0/task:0",
        heartbeat_timeout_in_ms=int(1000 * min(PATIENCE * settings.hang_timeout + 120, 10**8)),
        coordinated_jobs=[
            coordination_config_pb2.CoordinatedJob(name="worker", num_tasks=cluster.size)
        ],
    )
    if "TF_NUM_INTEROP_THREADS" not in os.environ:
        # With a thread to spare, a message never waits behind the kernels of the next stage.
        with suppress(RuntimeError):
            tf.config.threading.set_inter_op_parallelism_threads(machine.cores() + 1)
    spec = tf.train.ClusterSpec({"worker": list(cluster.addresses)})
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        spec,
        task_type="worker",
        task_id=cluster.index,
        num_accelerators={"GPU": gpus},
        rpc_layer="grpc",
    )
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if gpus else kinds.RING
    )
    with _cpus_for_each_worker(1 if gpus else settings.cpu_replicas):
        strategy = tf.distribute.MultiWorkerMirroredStrategy(resolver, options)
    with suppress(ValueError):  # The strategy has replaced the handler, behind Python's back.
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM))
    return strategy


def _cpus_for_each_worker(count: int) -> AbstractContextManager:
    """TensorFlow gives a worker only one CPU device, so the layout of a cluster of GPU nodes could
    not run without cards. No public option changes that.
    """
    if count == 1:
        return nullcontext()
    _split_cpu(count)
    return mock.patch.object(
        CollectiveAllReduceExtended,
        "_initialize_local_devices",
        lambda _, __, worker: (tuple(f"{worker}/device:CPU:{n}" for n in range(count)), "CPU"),
    )


def refuse_old_cards(cards: list[dict], cudnn: str) -> None:
    """`cudnn` is the installed version, or "" where it did not come through pip."""
    old = [x for x in cards if x.get("compute_capability", (9, 0)) < (7, 5)]
    if old and cudnn and tuple(map(int, cudnn.split(".")[:2])) > (9, 10):
        raise Failure(
            f"cuDNN {cudnn} does not run on a {old[0].get('device_name', 'card this old')}. "
            f"Install the last that does: pip install {_CUDNN}==9.10.2.21"
        )


def best_precision(cards: list[dict]) -> str:
    """From TensorFlow's details of each GPU. NVIDIA has bfloat16 from compute capability 8 on."""
    if not cards:
        return "bfloat16" if machine.has_bfloat16() else "float32"
    oldest = min(card.get("compute_capability", (0, 0)) for card in cards)
    return "bfloat16" if oldest >= (8, 0) else "float16"


def refuse_idle_gpu() -> None:
    """Called when TensorFlow sees no GPU: raises if the machine has one that was not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    smi = shutil.which("nvidia-smi")
    if smi and b"GPU " in subprocess.run([smi, "-L"], capture_output=True, check=False).stdout:
        fix = "Install CUDA with: pip install 'tensorflow[and-cuda]' (this package's gpu extra)"
    elif any(map(_is_nvidia_card, PCI_DEVICES.glob("*"))):
        fix = "Install the NVIDIA driver, or give the container its GPUs, until nvidia-smi lists it"
    else:
        return
    raise Failure(  # The fault is this machine's, and a job may well run on another.
        f"This machine has an NVIDIA card that TensorFlow cannot use. {fix}. "
        "TF_CPP_MIN_LOG_LEVEL=0 shows what TensorFlow misses. "
        "To train on the CPU, set CUDA_VISIBLE_DEVICES=-1."
    )


def _is_nvidia_card(device: Path) -> bool:
    vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS)


def _split_cpu(count: int) -> None:
    with suppress(RuntimeError):  # TensorFlow has started, but may have enough of them.
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * count,
        )


def _logical_cpus(count: int) -> list[str]:
    _split_cpu(count)
    return [f"/CPU:{number}" for number in range(count)]
