"""Finds here what would otherwise fail in the cluster, after the wait for its GPUs."""

import posixpath
import re

from pipeline.errors import InputError
from pipeline.runtime import flags, schema
from pipeline.sources.prepared import PrepareSettings
from pipeline.storage import store
from trainer.config import batch_size, recipes
from trainer.config.settings import GROUPS, Config
from trainer.jobs import manifests
from trainer.jobs.manifests import Launch

JOIN_SECONDS = 1800  # A preempted pod may need a new node, and then the image.


def checked_arguments(launch: Launch, arguments: list[str]) -> list[str]:
    """The container's flags, with any that a cluster needs added."""
    if not launch.image:
        raise InputError("Name the container image with --image.")
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,48}[a-z0-9])?", launch.name):
        raise InputError(
            "--name needs up to 50 lower-case letters, digits and dashes, starting with a letter."
        )
    if launch.job == "train":
        arguments = _check_training(launch, arguments)
    elif launch.job == "prepare":
        given = flags.parse([PrepareSettings], arguments)
        _require_lasting("--output", schema.parse(PrepareSettings, given).output, launch)
    elif not any(argument.startswith("--logdir") for argument in arguments):
        raise InputError("Give TensorBoard its folder: -- --logdir=gs://BUCKET/RUN.")
    return arguments


def _check_training(launch: Launch, arguments: list[str]) -> list[str]:
    given = flags.parse(recipes.FLAGS, arguments)
    recipe = recipes.recipe_of(given)
    # A recipe's file lies in the image or on the volume, and so cannot be checked here.
    is_file = recipe and recipe.endswith((".yaml", ".yml"))
    known = {} if is_file or not recipe else schema.plain(recipes.load_config(recipe))
    config = Config(**schema.check(GROUPS, known | given))
    _require_lasting("--model_dir", config.model_dir, launch)
    if config.batch_size and config.strategy != "one_device":
        replicas = launch.workers * (launch.gpus or config.cpu_replicas)
        pairs = bool(config.mixup or config.cutmix)
        batch_size.check(config.batch_size, replicas, config.accumulation_steps or 1, pairs)
    waits = launch.workers > 1 and "join_timeout" not in given
    return [*arguments, f"--join_timeout={JOIN_SECONDS}"] if waits else arguments


def _require_lasting(flag: str, path: str | None, launch: Launch) -> None:
    on_volume = f"{posixpath.normpath(path or '')}/".startswith(f"{manifests.VOLUME_PATH}/")
    if not (store.is_remote(path or "") or (launch.volume and on_volume)):
        raise InputError(
            f"{flag}={path or ''} would vanish with the pod. Use gs://BUCKET/PATH, or pass "
            f"--volume=CLAIM and a path under {manifests.VOLUME_PATH}."
        )
