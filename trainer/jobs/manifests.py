"""Kubernetes objects for training, data preparation and TensorBoard. The source of `k8s/`."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal

from pipeline.errors import Diverged, Failure, InputError, Stopped
from pipeline.runtime.schema import optional, setting

PORT = 2222
VOLUME_PATH = "/mnt/volume"
_USER = 10001
_GRACE_SECONDS = 120  # A step, a save and its upload take well under 30.

Object = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """The job, and what it asks of the cluster."""

    job: Literal["train", "prepare", "tensorboard"] = setting(
        "train", "Which command gets the flags after `--`."
    )
    image: str = optional("", "The container image, built from k8s/Dockerfile.")
    name: str = setting("resnet", "The name of the objects.")
    workers: int = setting(1, "Pods, one for each node.", at_least=1, at_most=1024)
    gpus: int = setting(8, "GPUs in each training pod.", at_least=0, at_most=64)
    cpus: float = optional(0.0, "Cores for each pod. By default 8 for each GPU, or 8.", above=0)
    memory_gb: float = optional(
        0.0, "GiB for each pod. By default 24 for each GPU, or 16.", above=0
    )
    cache_gb: float = setting(200.0, "GiB of each node's disk for staged data.", above=0)
    volume: str = optional("", f"A PersistentVolumeClaim, to mount at {VOLUME_PATH}.")
    service_account: str = optional(
        "", "An existing account with access to the bucket. By default one is made."
    )
    queue: str = optional("", "A Kueue LocalQueue, to start all workers or none.")


def objects(launch: Launch, arguments: list[str]) -> list[Object]:
    account = [] if launch.service_account else [_object("v1", "ServiceAccount", launch)]
    if launch.job == "tensorboard":
        return [*account, _tensorboard(launch, arguments)]
    if launch.job == "prepare":
        return [*account, _job(launch, _pod(launch, "pipeline.prepare", arguments), 1)]
    pod = _pod(launch, "trainer.supervise", arguments, launch.gpus)
    if launch.workers == 1:
        return [*account, _job(launch, pod, 1)]
    hosts = [f"{launch.name}-{index}.{launch.name}:{PORT}" for index in range(launch.workers)]
    pod["spec"]["subdomain"] = launch.name
    container = pod["spec"]["containers"][0]
    container["env"].append(
        {"name": "TF_CONFIG", "value": json.dumps({"cluster": {"worker": hosts}})}
    )
    return [*account, _service(launch), _network_policy(launch), _job(launch, pod, launch.workers)]


def _labels(launch: Launch) -> Object:
    return {"app.kubernetes.io/name": "resnet-trainer", "app.kubernetes.io/instance": launch.name}


def _object(version: str, kind: str, launch: Launch, **spec: object) -> Object:
    metadata = {"name": launch.name, "labels": _labels(launch)}
    return {"apiVersion": version, "kind": kind, "metadata": metadata} | (
        {"spec": spec} if spec else {}
    )


def _service(launch: Launch) -> Object:
    """Gives each pod a name in DNS, ready or not."""
    ports = [{"name": "workers", "port": PORT}]
    return _object(
        "v1",
        "Service",
        launch,
        clusterIP="None",
        publishNotReadyAddresses=True,
        selector=_labels(launch),
        ports=ports,
    )


def _network_policy(launch: Launch) -> Object:
    """TensorFlow's port has no authentication. Peers get every port, because NCCL picks its own."""
    return _object(
        "networking.k8s.io/v1",
        "NetworkPolicy",
        launch,
        podSelector={"matchLabels": _labels(launch)},
        policyTypes=["Ingress"],
        ingress=[{"from": [{"podSelector": {"matchLabels": _labels(launch)}}]}],
    )


def _job(launch: Launch, pod: Object, count: int) -> Object:
    def on_exit(action: str, *failures: type[Failure]) -> Object:
        values = [failure.exit_status for failure in failures]
        return {
            "action": action,
            "onExitCodes": {"containerName": "main", "operator": "In", "values": values},
        }

    pod["spec"]["restartPolicy"] = "Never"
    disrupted = {
        "action": "Ignore",
        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
    }
    job = _object(
        "batch/v1",
        "Job",
        launch,
        completionMode="Indexed",
        completions=count,
        parallelism=count,
        backoffLimit=3 * count,  # A time-out fails every pod.
        podReplacementPolicy="Failed",
        podFailurePolicy={
            "rules": [
                disrupted,
                on_exit("Ignore", Stopped),
                on_exit("FailJob", InputError, Diverged),
            ]
        },
        template=pod,
    )
    if launch.queue:
        job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = launch.queue
    return job


def _tensorboard(launch: Launch, arguments: list[str]) -> Object:
    """It listens on the pod's loopback, so `kubectl port-forward` is the only way in."""
    small = replace(launch, cpus=launch.cpus or 1, memory_gb=launch.memory_gb or 4, cache_gb=1)
    pod = _pod(small, "tensorboard.main", [*arguments, "--host=127.0.0.1", "--port=6006"])
    return _object(
        "apps/v1", "Deployment", launch, selector={"matchLabels": _labels(launch)}, template=pod
    )


def _pod(launch: Launch, module: str, arguments: list[str], gpus: int = 0) -> Object:
    """A template that passes the `restricted` Pod Security level."""
    memory = f"{round(1024 * (launch.memory_gb or 24 * gpus or 16))}Mi"
    limits: Object = {"memory": memory} | ({"nvidia.com/gpu": gpus} if gpus else {})
    requests = {
        "cpu": f"{launch.cpus or 8 * gpus or 8:g}",
        "ephemeral-storage": f"{round(1024 * launch.cache_gb)}Mi",
    }
    variables = {"HOME": "/tmp", "XDG_CACHE_HOME": "/cache", "TFDS_DATA_DIR": "/cache/tfds"}
    variables |= {} if gpus else {"CUDA_VISIBLE_DEVICES": "-1"}
    volumes: dict[str, tuple[str, Object]] = {
        "cache": ("/cache", {"emptyDir": {}}),
        "tmp": ("/tmp", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),  # NCCL needs more than 64 MB.
    }
    if launch.volume:
        volumes["volume"] = VOLUME_PATH, {"persistentVolumeClaim": {"claimName": launch.volume}}
    container = {
        "name": "main",
        "image": launch.image,
        "command": ["python", "-m", module],
        "args": [argument.replace("$", "$$") for argument in arguments],  # Or `$(X)` expands.
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": {"requests": requests | limits, "limits": limits},
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    spec = {
        "serviceAccountName": launch.service_account or launch.name,
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": _GRACE_SECONDS,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER,
            "runAsGroup": _USER,
            "fsGroup": _USER,
            "fsGroupChangePolicy": "OnRootMismatch",  # Or each start would visit every image.
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    if gpus:
        spec["tolerations"] = [
            {"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}
        ]
    return {"metadata": {"labels": _labels(launch)}, "spec": spec}
