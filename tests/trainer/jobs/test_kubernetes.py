import contextlib
import json
import os
import re
import shlex
import signal
from pathlib import Path

import pytest
import yaml

from pipeline.errors import InputError
from pipeline.runtime import flags
from tests import control_plane, support, workers
from tests.bucket import free_port
from trainer import launch
from trainer.jobs import manifests

FILES = sorted((support.ROOT / "k8s").glob("*.yaml"))


def render(*words):
    given = flags.parse([manifests.Launch], list(words), True)
    return support.printed(launch, *given.pop("arguments"), **given)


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
    ],
)
def test_launch_refuses(words, message):
    with pytest.raises(InputError, match=message):
        render("--image=i", *words.split())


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
                binding = {
                    "apiVersion": "v1",
                    "kind": "Binding",
                    "metadata": {"name": name},
                    "target": {"name": "node"},
                }
                self.plane.kubectl("create", "--filename=-", input=json.dumps(binding))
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
        words = [word.replace(manifests.VOLUME_PATH, str(self.volume)) for word in words]
        root.mkdir()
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
        pytest.skip("needs etcd and Kubernetes: make control-plane")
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


def test_a_job_replaces_only_the_deleted_pod_and_ends_with_the_unbroken_weights(node, photos):
    plane, run = node.plane, "it's $(HOME); $$x"
    for path in FILES:
        assert (
            plane.kubectl(
                "apply", "--dry-run=server", "--validate=strict", "--filename", path
            ).stderr
            == ""
        )
    settings = workers.AUGMENTED | {"steps": 700}
    workers.finish(workers.start(photos, model_dir="unbroken", **settings), 0)

    def apply(name, count, **more):
        flags = support.tiny_flags(
            photos,
            model=Path("tiny.yaml").absolute(),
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
