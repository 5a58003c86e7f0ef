"""A script for Slurm's sbatch, which saves before its time ends and then queues itself again."""

import math
import os
import shlex
import sys

from pipeline.errors import InputError, Stopped
from pipeline.runtime import schema
from trainer.jobs import settings
from trainer.jobs.settings import ForKubernetes, Job, Launch, require
from trainer.jobs.supervisor import QUICK_SECONDS

WARNING_SECONDS = 120  # Slurm may send the signal up to a minute sooner.
MAX_QUICK_REQUEUES = 10
_MODULES = {"train": "trainer.main", "prepare": "pipeline.prepare"}

# 138 is the status of a task that the warning reached before Python could catch it.
_RUN_AND_REQUEUE = f"""step=$!
trap 'kill -USR1 $step' USR1
trap : TERM
while kill -0 $step 2>/dev/null; do wait $step; done
wait $step
status=$?

# A job that was cancelled, or that Slurm is queueing again itself, is no longer running.
state=$(squeue --noheader --format=%T --jobs="$SLURM_JOB_ID")
if [[ ($status == {Stopped.exit_status} || $status == 138) && $state == RUNNING ]]; then
  if ((SECONDS > {QUICK_SECONDS} || ${{SLURM_RESTART_COUNT:-0}} < {MAX_QUICK_REQUEUES})); then
    scontrol requeue "$SLURM_JOB_ID"
  fi
fi
exit $status
"""


def check(launch: Launch) -> None:
    if unused := [name for name in schema.fields(ForKubernetes) if getattr(launch, name)]:
        raise InputError(f"--{unused[0]} is for Kubernetes. Leave it out with --scheduler=slurm.")
    if launch.job not in _MODULES:
        raise InputError(
            "Under Slurm, run TensorBoard on the login node: see docs/how-to/slurm.md."
        )
    require("queue", launch.queue, r"[-\w.,]*", "the name of a partition")


def text(launch: Launch, job: Job) -> str:
    """The job runs with this Python, in this working folder."""
    workers, gpus = (launch.workers, launch.gpus) if launch.job == "train" else (1, 0)
    cores = math.ceil(launch.cpus or settings.CORES_A_GPU * gpus)
    memory = round(1024 * (launch.memory_gb or settings.MEMORY_GB_A_GPU * gpus))
    for_tasks = [f"--cpus-per-task={cores}"] * bool(cores)  # srun does not always inherit it.
    options = [
        f"--job-name={launch.name}",
        *[f"--partition={launch.queue}"] * bool(launch.queue),
        f"--nodes={workers}",
        "--ntasks-per-node=1",
        *[f"--gres=gpu:{gpus}"] * bool(gpus),
        *for_tasks,
        *[f"--mem={memory}M"] * bool(memory),
        f"--signal=USR1@{WARNING_SECONDS}",
        "--requeue",
        "--output=%x-%j.out",
        "--open-mode=append",
    ]
    variables = ({} if gpus else {"CUDA_VISIBLE_DEVICES": "-1"}) | launch.variables
    # The chief may still be saving when the other workers have left.
    srun = ["srun", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0", *for_tasks]
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in options),
        "",
        f"cd {shlex.quote(os.getcwd())} || exit",
        "unset TF_CONFIG",
        *(f"export {name}={shlex.quote(value)}" for name, value in variables.items()),
        shlex.join([*srun, sys.executable, "-m", _MODULES[launch.job], *job.arguments]) + " &",
        _RUN_AND_REQUEUE,
    ]
    return "\n".join(lines)
