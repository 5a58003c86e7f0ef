"""The tasks of a Slurm step, and the GPUs that this one was given.

TensorFlow's SlurmClusterResolver needs GPUs, ignores a node's address and overwrites their binding.
"""

import itertools
import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator

from pipeline.errors import InputError

FIRST_PORT, PORTS = 15_000, 16_000  # Below those that Linux gives to outgoing connections.
_BINDINGS = ("SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_GPUS_PER_TASK", "SLURM_NTASKS_PER_GPU")


def tasks() -> tuple[list[str], int]:
    """`host:port` of each task of srun, and which one this is. Outside srun there are none."""
    if "SLURM_STEP_NODELIST" not in (env := os.environ):
        return [], 0
    names, index = list(expand(env["SLURM_STEP_NODELIST"])), int(env["SLURM_PROCID"])
    places = [node for node, count in enumerate(_tasks_by_node()) for _ in range(count)]
    if len(places) == 1:
        return ["localhost:0"], 0
    if places[index] != int(env.get("SLURM_NODEID", places[index])):
        raise InputError("A node's tasks must be neighbours. Pass --distribution=block to srun.")
    nodes = _describe(env["SLURM_STEP_NODELIST"])
    hosts = [nodes.get(name, {}).get("NodeAddr", name) for name in names]
    # Jobs may share a node, so each step has ports of its own.
    step = [env.get(f"SLURM_{name}") for name in ("JOB_ID", "STEP_ID", "SRUN_COMM_PORT")]
    port = FIRST_PORT + zlib.crc32(str(step).encode()) % PORTS
    return [f"{hosts[node]}:{port + task}" for task, node in enumerate(places)], index


def keep_to_own_gpus() -> None:
    """Call it before TensorFlow starts. Slurm shows a node's tasks the same GPUs, unless told."""
    env = os.environ
    if "SLURMD_NODENAME" not in env:
        return
    cards = env.get("CUDA_VISIBLE_DEVICES")
    if cards is None:
        node = env["SLURMD_NODENAME"]
        if "gpu" in _describe(node).get(node, {}).get("Gres", ""):  # It has some, for other jobs.
            env["CUDA_VISIBLE_DEVICES"] = "-1"
    elif cards == "NoDevFiles":
        env["CUDA_VISIBLE_DEVICES"] = "-1"
    elif cards not in ("", "-1") and "SLURM_STEP_NODELIST" in env:
        env["CUDA_VISIBLE_DEVICES"] = ",".join(_share_of(cards.split(",")))


def _share_of(cards: list[str]) -> list[str]:
    env = os.environ
    neighbours = _tasks_by_node()[int(env.get("SLURM_NODEID", 0))]
    own, each = int(env.get("SLURM_LOCALID", 0)), len(cards) // neighbours
    asked = int(env.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2])
    is_bound = any(name in env for name in _BINDINGS) and not 0 < asked < len(cards)
    if is_bound or len(cards) < int(env.get("SLURM_GPUS_ON_NODE", 0)):
        return cards
    if not each or len(cards) % neighbours:
        raise InputError(
            f"This node's {neighbours} tasks cannot share its {len(cards)} GPUs evenly. Pass "
            "--ntasks-per-node=1 to srun: one task uses all of them."
        )
    return cards[own * each : (own + 1) * each]


def expand(hosts: str) -> Iterator[str]:
    """`a[08-10,12],b` stands for a08, a09, a10, a12 and b."""
    for host in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        parts = re.split(r"\[([^\]]*)\]", host)
        choices = (list(_numbers(x)) if number % 2 else [x] for number, x in enumerate(parts))
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for first, _, last in (span.partition("-") for span in ranges.split(",")):
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))


def _tasks_by_node() -> list[int]:
    """`2(x3),1` stands for 2, 2, 2 and 1."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    return [int(count) for count, times in found for _ in range(int(times or 1))]


def _describe(hosts: str) -> dict[str, dict[str, str]]:
    """What Slurm knows of some nodes, by name. A container has no scontrol to ask."""
    if not (scontrol := shutil.which("scontrol")):
        return {}
    words = [scontrol, "--oneliner", "show", "node", hosts]
    lines = subprocess.run(words, capture_output=True, text=True, check=False).stdout.splitlines()
    nodes = (dict(re.findall(r"(\w+)=(\S*)", line)) for line in lines)
    return {node["NodeName"]: node for node in nodes if "NodeName" in node}
