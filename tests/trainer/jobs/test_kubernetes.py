import contextlib
import io
import json
import os
import re
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import yaml

import trainer
from pipeline.errors import InputError
from pipeline.runtime import flags
from tests import control_plane, support, workers
from tests.bucket import free_port
from trainer import launch
from trainer.config import recipes
from trainer.jobs import manifests
from trainer.jobs.settings import FILES_PATH, VOLUME_PATH, Launch

DISK = 47_060_000_000
FILES = sorted((support.ROOT / "k8s").glob("*.yaml"))


def render(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        launch.main(flags.parse([Launch], list(words), True))
    return output.getvalue()


def container_of(*words):
    *_, job = yaml.safe_load_all(render("--image=i", *words))
    return job["spec"]["template"]["spec"]["containers"][0]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_the_files_are_what_launch_prints(path):
    first, _, rest = path.read_text().partition("\n")
    done = support.command(*shlex.split(first.removeprefix("# python -m ")))
    assert (done.returncode, done.stdout) == (0, rest), "Run: make manifests"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--", "runs/sample would vanish"),
        ("-- --model_dir=/mnt/volume/run", "would vanish"),
        ("--volume=v -- --model_dir=/mnt/volume/../run", "would vanish"),
        ("--job=prepare -- --data=gs://b/d --output=out", "--output=out would vanish"),
        ("-- --model_dir=gs://b/r --epoch=3", "Did you mean epochs"),
        ("--workers=3 -- --model_dir=gs://b/r --batch_size=256", "--batch_size=264"),
        ("--name=My_Run -- --model_dir=gs://b/r", "lower-case"),
        ("-- --model_dir=gs://b/r --config=imagenet", "has no data"),
        ("--job=prepare -- --output=gs://b/d", "has no data"),
        ("-- --model_dir=gs://b/r --model=resnet43", "Or resnet34"),
        ("-- --model_dir=gs://b/r --model=absent.yaml", "Cannot read absent.yaml"),
        ("-- --model_dir=gs://b/r --config=absent.yaml", "does not exist"),
        ("-- --model_dir=gs://b/r --config=/mnt/volume/r.yaml", "does not exist"),
        ("-- --model_dir=gs://b/r --data=photos", "will not find --data=photos"),
        ("-- --model_dir=gs://b/r --data=/mnt/volume/photos", "will not find --data"),
        ("-- --model_dir=gs://b/r --data=gs://b/d --weights=runs/a", "will not find --weights"),
        ("-- --model_dir=gs://b/r --data=gs://b/d --labels=.", "will not find --labels"),
        ("-- --model_dir=gs://b/r --validation_data=/val", "will not find --validation_data"),
        ("-- --model_dir=gs://b/r --cache_dir=/scratch", "cannot write"),
        ("-- --model_dir=gs://b/r --freeze", "needs --weights"),
        ("-- --model_dir=gs:///r", "names no bucket"),
        ("--workers=2 -- --model_dir=gs://b/r --strategy=one_device", "several workers"),
        ("--cache_gb=20 -- --model_dir=gs://b/r --cache_limit=30GB", "more of the disk"),
        ("--env=A -- --model_dir=gs://b/r", "NAME=VALUE"),
        ("--node_selector=pool -- --model_dir=gs://b/r", "KEY=VALUE"),
        ("--toleration=a=b:Never -- --model_dir=gs://b/r", "EFFECT"),
        ("--namespace=My -- --model_dir=gs://b/r", "--namespace needs"),
    ],
)
def test_launch_refuses(words, message):
    with pytest.raises(InputError, match=message):
        render("--image=i", *words.split())


@pytest.mark.parametrize(
    ("words", "disk", "flag"),
    [
        ("--", "36864Mi", "--cache_limit=28672MiB"),
        ("--cache_gb=200 --", "204800Mi", "--cache_limit=196608MiB"),
        ("-- --cache_limit=1GiB", "9216Mi", "--cache_limit=1GiB"),
        ("--volume=v -- --cache_dir=/mnt/volume/c", "8192Mi", None),
    ],
)
def test_the_disk_agrees_with_the_cache_limit(words, disk, flag):
    own = container_of(*words.split(), "--model_dir=gs://b/r")
    assert {x["ephemeral-storage"] for x in own["resources"].values()} == {disk}
    assert [x for x in own["args"] if "cache_limit" in x] == [flag] * bool(flag)


def test_a_recipe_and_its_network_travel_in_a_config_map():
    Path("net.yaml").write_text(support.TINY_YAML)
    recipe = "# Mine\r\nmodel: net.yaml\r\ndata: gs://b/é\r\nmodel_dir: gs://b/r\r\nflip: no\r\n"
    Path("mine.yaml").write_text(recipe, "utf-16")
    _, files, _ = yaml.safe_load_all(render("--image=i", "--", "--config=mine.yaml"))
    for name, text in files["data"].items():
        Path(name).write_text(text)
    words = [x.replace(FILES_PATH, ".") for x in container_of("--", "--config=mine.yaml")["args"]]
    wanted = trainer.load_config("mine.yaml", cache_limit="28672MiB")
    Path("net.yaml").unlink()
    given = flags.parse(recipes.FLAGS, words)
    assert trainer.load_config(given.pop("config"), **given) == wanted


