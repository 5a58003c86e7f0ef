"""Checks a job, and prints it for Kubernetes or for Slurm. The flags after -- are the job's.

  python -m trainer.launch --image=IMAGE --workers=4 --gpus=8 -- \\
      --config=imagenet --data=gs://bucket/imagenet --model_dir=gs://bucket/run | kubectl apply -f -
  python -m trainer.launch --scheduler=slurm --workers=4 --gpus=8 -- \\
      --config=imagenet --data=/datasets/imagenet --model_dir=runs/imagenet | sbatch --time=4:00:00

See docs/how-to/cluster.md and docs/how-to/slurm.md.
"""

from pipeline.runtime import command, schema
from trainer.jobs import checks, manifests, sbatch
from trainer.jobs.settings import Launch

SCHEDULERS = {"kubernetes": manifests, "slurm": sbatch}
COMMON = ("scheduler", "image", "workers", "gpus", "name")


def main(given: schema.Values) -> None:
    arguments = given.pop("arguments", [])
    launch = schema.parse(Launch, given)
    scheduler = SCHEDULERS[launch.scheduler]
    scheduler.check(launch)
    print(scheduler.text(launch, checks.checked(launch, arguments)), end="")


if __name__ == "__main__":
    command.run(main, __doc__, [Launch], COMMON, takes_arguments=True)
