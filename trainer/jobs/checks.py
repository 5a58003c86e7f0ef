"""Finds here what would otherwise fail in the cluster, after the wait for its GPUs."""

import logging
import os
import posixpath
from pathlib import Path

import yaml

from pipeline.errors import InputError
from pipeline.runtime import flags, schema
from pipeline.runtime.schema import Values
from pipeline.sources import datasets, tfds
from pipeline.sources.prepared import PrepareSettings
from pipeline.sources.settings import DataSettings
from pipeline.storage import cache, files, store
from trainer.config import batch_size, defaults, recipes
from trainer.config.settings import GROUPS, Config
from trainer.jobs.settings import FILES_PATH, VOLUME_PATH, Job, Launch
from trainer.weights import published

log = logging.getLogger(__name__)

JOIN_SECONDS = 1800  # A preempted pod may need a new node, and then the image.
_NOT_PATHS = (tfds.SCHEME, published.SCHEME)


def checked(launch: Launch, arguments: list[str]) -> Job:
    """The job, with any flags that a cluster needs added."""
    if launch.job == "train":
        return _training(launch, arguments)
    if launch.job == "tensorboard":
        if not any(argument.startswith("--logdir") for argument in arguments):
            raise InputError("Give TensorBoard its folder: -- --logdir=gs://BUCKET/RUN.")
        return Job(arguments)
    values = schema.check([PrepareSettings], flags.parse([PrepareSettings], arguments))
    _require_lasting("--output", schema.build(PrepareSettings, values).output, launch)
    _require_inputs(launch, values)
    return Job(arguments, cache_limit=_cache_limit(launch, values))


def _training(launch: Launch, arguments: list[str]) -> Job:
    given, carried, added = flags.parse(recipes.FLAGS, arguments), {}, {}
    given.pop("dry_run", None)
    recipe = recipes.recipe_of(given)
    is_known = not (recipe and _lies_in_the_cluster(launch, recipe))
    if recipe and is_known and recipe not in recipes.names() and launch.scheduler == "kubernetes":
        carried["recipe.yaml"] = _text_of(recipes.require(recipe))
        added["config"] = f"{FILES_PATH}/recipe.yaml"
    own = recipes.read_yaml(recipes.require(recipe)) if recipe and is_known else {}
    model = given.get("model", own.get("model"))
    if isinstance(model, str) and model.lower().endswith((".yaml", ".yml")):
        if _lies_in_the_cluster(launch, model):
            given["model"] = None
        elif launch.scheduler == "kubernetes" and recipes.load_model(model):
            carried["model.yaml"], added["model"] = _text_of(model), f"{FILES_PATH}/model.yaml"
    config = recipes.load_config(recipe if is_known else None, **given)
    values = schema.check(GROUPS, schema.plain(config))
    if is_known or config.model_dir:
        _require_lasting("--model_dir", config.model_dir or "runs/default", launch)
    _require_inputs(launch, values, needs_data=is_known)
    _check_devices(launch, config)
    if is_known:
        defaults.refuse_contradictions(values)
    if launch.scheduler == "kubernetes" and launch.workers > 1 and not config.join_timeout:
        added["join_timeout"] = str(JOIN_SECONDS)
    if launch.workers == 1 and config.strategy == "multi_worker":
        added["strategy"] = "auto"  # A lone pod has no cluster to find.
    return Job(_with_flags(arguments, added), carried, _cache_limit(launch, values))


def _with_flags(arguments: list[str], added: dict[str, str]) -> list[str]:
    """Each takes the place of one of the same name. Of two flags, the trainer takes the last."""
    kept = [x for x in arguments if not x.startswith(tuple(f"--{name}=" for name in added))]
    return [*kept, *(f"--{name}={value}" for name, value in added.items())]


def _text_of(path: str | Path) -> str:
    values = recipes.read_yaml(Path(path).expanduser())
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _lies_in_the_cluster(launch: Launch, path: str) -> bool:
    """Whether a YAML file is on the volume or in the image, and so cannot be checked here."""
    if launch.scheduler != "kubernetes" or not path.startswith("/"):
        return False
    if not _is_on_volume(launch, path) and (os.path.exists(path) or path.startswith(VOLUME_PATH)):
        return False
    log.warning("%s cannot be checked here. It must be in the image or on the volume.", path)
    return True


def _require_inputs(launch: Launch, values: Values, needs_data: bool = True) -> None:
    data = schema.build(DataSettings, values)
    if needs_data and not data.data:
        raise InputError("The job has no data. Pass --data=PATH after `--`.")
    if data.data == datasets.SAMPLE:
        log.warning("The job will use the built-in sample. For your own images, pass --data=PATH.")
    for name in ("data", "validation_data", "labels", "weights"):
        path = values.get(name, datasets.SAMPLE)
        if path == datasets.SAMPLE or path.startswith(_NOT_PATHS) or store.is_remote(path):
            continue
        if launch.scheduler == "slurm":
            whole = (
                datasets.locate_labels(path, datasets.locate(data.data))
                if name == "labels"
                else store.locate(path)
            )
            if not (store.is_remote(whole) or os.path.exists(whole)):
                raise InputError(f"--{name}={path} does not exist.")
            continue
        is_within_data = (
            name == "labels" and not os.path.isabs(path) and not os.path.exists(store.locate(path))
        )
        if not (is_within_data or _is_on_volume(launch, path)):
            raise InputError(f"The pods will not find --{name}={path}. {_WHERE}")


def _check_devices(launch: Launch, config: Config) -> None:
    if config.strategy == "one_device" and launch.workers > 1:
        raise InputError("The job has several workers, so leave out --strategy=one_device.")
    if config.batch_size and config.strategy != "one_device":
        replicas = launch.workers * (launch.gpus or config.cpu_replicas)
        pairs = bool(config.mixup or config.cutmix)
        batch_size.check(config.batch_size, replicas, config.accumulation_steps or 1, pairs)


def _cache_limit(launch: Launch, values: Values) -> int | None:
    """As `Job` has it."""
    folder, limit = values.get("cache_dir"), values.get("cache_limit")
    if folder and _is_on_volume(launch, folder):
        return None
    is_writable = not folder or f"{posixpath.normpath(folder)}/".startswith(("/cache/", "/tmp/"))
    if launch.scheduler == "kubernetes" and not is_writable:
        raise InputError(
            f"The pods cannot write to --cache_dir={folder}. Leave it out, or pass --volume=CLAIM "
            f"and a path under {VOLUME_PATH}."
        )
    return cache.limit_in_bytes(limit) if limit else 0


_WHERE = (
    f"Use gs://BUCKET/PATH, s3://BUCKET/PATH, or --volume=CLAIM and a path under {VOLUME_PATH}."
)


def _is_on_volume(launch: Launch, path: str) -> bool:
    return bool(launch.volume) and f"{posixpath.normpath(path)}/".startswith(f"{VOLUME_PATH}/")


def _require_lasting(flag: str, path: str, launch: Launch) -> None:
    if not path:
        raise InputError(f"Say where to write, with {flag} after `--`.")
    if store.is_remote(path):
        store.bucket_and_prefix(path)
    elif launch.scheduler == "slurm":
        files.check_writable(Path(store.locate(path)))
    elif not _is_on_volume(launch, path):
        raise InputError(f"{flag}={path} would vanish with the pod. {_WHERE}")
