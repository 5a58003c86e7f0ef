"""The share of its speed that training keeps on a slow link: python -m benchmarks.link

Two workers have a core and a network namespace each, joined by a veth pair that `tc` slows. It
needs root and iproute2. Each contender's link is set by its own step on a free one, so that
float32 gradients take the stated number of its steps to send.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import harness, ours
from benchmarks.timing import on_slow_links

SIZE, EACH, STEPS = 128, 64, 6
GRADIENT_BITS = 32 * 21_797_672  # Of ResNet-34. Each of two workers sends that much in a ring.
SENDING = (0.5, 1.0, 2.0)
HOSTS = ("10.213.0.1", "10.213.0.2")
SPACES = tuple(f"trainer-link-{os.getpid()}-{n}" for n in range(2))
PRECISION = "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"
OURS, DDP = (None, "benchmarks.link:step_seconds"), ("torch", "benchmarks.peers.ddp:step_seconds")
CONTENDERS: dict[str, tuple] = {
    "Ours": (*OURS, {"reduce_precision": "bfloat16"}),
    "Ours, float32 sums": (*OURS, {"reduce_precision": "float32"}),
    "Ours, float32 sums in one message": (*OURS, {"reduce_precision": "float32", "whole": True}),
    "DDP, with its 16-bit hook": (*DDP, {"reduce_precision": "float16"}),
    "DDP": (*DDP, {"reduce_precision": "float32"}),
}


def step_seconds(
    addresses: list[str], index: int, size: int, each: int, options: dict, *links: Any
) -> list[float]:
    """On one of our workers."""
    from trainer.distributed.cluster import Cluster

    whole = mock.patch("trainer.training.backward.cut", lambda parts: [list(parts)])
    with whole if options.pop("whole", False) else contextlib.nullcontext():
        cluster = Cluster(tuple(addresses), index)
        run, batches = ours.on_noise(1000, cluster, batch_size=2 * each, image_size=size, **options)
        found = on_slow_links(lambda: run.step(batches), *links)
    time.sleep(1)  # The other worker may still need this one.
    return found


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)


@contextlib.contextmanager
def namespaces() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for space in SPACES:
            _run(f"ip netns add {space}")
            stack.callback(_run, f"ip netns delete {space}")
        _run(f"ip -n {SPACES[0]} link add wire type veth peer name wire netns {SPACES[1]}")
        for space, host in zip(SPACES, HOSTS, strict=True):
            for words in (f"addr add {host}/24 dev wire", "link set wire up", "link set lo up"):
                _run(f"ip -n {space} {words}")
        yield


def measure(environment: str | None, function: str, options: dict) -> list[float]:
    cores, addresses = sorted(os.sched_getaffinity(0)), [f"{host}:29500" for host in HOSTS]

    def worker(index: int) -> list[float]:
        within = ["ip", "netns", "exec", SPACES[index], "taskset", "-c", str(cores[index])]
        arguments = addresses, index, SIZE, EACH, {"precision": PRECISION} | options
        return harness.call(
            environment,
            function,
            *arguments,
            GRADIENT_BITS,
            SENDING,
            STEPS,
            within=within,
            GLOO_SOCKET_IFNAME="wire",
        )

    harness.python(environment)
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(worker, range(2)))[1]


def main() -> None:
    rows = []
    with namespaces():
        for name, contender in CONTENDERS.items():
            free, *slowed = measure(*contender)
            kept = [f"{free / seconds:.0%}" for seconds in slowed]
            rows.append(
                [name, f"{2 * EACH / free:.0f}", f"{GRADIENT_BITS / free / 1e6:.0f}", *kept]
            )
    header = [f"ResNet-34, {PRECISION}", "Images/s on a free link", "Mbit/s for one step"]
    harness.print_table([*header, *(f"Kept at {steps:g}" for steps in SENDING)], rows)


if __name__ == "__main__":
    main()
