"""The flags of `trainer.launch`."""

import re
from dataclasses import dataclass, field
from typing import Literal

from pipeline.errors import InputError
from pipeline.runtime.schema import optional, repeated, setting

VOLUME_PATH, SECRETS_PATH, FILES_PATH = "/mnt/volume", "/mnt/secrets", "/mnt/files"
# With one GPU, 7 cores are what fits on a node of 8 beside the system's own pods.
CORES_A_GPU, MEMORY_GB_A_GPU = 7, 24


@dataclass(frozen=True, kw_only=True)
class ForKubernetes:
    """The flags that only Kubernetes has a use for."""

    image: str = optional("", "The container image, built from k8s/Dockerfile.")
    namespace: str = optional("", "The namespace of the objects. By default kubectl's.")
    cache_gb: float = optional(
        0.0,
        "GiB of each node's disk that a pod may use. By default 8 more than the job's "
        "--cache_limit, or else 36, which fits a default GKE node.",
        at_least=1,
    )
    volume: str = optional("", f"A PersistentVolumeClaim, to mount at {VOLUME_PATH}.")
    service_account: str = optional(
        "", "An existing account with access to the bucket. By default one is made."
    )
    node_selector: tuple[str, ...] = repeated("KEY=VALUE: a label that the nodes must have.")
    toleration: tuple[str, ...] = repeated("KEY[=VALUE][:EFFECT]: a taint that they may have.")
    secret: tuple[str, ...] = repeated(
        f"A Secret, whose keys become variables, and files in {SECRETS_PATH}/NAME."
    )
    pull_secret: tuple[str, ...] = repeated("A Secret that gives access to the image's registry.")


@dataclass(frozen=True, kw_only=True)
class Launch(ForKubernetes):
    """The job, and what it asks of the cluster."""

    scheduler: Literal["kubernetes", "slurm"] = setting(
        "kubernetes", "Whether to print manifests for kubectl, or a script for sbatch."
    )
    job: Literal["train", "prepare", "tensorboard"] = setting(
        "train", "Which command gets the flags after `--`."
    )
    name: str = setting("resnet", "The name of the job.")
    workers: int = setting(1, "Nodes, each with one worker.", at_least=1, at_most=1024)
    gpus: int = setting(8, "GPUs for each worker.", at_least=0, at_most=64)
    cpus: float = optional(0.0, "Cores for each worker. By default 7 for each GPU.", above=0)
    memory_gb: float = optional(0.0, "GiB for each worker. By default 24 for each GPU.", above=0)
    queue: str = optional(
        "", "A Slurm partition, or a Kueue LocalQueue, which starts all workers or none."
    )
    env: tuple[str, ...] = repeated("NAME=VALUE: a variable of the job's environment.")

    def __post_init__(self) -> None:
        require("name", self.name, r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?", _NAME_FORM)
        for pair in self.env:
            require("env", pair, r"(?s)[A-Za-z_][A-Za-z0-9_]*=.*", "the form NAME=VALUE")
        if "TF_CONFIG" in self.variables:
            raise InputError("The job finds its own workers, so leave TF_CONFIG out of --env.")

    @property
    def variables(self) -> dict[str, str]:
        return dict(pair.split("=", 1) for pair in self.env)


_NAME_FORM = "up to 50 lower-case letters, digits and dashes, starting with a letter"


@dataclass(frozen=True)
class Job:
    """A command whose flags have been checked.

    `files` go with it, by their names. `cache_limit` is in bytes: 0 if it was left open, and None
    if the cache lies elsewhere than on the node.
    """

    arguments: list[str]
    files: dict[str, str] = field(default_factory=dict)
    cache_limit: int | None = None


def require(flag: str, value: str, pattern: str, form: str) -> re.Match[str]:
    if not (match := re.fullmatch(pattern, value)):
        raise InputError(f"--{flag} needs {form}, not {value!r}.")
    return match
