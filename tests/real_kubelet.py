"""Runs the Job under a real kubelet, in an image from buildah, and deletes a pod mid-run.

    sudo .venv/bin/python -m tests.real_kubelet

It needs `make servers`, and Debian's containerd, runc, buildah and iproute2. It is part of
`make test-slow`. Everything runs in private mount, PID and network namespaces. The pods have a
network of their own, and find each other through CoreDNS. The image holds this Python, and not the
Dockerfile's base.
"""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import yaml

from tests import control_plane, support, workers
from trainer import launch
from trainer.jobs.settings import VOLUME_PATH

IMAGE, SANDBOX = "localhost/trainer:test", "localhost/sandbox:test"
# The kubelet sets these for the whole machine, unless it finds them set.
SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}
CONTAINERD = """version = 2
root = "{work}/containerd"
state = "/run/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox}"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{plugins}"
conf_dir = "{work}/cni"
"""
NODE = "10.213.0.1"  # The gateway of the pods' network, which exists only in the namespace.
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.213.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
COREFILE = ".:53 {{\n kubernetes cluster.local {{\n  kubeconfig {config} x\n }}\n}}\n"


def run(*words):
    return subprocess.run(
        list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def isolate(work):
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{NODE}/32", "dev", "lo")
    for folder in ("/run", "/var/log", "/var/lib"):
        run("mount", "-t", "tmpfs", "none", folder)
    for name, value in SYSCTLS.items():
        run(
            "mount",
            "--bind",
            support.write(work / "sysctl" / name, b"%d\n" % value),
            f"/proc/sys/{name}",
        )


def build_images(work):
    buildah = ["buildah", f"--root={work}/buildah", "--storage-driver=overlay"]
    container = run(*buildah, "from", "scratch")
    root = Path(run(*buildah, "mount", container))
    root.chmod(0o755)
    unneeded = shutil.ignore_patterns(
        "include", "*.a", "site-packages", "__editable__*", "clang", "mypy"
    )
    shutil.copytree(sys.base_prefix, root / "python", symlinks=True, ignore=unneeded)
    site = root / Path(sysconfig.get_path("purelib", vars={"base": "python"}))
    shutil.copytree(sysconfig.get_path("purelib"), site, ignore=unneeded)
    for package in ("configs", "pipeline", "trainer"):
        shutil.copytree(support.ROOT / package, site / package)
    binaries = [
        sys.executable,
        *root.glob("python/lib/*/lib-dynload/*.so"),
        *site.glob("tensorflow/*.so.2"),
    ]
    listed = subprocess.run(["ldd", *binaries], capture_output=True, text=True, check=False).stdout
    libraries = set(re.findall(r"\s(/(?:usr/)?lib\S+) \(", listed))
    libraries |= {
        str(p)
        for name in ("dl", "rt", "pthread", "util")
        for p in Path("/lib").glob(f"*/lib{name}.so.?")
    }
    for library in libraries:
        support.write(root / library[1:], Path(library).read_bytes()).chmod(0o755)
    variables = [
        "--env=PATH=/python/bin",
        "--env=LD_LIBRARY_PATH=/python/lib",
        "--env=PYTHONHOME=/python",
    ]
    pause = json.dumps(["python", "-c", "import signal; signal.pause()"])
    run(*buildah, "config", *variables, "--workingdir=/tmp", f"--entrypoint={pause}", container)
    run(
        *buildah,
        "commit",
        "--quiet",
        "--disable-compression",
        container,
        f"docker-archive:{work}/image.tar:{IMAGE}",
    )
    run(*buildah, "rm", container)
    run("ctr", "--namespace=k8s.io", "images", "import", work / "image.tar")
    run("ctr", "--namespace=k8s.io", "images", "tag", IMAGE, SANDBOX)


def apply(plane, name):
    """The manifests, as they are printed. The recipe travels with them."""
    settings = workers.AUGMENTED | {"steps": 300, "model": "resnet20", "batch_size": 4}
    Path("recipe.yaml").write_text(yaml.safe_dump(settings | {"data": "sample", "image_size": 16}))
    flags = ["--config=recipe.yaml", f"--model_dir={VOLUME_PATH}/{name}", "--log_steps=1"]
    flags += ["--eval_freq=0", "--histogram_freq=0", "--nosync_bn"]
    size = {"workers": 2, "gpus": 0, "cpus": 0.5, "memory_gb": 4, "cache_gb": 1}
    text = support.printed(
        launch, *flags, image=IMAGE, name=name, volume="v", secret="keys", **size
    )
    plane.kubectl("apply", "--filename=-", input=text)


def main(work):
    isolate(work)
    (work / "containerd.toml").write_text(
        CONTAINERD.format(work=work, sandbox=SANDBOX, plugins=support.SERVERS / "lib/cni")
    )
    support.write(work / "cni/pods.conflist", json.dumps(NETWORK).encode())
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": NODE,
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [NODE],
        "clusterDomain": "cluster.local",
        "resolvConf": "",
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "failSwapOn": False,
        "oomScoreAdj": 0,
        "evictionHard": {"nodefs.available": "1Gi", "imagefs.available": "1Gi"},
        "imageGCHighThresholdPercent": 100,
        "makeIPTablesUtilChains": False,
    }
    (work / "kubelet.json").write_text(json.dumps(kubelet))
    (volume := work / "node0").mkdir()
    volume.chmod(0o777)
    with contextlib.ExitStack() as stack:
        runtime = stack.enter_context(
            control_plane.running(
                work, shutil.which("containerd"), f"--config={work}/containerd.toml"
            )
        )
        build_images(work)
        plane = stack.enter_context(control_plane.start(work))
        flags = [
            f"--config={work}/kubelet.json",
            f"--kubeconfig={plane.config}",
            f"--root-dir={work}/kubelet",
            f"--node-ip={NODE}",
        ]
        (work / "Corefile").write_text(COREFILE.format(config=plane.config))
        dns = stack.enter_context(control_plane.running(work, "coredns", f"-conf={work}/Corefile"))
        plane.add_volume("v", volume)
        plane.create("Secret", "keys", stringData={"TOKEN": "only for this test"})
        node = stack.enter_context(
            control_plane.running(work, "kubelet", *flags, "--hostname-override=node")
        )

        def wait(condition):
            support.wait_for(condition, runtime, node, dns, timeout=600, pause=1)

        apply(plane, "unbroken")
        wait(lambda: plane.outcome("unbroken"))
        apply(plane, "broken")
        wait(lambda: workers.logged("broken") or plane.outcome("broken"))
        _, victim = sorted(
            p["metadata"]["name"] for p in plane.get("pods", "--selector=job-name=broken")["items"]
        )
        plane.kubectl("delete", "pod", victim, "--wait=false")
        wait(lambda: plane.outcome("broken"))
        print(plane.kubectl("get", "jobs,pods").stdout)
        print(
            said := plane.kubectl(
                "logs", "--tail=-1", control_plane.chief_selector("broken")
            ).stdout
        )
        assert "Worker 0 of 2" in said and "Resuming from step" in said
        assert plane.outcome("broken") == "CompletionsReached"
        assert workers.result("broken") == workers.result("unbroken")
        print("The Job completed with the unbroken run's weights.")


if __name__ == "__main__":
    if os.getpid() == 1:
        os.chdir(sys.argv[1])
        main(Path.cwd())
    else:
        with tempfile.TemporaryDirectory() as folder:
            private = [
                "unshare",
                "--mount",
                "--pid",
                "--net",
                "--fork",
                "--mount-proc",
                "--kill-child",
            ]
            inner = [sys.executable, "-m", "tests.real_kubelet", folder]
            sys.exit(subprocess.run([*private, *inner], cwd=support.ROOT, check=False).returncode)
