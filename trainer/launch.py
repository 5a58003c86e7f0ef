"""Prints Kubernetes manifests for a run.

  python -m trainer.launch --image=IMAGE --workers=4 --gpus=8 -- \\
      --config=imagenet --data=gs://bucket/imagenet --model_dir=gs://bucket/run | kubectl apply -f -

See docs/how-to/cluster.md.
"""

import yaml

from pipeline.runtime import command, schema
from trainer.jobs import checks, manifests


def main(given: schema.Values) -> None:
    arguments = given.pop("arguments", [])
    launch = schema.parse(manifests.Launch, given)
    objects = manifests.objects(launch, checks.checked_arguments(launch, arguments))
    print(yaml.safe_dump_all(objects, sort_keys=False, width=2**20), end="")


if __name__ == "__main__":
    command.run(main, __doc__, [manifests.Launch], takes_arguments=True)
