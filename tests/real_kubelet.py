"""Runs the Job under a real kubelet, in an image from buildah, and deletes a pod mid-run.

    sudo .venv/bin/python -m tests.real_kubelet

It needs `make control-plane`, conda-forge's kubernetes-node in the same folder, and Debian's
containerd, runc and buildah. It is part of `make test-slow`. Everything runs in private mount, PID
and network namespaces. The image holds this Python, not the Dockerfile's base; the pods use the
node's network, and are placed without a scheduler.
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
from trainer.jobs import manifests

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
"""


def run(*words):
    return subprocess.run(
        list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout.strip()


def isolate(work):
    run("ip", "link", "set", "lo", "up")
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


def apply(plane, name, volume):
    settings = workers.AUGMENTED | {
        "steps": 300,
        "model": "resnet20",
        "batch_size": 4,
        "eval_freq": 0,
    }
    flags = support.tiny_flags("sample", model_dir=f"{manifests.VOLUME_PATH}/{name}", **settings)
    size = {"workers": 2, "gpus": 0, "cpus": 0.5, "memory_gb": 4, "cache_gb": 1}
    *rest, job = yaml.safe_load_all(
        support.printed(launch, *flags, image=IMAGE, name=name, volume="v", **size)
    )
    pod = job["spec"]["template"]["spec"]
    pod |= {"nodeName": "node", "hostNetwork": True}
    pod["volumes"][-1] = {"name": "volume", "hostPath": {"path": str(volume)}}
    addresses = {"cluster": {"worker": ["127.0.0.1:2222", "127.0.0.1:2223"]}}
    pod["containers"][0]["env"][-1]["value"] = json.dumps(addresses)
    plane.kubectl("apply", "--filename=-", input=yaml.safe_dump_all([*rest, job]))


def main(work):
    isolate(work)
    (work / "containerd.toml").write_text(CONTAINERD.format(work=work, sandbox=SANDBOX))
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "address": "127.0.0.1",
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
        ]
        node = stack.enter_context(
            control_plane.running(work, "kubelet", *flags, "--hostname-override=node")
        )

        def wait(condition):
            support.wait_for(condition, runtime, node, timeout=600, pause=1)

        apply(plane, "unbroken", volume)
        wait(lambda: plane.outcome("unbroken"))
        apply(plane, "broken", volume)
        wait(lambda: workers.logged("broken") or plane.outcome("broken"))
        survivor, victim = sorted(
            p["metadata"]["name"] for p in plane.get("pods", "--selector=job-name=broken")["items"]
        )
        plane.kubectl("delete", "pod", victim, "--wait=false")
        wait(lambda: plane.outcome("broken"))
        print(plane.kubectl("get", "jobs,pods").stdout)
        print(
            *(path.read_text() for path in Path("/var/log/pods").glob(f"*{survivor}*/main/*.log"))
        )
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
