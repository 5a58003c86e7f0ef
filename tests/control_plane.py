"""A real Kubernetes control plane on loopback, from the programs of `make servers`."""

import contextlib
import json
import re
import secrets
import subprocess

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests import support
from tests.bucket import free_port

PROGRAMS = support.SERVERS / "bin"


class ControlPlane:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "kubeconfig"

    def kubectl(self, *words, input=None, check=True):
        line = [
            PROGRAMS / "kubectl",
            f"--kubeconfig={self.config}",
            f"--cache-dir={self.folder}/cache",
            *words,
        ]
        done = subprocess.run(line, input=input, capture_output=True, text=True, check=False)
        assert not check or done.returncode == 0, done.stderr
        return done

    def get(self, *words):
        return json.loads(self.kubectl("get", "--output=json", *words).stdout)

    def create(self, kind, name, **fields):
        content = {"apiVersion": "v1", "kind": kind, **fields}
        content["metadata"] = {"name": name} | fields.get("metadata", {})
        self.kubectl("create", "--filename=-", input=json.dumps(content))

    def add_volume(self, name, path):
        """A claim that all nodes can mount."""
        common = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size = {"storage": "1Gi"}
        self.create(
            "PersistentVolume",
            name,
            spec=common | {"capacity": size, "hostPath": {"path": str(path)}},
        )
        self.create("PersistentVolumeClaim", name, spec=common | {"resources": {"requests": size}})

    def outcome(self, job):
        """The reason that the Job gives for having ended, or None."""
        conditions = self.get("job", job)["status"].get("conditions", [])
        return next((c["reason"] for c in conditions if c["type"] in ("Complete", "Failed")), None)


@contextlib.contextmanager
def running(folder, program, *flags):
    with (folder / f"{str(program).rpartition('/')[2]}.log").open("w") as log:
        process = subprocess.Popen([PROGRAMS / program, *flags], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def start(folder):
    plane, token, key = ControlPlane(folder), secrets.token_hex(), folder / "accounts.key"
    client, peer, api = (f"127.0.0.1:{free_port()}" for _ in range(3))
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    pem = (
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.NoEncryption(),
    )
    key.write_bytes(rsa.generate_private_key(65537, 2048).private_bytes(*pem))
    config = {
        "clusters": [
            {"name": "c", "cluster": {"server": f"https://{api}", "insecure-skip-tls-verify": True}}
        ],
        "users": [{"name": "u", "user": {"token": token}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    plane.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
    etcd = [f"--data-dir={folder}/etcd", f"--listen-peer-urls=http://{peer}"]
    etcd += [f"--listen-client-urls=http://{client}", f"--advertise-client-urls=http://{client}"]
    server = [
        f"--etcd-servers=http://{client}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        f"--secure-port={api.partition(':')[2]}",
        "--endpoint-reconciler-type=none",
        f"--cert-dir={folder}/certificates",
        f"--token-auth-file={folder}/tokens.csv",
        "--authorization-mode=RBAC",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
        f"--service-account-issuer=https://{api}",
        "--service-cluster-ip-range=127.9.0.0/24",
        "--kubelet-preferred-address-types=InternalIP",
        "--disable-admission-plugins=TaintNodesByCondition",  # No controller would lift its taint.
    ]
    client_flags = [f"--kubeconfig={plane.config}", "--leader-elect=false", "--secure-port=0"]
    controllers = "job,serviceaccount,garbagecollector,deployment,replicaset,endpointslice"
    manager = [*client_flags, f"--controllers={controllers},persistentvolume-binder"]
    with (
        running(folder, "etcd", *etcd) as first,
        running(folder, "kube-apiserver", *server) as second,
    ):
        support.wait_for(
            lambda: not plane.kubectl("get", "namespace/default", check=False).returncode,
            first,
            second,
            pause=1,
        )
        with (
            running(folder, "kube-controller-manager", *manager),
            running(folder, "kube-scheduler", *client_flags),
        ):
            yield plane


def chief_selector(job):
    """That by which the how-to has `kubectl logs` reach the chief."""
    text = (support.ROOT / "docs/how-to/cluster.md").read_text()
    return re.search(r"kubectl logs [^`]*?(--selector=\S+)", text)[1].replace("=resnet", f"={job}")
