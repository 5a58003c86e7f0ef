"""Fills in the settings that depend on the data, the devices or each other, and checks the rest."""

import logging
from dataclasses import replace
from typing import Any

from pipeline import datasets, schema, survey
from pipeline.errors import InputError
from pipeline.index import Dataset
from trainer import batch_size, networks, recipes, weights
from trainer.config import Config
from trainer.hardware import Hardware
from trainer.schedule import Plan
from trainer.weights import Trained

log = logging.getLogger(__name__)

FAST_UP_TO = 100_000
FEWEST_FOR_BATCH_NORM = 8
FEWEST_STEPS_TO_GROW = 100
LONGEST_WARMUP = 0.2
CLASSIC = {
    "defaults": "classic",
    "model": "resnet34",
    "zero_init_residual": False,
    "head_rate": 1.0,
    "momentum": 0.9,
    "schedule": "cosine",
    "warmup": 0.05,
    "label_smoothing": 0.0,
    "start_size": 1.0,
    "resize_at": (0.5, 0.8),
    "shallow_until": 0.0,
    "gentle_crops": False,
    "interpolation": "bilinear",
}
# Each optimizer's rate and weight decay. SGD's rate is for a batch of 256.
_RATES = {
    "sgd": (0.1, 1e-4),
    "adam": (0.001, 0.0),
    "adamw": (0.001, 0.05),
    "lamb": (0.005, 0.02),
    "muon": (0.05, 0.02),
}
# Measured, or chosen for the devices, so a resume keeps the run's own values.
_INHERITED = ("defaults", "precision", "mean", "std", "sync_bn", "batch_size", "warmup")
# A resume does not need the weights that the run began with.
_OF_THE_WEIGHTS = (
    *("model", "image_size", "channels", "center_crop", "interpolation"),
    *("crop", "flip", "min_crop_area", "crop_padding"),
)


def model_dir(config: Config) -> str:
    """The run's folder, in a form that means the same from any working folder."""
    folder = config.model_dir or ("runs/finetune" if config.weights else "runs/default")
    return datasets.locate_path(folder)


def stored(settings: dict[str, Any]) -> Config:
    """A run's recorded settings. One that the record lacks had its classic value."""
    return survey.fill(schema.parse(Config, settings), **CLASSIC)


def as_begun(config: Config, earlier: Config) -> Config:
    """For a run that began under other defaults: what `config` leaves open stays as it was."""
    names = schema.fixed(earlier).keys() - {"weights", "epochs", "steps"}
    return survey.fill(config, **{name: getattr(earlier, name) for name in names})


