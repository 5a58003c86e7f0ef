"""Kubernetes objects for training, data preparation and TensorBoard. The source of `k8s/`."""

import json
import math
import re
from dataclasses import replace
from typing import Any

import yaml

from pipeline.errors import Diverged, Failure, InputError, Stopped
from pipeline.runtime import machine
from pipeline.storage import cache
from trainer.jobs import settings
from trainer.jobs.settings import Job, Launch, require

PORT = 2222
DISK_GB = 36  # A default GKE node has 100 GB, of which pods may ask for about 43 GiB.
BESIDE_CACHE_GB = 8  # For a run's working copy, the logs and temporary files.
_USER = 10001
_GRACE_SECONDS = 120  # A step, a save and its upload take well under 15.
_NAME = r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?"
_WORD = r"[A-Za-z0-9](?:[-\w.]{0,61}[A-Za-z0-9])?"
_KEY = rf"(?:[-.a-z0-9]{{1,253}}/)?{_WORD}"

Object = dict[str, Any]


class _Dumper(yaml.SafeDumper):
    """It also quotes what kubectl, unlike PyYAML, would not take for text, such as y and 1e3."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        is_unclear = re.match(r"[-+.]*\d|[yYnN]$", data)
        style = "|" if "\n" in data else "'" if is_unclear else None
        return self.represent_scalar("tag:yaml.org,2002:str", data, style)

    def ignore_aliases(self, data: object) -> bool:
        return True


_Dumper.add_representer(str, _Dumper.represent_str)


def text(launch: Launch, job: Job) -> str:
    """For `kubectl apply`."""
    return yaml.dump_all(_objects(launch, job), Dumper=_Dumper, sort_keys=False, width=2**20)


def check(launch: Launch) -> None:
    if not launch.image:
        raise InputError("Name the container image with --image.")
    for flag in ("namespace", "volume", "service_account", "queue", "secret", "pull_secret"):
        value = getattr(launch, flag)
        for name in filter(None, [value] if isinstance(value, str) else value):
            require(flag, name, _NAME, "a name of lower-case letters, digits and dashes")


def _objects(launch: Launch, job: Job) -> list[Object]:
    first = [] if launch.service_account else [_object("v1", "ServiceAccount", launch)]
    if launch.job == "tensorboard":
        return [*first, _tensorboard(launch, job)]
    if launch.job == "prepare":
        return [*first, _job(launch, _pod(launch, "pipeline.prepare", job), 1)]
    pod = _pod(launch, "trainer.supervise", job, launch.gpus)
    first += [_files(launch, job)] if job.files else []
    if launch.workers == 1:
        return [*first, _job(launch, pod, 1)]
    hosts = [f"{launch.name}-{index}.{launch.name}:{PORT}" for index in range(launch.workers)]
    pod["spec"]["subdomain"] = launch.name
    container = pod["spec"]["containers"][0]
    container["env"].append(
        {"name": "TF_CONFIG", "value": json.dumps({"cluster": {"worker": hosts}})}
    )
    return [*first, _service(launch), _network_policy(launch), _job(launch, pod, launch.workers)]


def _files(launch: Launch, job: Job) -> Object:
    """Its name follows its content, so that no later launch changes a running job's recipe."""
    made: Object = _object("v1", "ConfigMap", launch) | {"immutable": True, "data": job.files}
    made["metadata"]["name"] += f"-{cache.digest(job.files)[:10]}"
    return made


def _labels(launch: Launch) -> Object:
    return {"app.kubernetes.io/name": "resnet-trainer", "app.kubernetes.io/instance": launch.name}


def _object(version: str, kind: str, launch: Launch, **spec: object) -> Object:
    metadata = {"name": launch.name, "labels": _labels(launch)}
    metadata |= {"namespace": launch.namespace} if launch.namespace else {}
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


def _tensorboard(launch: Launch, job: Job) -> Object:
    """It listens on the pod's loopback, so `kubectl port-forward` is the only way in."""
    small = replace(launch, cpus=launch.cpus or 0.25, memory_gb=launch.memory_gb or 2, cache_gb=1)
    arguments = [*job.arguments, "--host=127.0.0.1", "--port=6006"]
    pod = _pod(small, "trainer.tensorboard", Job(arguments))
    return _object(
        "apps/v1", "Deployment", launch, selector={"matchLabels": _labels(launch)}, template=pod
    )


