"""A real slurmctld and two slurmd on loopback, from Debian's packages."""

import contextlib
import getpass
import os
import socket
import subprocess

from tests import support
from tests.bucket import free_port

CONFIG = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/pgid
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=DEFAULT CPUs=4 RealMemory=1000 Gres=gpu:2
NodeName=node09 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]}
NodeName=node10 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=main Nodes=node[09-10] Default=YES State=UP
"""
# Slurm hands these out as if they were cards.
GRES = "Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n"
PATH = f"{os.environ['PATH']}:/usr/sbin"


class Slurm:
    def __init__(self, folder):
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
        self.env["PYTHONPATH"] = str(support.ROOT)

    def __call__(self, *words, input=None, check=True):
        env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"} | self.env
        done = subprocess.run(words, input=input, env=env, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout.strip()

    def job(self, number):
        fields = self("scontrol", "--oneliner", "show", "job", number).split()
        return dict(field.split("=", 1) for field in fields if "=" in field)


@contextlib.contextmanager
def start(folder):
    slurm, ports = Slurm(folder), [free_port() for _ in range(3)]
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    (folder / "slurm.conf").write_text(
        CONFIG.format(host=host, user=user, folder=folder, ports=ports)
    )
    (folder / "gres.conf").write_text(GRES)
    with contextlib.ExitStack() as stack:
        daemons = []
        for name, words in {
            "state": ["slurmctld"],
            "node09": ["slurmd", "-N", "node09"],
            "node10": ["slurmd", "-N", "node10"],
        }.items():
            (folder / name).mkdir()
            log = stack.enter_context((folder / f"{name}.log").open("w"))
            daemons.append(subprocess.Popen([*words, "-D"], env=slurm.env, stdout=log, stderr=log))
            stack.callback(daemons[-1].wait)
            stack.callback(daemons[-1].kill)
        support.wait_for(
            lambda: slurm("sinfo", "--noheader", "--format=%D %T", check=False) == "2 idle",
            *daemons,
            timeout=60,
            pause=0.3,
        )
        stack.callback(slurm, "scancel", f"--user={user}", "--signal=KILL", check=False)
        yield slurm