def resolve(
    config: Config,
    dataset: Dataset,
    earlier: Config | None = None,
    trained: Trained | None = None,
    replicas: int = 1,
) -> Any:
    """`config` with all decided but what `for_devices` decides.

    `earlier` holds the settings of the run to resume, and `trained` the weights to start from.
    """
    run: Any = config
    if earlier:
        names = _INHERITED + (_OF_THE_WEIGHTS if config.weights else ())
        run = survey.fill(run, **{name: getattr(earlier, name) for name in names})
    if trained:
        run = _suit_weights(run, trained, dataset)
    run = survey.fill(
        _with_default_recipe(run, dataset),
        **CLASSIC,
        optimizer="sgd" if dataset.classes else "adam",
        epochs=90.0 if len(dataset.train) >= 100_000 else 30.0,
    )
    base = run.base_batch_size or survey.batch_size(len(dataset.train))
    run = survey.fill(run, batch_size=batch_size.suited(run, base, replicas, len(dataset.train)))
    plan = Plan.of(run, dataset)
    # A batch that the user gives beside no recipe has no usual size to be compared with.
    has_grown = run.batch_size >= 2 * base and (run.base_batch_size or not config.batch_size)
    if has_grown and config.warmup is None and not earlier:
        five_epochs = min(batch_size.WARMUP_EPOCHS / plan.epoch(plan.steps), LONGEST_WARMUP)
        run = replace(run, warmup=max(run.warmup, round(five_epochs, 4)))
    if trained and _keeps_augmentation(trained, dataset):
        run = _with_augmentation_of(trained, run, config)
    if plan.steps < FEWEST_STEPS_TO_GROW:  # Batch norm's statistics would not catch up.
        run = replace(
            run, start_size=config.start_size or 1.0, shallow_until=config.shallow_until or 0.0
        )
    strength = min(plan.epoch(plan.steps) / 100, 1) ** 0.25 if run.gentle_crops else 1
    center_crop = (trained and trained.view.center_crop) or survey.CENTER_CROP
    run = survey.fill(
        survey.suit(run, dataset, strength, center_crop),
        weight_decay=_RATES[run.optimizer][1],
        log_steps=min(max(plan.steps // 100, 1), 100),
    )
    run = replace(
        run,
        learning_rate=_learning_rate(run, base if has_grown else None),
        reference_batch=run.reference_batch and run.batch_size,
        shallow_until=0.0 if run.weights else run.shallow_until,  # It would skip trained blocks.
        model=recipes.load_model(run.model),
        epochs=None if run.steps else run.epochs,
        data=run.data and datasets.locate(run.data),
        weights=run.weights and weights.locate(run.weights),
        model_dir=model_dir(run),
    )
    _check(run, dataset)
    return run


def for_devices(config: Any, hardware: Hardware, begun: bool = False) -> Any:
    replicas, on_gpu, precision = hardware
    batch_size.check(config.batch_size, replicas, config.accumulation_steps, config.mixes, begun)
    together = config.batch_size // config.accumulation_steps
    normalizes = networks.find(config.model).normalize and not config.freeze
    too_few = normalizes and together // replicas < FEWEST_FOR_BATCH_NORM
    config = survey.fill(config, sync_bn=too_few and replicas > 1 and not config.xla)
    seen = together if config.sync_bn else together // replicas
    if normalizes and seen < FEWEST_FOR_BATCH_NORM:
        log.warning(
            "Batch norm sees only %d images at a time, which costs accuracy. In a new run, raise "
            "--batch_size%s.",
            seen,
            ", or pass --sync_bn --noxla" if seen < together else "",
        )
    return survey.fill(config, precision=precision, xla=on_gpu and not config.sync_bn)


def _with_default_recipe(config: Config, dataset: Dataset) -> Config:
    fast = dataset.classes and len(dataset.train) <= FAST_UP_TO
    name = config.defaults or ("finetune" if config.weights else "fast" if fast else "classic")
    values = {} if name == "classic" else recipes.settings(name)
    if config.optimizer not in (None, values.get("optimizer")):
        values = {
            key: value for key, value in values.items() if key not in recipes.TUNED_FOR_OPTIMIZER
        }
    if config.learning_rate:
        values.pop("reference_batch", None)
    return survey.fill(config, defaults=name, **values)


def _suit_weights(config: Config, trained: Trained, dataset: Dataset) -> Config:
    own = trained.network
    config = survey.fill(config, model=networks.name_of(own) or own)
    assert config.model
    networks.check_deepening(own, networks.find(recipes.load_model(config.model)))
    white = survey.white(dataset.train)
    # Pixels on a scale of their own are measured, like those of any other run.
    if white == trained.white or (white and trained.white):
        view = trained.for_pixels(white).view
        config = survey.fill(config, mean=view.mean, std=view.std)
    view = trained.view
    if config.channels not in (None, view.channels):
        raise InputError(f"channels is {config.channels}, but the weights take {view.channels}.")
    return survey.fill(
        config, image_size=view.image_size, channels=view.channels, interpolation=view.interpolation
    )


def _keeps_augmentation(trained: Trained, dataset: Dataset) -> bool:
    """A run's crops and flips suit the same task, unless they would cut other, wider images."""
    if not trained.augmentation or bool(trained.classes) != bool(dataset.classes):
        return False
    return (
        trained.augmentation.crop == "none"
        or trained.has_seen(dataset.train)
        or not survey.is_wide(dataset.train)
    )


def _with_augmentation_of(trained: Trained, run: Any, given: Config) -> Any:
    own = trained.augmentation
    assert own
    padding = own.crop_padding * run.image_size // own.image_size
    run = survey.fill(run, crop=own.crop, flip=own.flip, crop_padding=padding)
    if given.min_crop_area is None:  # The gentler of the run's and the recipe's.
        run = replace(run, min_crop_area=max(run.min_crop_area or 0, own.min_crop_area) or None)
    return survey.fill(run, center_crop=trained.view.center_crop) if run.crop == own.crop else run


def _learning_rate(config: Any, grown_from: int | None) -> float:
    is_sgd = config.optimizer == "sgd"
    rate, reference = config.learning_rate, config.reference_batch
    if not rate:
        rate, reference = _RATES[config.optimizer][0], reference or (256 if is_sgd else grown_from)
    if reference in (None, config.batch_size):
        return rate
    if is_sgd:
        return rate * config.batch_size / reference
    return rate * (config.batch_size / reference) ** 0.5


def _check(config: Any, dataset: Dataset) -> None:
    if config.xla and config.sync_bn:
        raise InputError("XLA cannot compile the all-reduce inside sync_bn. Pass --noxla.")
    if config.freeze and not config.weights:
        raise InputError("--freeze keeps trained weights as they are, so it needs --weights.")
    if config.loss == "binary" and not dataset.classes:
        raise InputError("The binary loss is for classes, but the data has values.")
    if len(config.resize_at) > 8:
        raise InputError("resize_at takes at most 8 values, since each size is compiled anew.")
    network = networks.find(config.model)
    networks.check_size(network, config.image_size, config.test_size or config.image_size)
