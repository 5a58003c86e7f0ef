"""What this process may use of its machine, and a quiet start for TensorFlow on it."""

import contextlib
import ctypes
import functools
import gc
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from pipeline.runtime import command, streams

CGROUP = Path("/sys/fs/cgroup")
CPUINFO = Path("/proc/cpuinfo")
NCCL = {
    "NCCL_DEBUG": "WARN",  # Or NCCL says nothing of its errors.
    "NCCL_SOCKET_NTHREADS": "4",  # Over plain TCP, one socket does not fill a fast link.
    "NCCL_NSOCKS_PERTHREAD": "4",
}
# Without growth, TensorFlow takes all memory, and leaves NCCL none.
_FOR_GPUS = NCCL | {"TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_OPTIONAL = ("jax", "matplotlib", "pandas", "scipy", "sklearn")
# The values of oneDNN's limit on instruction sets that rule out those for bfloat16.
_BEFORE_BFLOAT16 = (
    *("SSE41", "AVX", "AVX2", "AVX2_VNNI", "AVX2_VNNI_2", "AVX512_CORE", "AVX512_CORE_VNNI"),
)


def cores() -> int:
    """The cores that both the affinity mask and a container's CPU limit allow."""
    visible = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limit = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return min(visible, math.ceil(limit[0] / limit[1])) if limit else visible


def memory() -> int:
    """The bytes of memory that both the machine and a container's limit allow."""
    limit = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    return min([psutil.virtual_memory().total, *limit])


def has_bfloat16() -> bool:
    """Whether the processor has instructions for it, and oneDNN may use them."""
    flags = CPUINFO.read_text().split() if sys.platform == "linux" else []
    limit = os.environ.get("ONEDNN_MAX_CPU_ISA", "").upper()
    is_allowed = limit not in _BEFORE_BFLOAT16 and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"
    return is_allowed and "avx512_bf16" in flags


def _numbers(*names: str) -> list[int]:
    """The numbers in cgroup files; none if a file is absent or says "no limit" (max, or -1)."""
    try:
        words = [word for name in names for word in (CGROUP / name).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


@functools.cache
def import_tensorflow() -> None:
    """Imports TensorFlow with oneDNN on, thread pools sized to `cores` and no start-up noise."""
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cores()))
    for name, value in _FOR_GPUS.items():
        os.environ.setdefault(name, value)
    os.environ["KERAS_BACKEND"] = "tensorflow"
    quiet = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "0"
    with (
        muted_stderr() if quiet else contextlib.nullcontext(),
        _lean_imports() if command.is_running() else contextlib.nullcontext(),
    ):
        import tensorflow as tf

        tf.config.list_physical_devices()
    # float32 must mean float32: TF32 keeps 10 bits, which is too few for Muon and for scoring.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    if quiet:
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def _lean_imports() -> Iterator[None]:
    """Hides packages that TensorFlow and Keras only look for. They can be imported afterwards.

    What is imported lives to the end, so the garbage collector need never search it.
    """
    hidden = [name for name in _OPTIONAL if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        for name in hidden:
            del sys.modules[name]


def keep_freed_memory() -> None:
    """Undoes what TensorFlow's first distributed iterator does to the C library's allocator.

    It has every freed tensor given back to the system, so each step would fault its pages in anew.
    """
    trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # The options of glibc's `mallopt`.
    for option, size in ((trim_threshold, 2**30), (top_pad, 2**26), (mmap_threshold, 2**25)):
        ctypes.CDLL(None).mallopt(option, size)


def has_gpu() -> bool:
    """Whether TensorFlow sees one."""
    import_tensorflow()
    return bool(sys.modules["tensorflow"].config.list_physical_devices("GPU"))


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """TensorFlow's libraries write to the descriptor before they read their log level."""
    streams.stderr().flush()
    original = os.dup(2)
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)