def _disk(launch: Launch, job: Job) -> tuple[int, list[str]]:
    """The MiB of its node's disk that a pod may use, and a flag that keeps the cache to them."""
    if job.cache_limit is None:
        return round(1024 * (launch.cache_gb or BESIDE_CACHE_GB)), []
    limit = math.ceil(job.cache_limit / 2**20)
    disk = round(1024 * launch.cache_gb) or (
        limit + 1024 * BESIDE_CACHE_GB if limit else 1024 * DISK_GB
    )
    if limit > disk - 512:
        raise InputError("--cache_limit needs more of the disk than --cache_gb. Leave out either.")
    return disk, [] if limit else [
        f"--cache_limit={max(disk - 1024 * BESIDE_CACHE_GB, disk // 2)}MiB"
    ]


def _volumes(launch: Launch, job: Job) -> dict[str, tuple[str, Object]]:
    """By name, where each is mounted, and its source."""
    volumes: dict[str, tuple[str, Object]] = {
        "cache": ("/cache", {"emptyDir": {}}),
        "tmp": ("/tmp", {"emptyDir": {}}),
        "shm": ("/dev/shm", {"emptyDir": {"medium": "Memory"}}),  # NCCL needs more than 64 MB.
    }
    if job.files:
        name = _files(launch, job)["metadata"]["name"]
        volumes["files"] = settings.FILES_PATH, {"configMap": {"name": name}}
    for number, name in enumerate(dict.fromkeys(launch.secret)):
        source = {"secret": {"secretName": name}}
        volumes[f"secret-{number}"] = f"{settings.SECRETS_PATH}/{name}", source
    if launch.volume:
        claim = {"persistentVolumeClaim": {"claimName": launch.volume}}
        volumes["volume"] = settings.VOLUME_PATH, claim
    return volumes


def _placement(launch: Launch, gpus: int) -> Object:
    labels = (
        require("node_selector", pair.strip(), f"({_KEY})=({_WORD}|)", "the form KEY=VALUE")
        for pairs in launch.node_selector
        for pair in pairs.split(",")
    )
    tolerations = []
    for taint in ["nvidia.com/gpu:NoSchedule"] * bool(gpus) + list(launch.toleration):
        pattern = f"({_KEY})(?:=({_WORD}|))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?"
        form = "the form KEY[=VALUE][:EFFECT], as in pool=gpu:NoSchedule"
        key, value, effect = require("toleration", taint, pattern, form).groups()
        own = {"operator": "Exists"} if value is None else {"operator": "Equal", "value": value}
        tolerations.append({"key": key, **own} | ({"effect": effect} if effect else {}))
    return {"nodeSelector": {x[1]: x[2] for x in labels}, "tolerations": tolerations}


def _as_text(value: str) -> str:
    """Or the kubelet would expand `$(NAME)`."""
    return value.replace("$", "$$")


def _without_empty(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value not in ([], {})}


def _pod(launch: Launch, module: str, job: Job, gpus: int = 0) -> Object:
    """A template that passes the `restricted` Pod Security level."""
    memory = round(1024 * (launch.memory_gb or settings.MEMORY_GB_A_GPU * gpus or 16))
    (disk, limit), volumes = _disk(launch, job), _volumes(launch, job)
    limits: Object = {"memory": f"{memory}Mi", "ephemeral-storage": f"{disk}Mi"}
    limits |= {"nvidia.com/gpu": gpus} if gpus else {}
    requests = {"cpu": f"{launch.cpus or settings.CORES_A_GPU * max(gpus, 1):g}"}
    variables = {"HOME": "/tmp", "XDG_CACHE_HOME": "/cache", "TFDS_DATA_DIR": "/cache/tfds"}
    variables |= (machine.NCCL if gpus else {"CUDA_VISIBLE_DEVICES": "-1"}) | launch.variables
    container = {
        "name": "main",
        "image": launch.image,
        "command": ["python", "-m", module],
        "args": list(map(_as_text, job.arguments + limit)),
        "env": [{"name": name, "value": _as_text(value)} for name, value in variables.items()],
        "envFrom": [{"secretRef": {"name": name}} for name in launch.secret],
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
        "imagePullSecrets": [{"name": name} for name in launch.pull_secret],
        "containers": [_without_empty(container)],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
    }
    spec |= _placement(launch, gpus)
    return {"metadata": {"labels": _labels(launch)}, "spec": _without_empty(spec)}
