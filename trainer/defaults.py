"""Fills in the settings that depend on the data, the devices or each other, and checks the rest."""

from dataclasses import replace
from typing import Any

from pipeline import datasets, survey
from pipeline.errors import InputError
from pipeline.index import Dataset
from trainer import recipes
from trainer.config import Config
from trainer.schedule import Plan

# Measured rather than chosen, so a resume keeps the run's own values.
_INHERITED = ("precision", "mean", "std")
_WEIGHT_DECAY = {"sgd": 1e-4, "adam": 0.0, "adamw": 0.05}


def model_dir(config: Config) -> str:
    """The run's folder, in a form that means the same from any working folder."""
    return datasets.locate(f"{config.model_dir or 'runs/default'}/").rstrip("/") or "/"


def resolve(config: Config, dataset: Dataset, earlier: dict[str, Any]) -> Any:
    """`config` with all decided but what `for_devices` decides.

    `earlier` holds the settings of the run to resume.
    """
    inherited = {name: earlier[name] for name in _INHERITED if name in earlier}
    inherited = {name: tuple(v) if isinstance(v, list) else v for name, v in inherited.items()}
    run = survey.suit(survey.fill(config, **inherited), dataset)
    run = survey.fill(
        run,
        optimizer="sgd" if dataset.classes else "adam",
        epochs=90.0 if len(dataset.train) >= 100_000 else 30.0,
    )
    run = survey.fill(
        run,
        learning_rate=0.1 * run.batch_size / 256 if run.optimizer == "sgd" else 1e-3,
        weight_decay=_WEIGHT_DECAY[run.optimizer],
        log_steps=min(max(Plan.of(run, dataset).steps // 100, 1), 100),
    )
    if run.xla and run.sync_bn:
        raise InputError("XLA cannot compile the all-reduce inside sync_bn. Pass --noxla.")
    return replace(
        run,
        model=recipes.load_model(run.model),
        epochs=None if run.steps else run.epochs,
        data=run.data and datasets.locate(run.data),
        model_dir=model_dir(run),
    )


def for_devices(config: Any, replicas: int, precision: str, on_gpu: bool) -> Any:
    check_batch(config.batch_size, replicas, config.accumulation_steps, config.mixes)
    return survey.fill(config, precision=precision, xla=on_gpu and not config.sync_bn)


def check_batch(batch_size: int, replicas: int, passes: int, pairs: bool = False) -> None:
    """Every replica must get the same number of images in every pass."""
    unit = replicas * passes * (2 if pairs else 1)
    if batch_size % unit:
        nearest = max((batch_size + unit // 2) // unit, 1) * unit
        parts = f"{replicas} replicas" + (f" x {passes} accumulation steps" if passes > 1 else "")
        parts += ", in the pairs that mixup and CutMix need" if pairs else ""
        raise InputError(
            f"A batch of {batch_size} does not divide among {parts}. "
            f"The nearest that does is --batch_size={nearest}."
        )