def test_several_nodes_are_found_by_name_and_closed_to_others():
    text = render(
        "--image=i", "--workers=2", "--queue=q", "--service_account=s", "--", "--model_dir=gs://b/r"
    )
    service, policy, job = yaml.safe_load_all(text)
    labels, pod = job["spec"]["template"]["metadata"]["labels"], job["spec"]["template"]["spec"]
    assert (service["spec"]["clusterIP"], service["spec"]["publishNotReadyAddresses"]) == (
        "None",
        True,
    )
    assert service["spec"]["selector"] == labels == policy["spec"]["podSelector"]["matchLabels"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": {"matchLabels": labels}}]}]
    assert (job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"], pod["serviceAccountName"]) == (
        "q",
        "s",
    )
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 8


class Node:
    """Stands in for kubelets and DNS: runs each pod's own command here, and reports its exit."""

    def __init__(self, plane, volume):
        self.plane, self.volume, self.processes, self.ports, self.asked = (
            plane,
            volume,
            {},
            {},
            set(),
        )

    def tend(self):
        for pod in self.plane.get("pods")["items"]:
            name = pod["metadata"]["name"]
            if name not in self.processes:
                if "nodeName" not in pod["spec"]:
                    continue
                self.processes[name] = self.run(pod)
                self.report(name, {"phase": "Running"})
            elif pod["status"]["phase"] == "Running":
                self.follow(name, deleted="deletionTimestamp" in pod["metadata"])

    def run(self, pod):
        name, spec = pod["metadata"]["name"], pod["spec"]
        [container], root = spec["containers"], Path(name).absolute()
        index = pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"]
        env = {variable["name"]: variable.get("value", index) for variable in container["env"]}
        if "TF_CONFIG" in env:
            assert f'"{spec["hostname"]}.{spec["subdomain"]}:{manifests.PORT}"' in env["TF_CONFIG"]
            env["TF_CONFIG"] = re.sub(
                r"[\w.-]+:\d+",
                lambda host: f"127.0.0.1:{self.ports.setdefault(host[0], free_port())}",
                env["TF_CONFIG"],
            )
        env = {
            key: f"{root}{value}" if value.startswith("/") else value for key, value in env.items()
        }
        # The kubelet's rule: `$$` is `$`, and `$(NAME)` is a variable.
        words = [
            re.sub(r"\$(\$|\((\w+)\))", lambda m: env.get(m[2], "$"), word)
            for word in container["args"]
        ]
        words = [x.replace(VOLUME_PATH, str(self.volume)).replace(FILES_PATH, ".") for x in words]
        root.mkdir()
        for volume in (x["configMap"] for x in spec["volumes"] if "configMap" in x):
            for file, text in self.plane.get("configmap", volume["name"])["data"].items():
                (root / file).write_text(text)
        assert container["command"][:2] == ["python", "-m"]
        with (root / "log").open("w") as log:
            return support.start(
                container["command"][2],
                *words,
                env=env,
                cwd=root,
                stderr=log,
                start_new_session=True,
            )

    def follow(self, name, deleted):
        if deleted and name not in self.asked:
            self.asked.add(name)
            self.processes[name].terminate()
        if (status := self.processes[name].poll()) is not None:
            container = {
                "name": "main",
                "image": "i",
                "imageID": "",
                "ready": False,
                "restartCount": 0,
            }
            container["state"] = {"terminated": {"exitCode": status}}
            self.report(
                name,
                {"phase": "Failed" if status else "Succeeded", "containerStatuses": [container]},
            )

    def report(self, name, status):
        self.plane.kubectl(
            "patch",
            "pod",
            name,
            "--subresource=status",
            "--type=merge",
            "--patch",
            json.dumps({"status": status}),
        )

    def until(self, condition):
        support.wait_for(lambda: self.tend() or condition(), timeout=300, pause=0.3)


@pytest.fixture
def node(tmp_path):
    if not (control_plane.PROGRAMS / "kube-apiserver").exists():
        pytest.skip("needs etcd and Kubernetes: make servers")
    with control_plane.start(tmp_path) as plane:
        plane.kubectl(
            "label",
            "namespace",
            "default",
            "pod-security.kubernetes.io/enforce=restricted",
            "pod-security.kubernetes.io/warn=restricted",
        )
        node = Node(plane, Path("node0").absolute())
        yield node
        for process in node.processes.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def add_gke_node(plane, name, cpu, memory, gpus=0, labels=None, taints=()):
    """What GKE leaves of a 100 GB disk after its reservation and its eviction threshold."""
    room = {"cpu": cpu, "memory": memory, "pods": "110", "ephemeral-storage": str(DISK)}
    room |= {"nvidia.com/gpu": str(gpus)} if gpus else {}
    taints = [*taints, *[("nvidia.com/gpu", "present")] * bool(gpus)]
    spec = {"taints": [{"key": k, "value": v, "effect": "NoSchedule"} for k, v in taints]}
    status = {"allocatable": room, "capacity": room}
    plane.create("Node", name, metadata={"labels": labels or {}}, spec=spec, status=status)


def check_placement(plane):
    """With the real scheduler."""
    spot, card = ("cloud.google.com/gke-spot", "true"), "cloud.google.com/gke-accelerator"
    add_gke_node(plane, "small", "940m", "2800Mi")
    add_gke_node(plane, "t4", "7410m", "25Gi", 1, {card: "nvidia-tesla-t4"})
    for name in ("a100-0", "a100-1"):
        add_gke_node(plane, name, "95", "655Gi", 8, {card: "nvidia-tesla-a100"}, [spot])
    plane.kubectl("create", "namespace", "team")
    on_spot = [
        f"--toleration={'='.join(spot)}:NoSchedule",
        f"--node_selector={card}=nvidia-tesla-a100",
    ]
    more = ["--env=A=y", "--env=B=1e3,$(HOME)", "--secret=keys", "--pull_secret=registry"]
    train = ["--", "--config=imagenet", "--data=gs://b/d", "--model_dir=gs://b/r"]
    for name, words in {
        "untolerated": train,
        "big": ["--workers=2", *on_spot, *more, *train],
        "one": ["--gpus=1", *train],
        "board": ["--job=tensorboard", "--", "--logdir=gs://b/r"],
    }.items():
        text = render("--image=i", "--namespace=team", f"--name={name}", *words)
        assert plane.kubectl("apply", "--validate=strict", "--filename=-", input=text).stderr == ""

    def pods():
        found = plane.get("pods", "--namespace=team")["items"]
        return {x["spec"].get("nodeName"): x for x in found if x["status"].get("conditions")}

    support.wait_for(lambda: len(pods()) == 5, timeout=60, pause=0.3)
    placed = {node: pod["metadata"]["name"].partition("-")[0] for node, pod in pods().items()}
    wanted = {"a100-0": "big", "a100-1": "big", "t4": "one", "small": "board", None: "untolerated"}
    assert placed == wanted
    spec = pods()["a100-0"]["spec"]
    env = {x["name"]: x.get("value") for x in spec["containers"][0]["env"]}
    assert (env["A"], env["B"], env["NCCL_SOCKET_NTHREADS"]) == ("y", "1e3,$$(HOME)", "4")
    assert spec["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
    assert spec["imagePullSecrets"] == [{"name": "registry"}]
    [chief] = plane.get("pods", "--namespace=team", control_plane.chief_selector("big"))["items"]
    assert chief["spec"]["hostname"] == "big-0" and not plane.get("all")["items"][1:]


def test_jobs_are_scheduled_and_one_that_loses_a_pod_ends_with_the_unbroken_weights(node, photos):
    plane, run = node.plane, "it's $(HOME); $$x"
    for path in FILES:
        assert (
            plane.kubectl(
                "apply", "--dry-run=server", "--validate=strict", "--filename", path
            ).stderr
            == ""
        )
    check_placement(plane)
    for name in ("cpu-0", "cpu-1"):
        add_gke_node(plane, name, "7910m", "27Gi")
    plane.add_volume("v", node.volume)
    shutil.copytree(photos, node.volume / "photos")
    settings = workers.AUGMENTED | {"steps": 700}
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)

    def apply(name, count, **more):
        flags = support.tiny_flags(
            f"{VOLUME_PATH}/photos",
            model_dir=f"/mnt/volume/{run}",
            **settings | more,
        )
        text = render(
            "--image=i",
            f"--name={name}",
            f"--workers={count}",
            "--gpus=0",
            "--volume=v",
            "--",
            *flags,
        )
        assert plane.kubectl("apply", "--filename=-", input=text).stderr == ""

    apply("job", 2)
    node.until(lambda: workers.logged(run))
    survivor, victim = sorted(node.processes)
    plane.kubectl("delete", "pod", victim, "--wait=false")
    node.until(lambda: plane.outcome("job"))
    assert plane.outcome("job") == "CompletionsReached"
    assert workers.result(run) == workers.result("unbroken")
    assert [
        (name[:5], process.poll()) for name, process in node.processes.items() if name != survivor
    ] == [("job-1", 75), ("job-1", 0)]
    assert Path(survivor, "log").read_text().count("Resuming from step") == 1
    assert not plane.get("job", "job")["status"].get("failed")  # It cost no retry.

    apply("changed", 1, seed=1)
    node.until(lambda: plane.outcome("changed"))
    assert (plane.outcome("changed"), len(node.processes)) == ("PodFailurePolicy", 4)
