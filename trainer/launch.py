"""Prints Kubernetes manifests for a run.

  python -m trainer.launch --image=IMAGE --workers=4 --gpus=8 -- \\
      --config=imagenet --data=gs://bucket/imagenet --model_dir=gs://bucket/run | kubectl apply -f -

See docs/kubernetes.md.
"""

import posixpath
import re
from typing import Any

import yaml

from pipeline import command, schema, storage
from pipeline.errors import InputError
from pipeline.shards import PrepareSettings
from trainer import Config, batch_size, main, manifests, recipes
from trainer.manifests import Launch

JOIN_SECONDS = 1800  # A preempted pod may need a new node, and then the image.


def render(given: dict[str, Any]) -> str:
    arguments = given.pop("arguments")
    launch = schema.parse(Launch, given)
    if not launch.image:
        raise InputError("Name the container image with --image.")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?", launch.name):
        raise InputError(
            "--name needs up to 50 lower-case letters, digits and dashes, starting with a letter."
        )
    if launch.job == "train":
        arguments = _check_training(launch, arguments)
    elif launch.job == "prepare":
        flags = command.parse(command.define_flags(PrepareSettings), arguments)
        _require_lasting("--output", schema.parse(PrepareSettings, flags).output, launch)
    elif not any(argument.startswith("--logdir") for argument in arguments):
        raise InputError("Give TensorBoard its folder: -- --logdir=gs://BUCKET/RUN.")
    return yaml.safe_dump_all(manifests.objects(launch, arguments), sort_keys=False, width=2**20)


def _check_training(launch: Launch, arguments: list[str]) -> list[str]:
    """Finds here what would otherwise fail in the cluster, after the wait for its GPUs."""
    flags = command.parse(main.define_flags(), arguments)
    recipe = main.pop_recipe(flags)
    # A recipe's file lies in the image or on the volume, and so cannot be checked here.
    is_file = recipe and recipe.endswith((".yaml", ".yml"))
    known = {} if is_file or not recipe else schema.plain(recipes.load_config(recipe))
    config = schema.parse(Config, known | flags)
    _require_lasting("--model_dir", config.model_dir, launch)
    if config.batch_size and config.strategy != "one_device":
        replicas = launch.workers * (launch.gpus or config.cpu_replicas)
        batch_size.check(config.batch_size, replicas, config.accumulation_steps, config.mixes)
    waits = launch.workers > 1 and "join_timeout" not in flags
    return [*arguments, f"--join_timeout={JOIN_SECONDS}"] if waits else arguments


def _require_lasting(flag: str, path: str | None, launch: Launch) -> None:
    on_volume = f"{posixpath.normpath(path or '')}/".startswith(f"{manifests.VOLUME_PATH}/")
    if not ((path or "").startswith(storage.SCHEME) or (launch.volume and on_volume)):
        raise InputError(
            f"{flag}={path or ''} would vanish with the pod. Use gs://BUCKET/PATH, or pass "
            f"--volume=CLAIM and a path under {manifests.VOLUME_PATH}."
        )


if __name__ == "__main__":
    values = command.define_flags(Launch)
    command.run(lambda given: print(render(given), end=""), __doc__, values, takes_arguments=True)
