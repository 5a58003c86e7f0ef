"""`--dry_run`: all that comes before the first step, on this worker alone, and then the plan."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import yaml

from pipeline.runtime import machine
from pipeline.sources import datasets
from pipeline.sources.crew import Crew
from trainer.config import defaults, hardware
from trainer.config.networks import STORED
from trainer.config.plan import Plan
from trainer.config.settings import Settings
from trainer.distributed import cluster
from trainer.runs.bucket_folder import open_folder
from trainer.runs.folder import RunFolder
from trainer.tasks.known import summary
from trainer.training.request import Request
from trainer.weights import opening
from trainer.weights.trained import TrainedModel

_IMAGES = 16  # That are read, decoded and augmented.


def plan(request: Request) -> str:
    """Raises what the run would. It writes only to the cache."""
    workers = cluster.discover(request.devices.strategy)
    datasets.require(request.data)
    folder = open_folder(defaults.model_dir(request.given), request.data)
    if result := folder.result():
        request.refuse_changes(folder)
        return f"The run in {folder.url} has already finished: {summary(result)}."
    earlier = folder.earlier()
    if workers.is_chief:
        folder.check_writable()
    division, trained = request.open_data(earlier, Crew(shelf=folder.store))
    machine.import_tensorflow()
    from trainer.distributed import devices
    from trainer.training import assembly

    common = hardware.together([devices.hardware(request.devices)] * workers.size)
    settings = request.settings(division.dataset, common, earlier, trained)
    defaults.check_devices(settings, common.replicas, begun=bool(earlier))
    own = replace(settings.sampling, batch_size=settings.sampling.batch_size // workers.size)
    alone = replace(settings, sampling=own, devices=replace(settings.devices, loader_workers=0))
    with contextlib.ExitStack() as stack:
        replicas = devices.set_up(settings.devices)
        saved = _stored_model(settings, folder, request) if earlier else None
        run = assembly.assemble(alone, division.dataset, replicas, stack, trained or saved)
        run.loaders["train"].batch(np.arange(_IMAGES))
    settings = replace(
        settings, devices=replace(settings.devices, accumulation_steps=run.step.passes)
    )
    where = replicas.description + f" on each of {workers.size} workers" * (workers.size > 1)
    lines = [
        yaml.safe_dump(settings.plain(), sort_keys=False, default_flow_style=None),
        assembly.headline(settings, division.dataset, where),
        *_schedule(settings, len(division.dataset.train), common.replicas),
        f"It would {'resume the run' if earlier else 'begin a new run'} in {folder.url}.",
        "The checks have passed. Nothing was trained.",
    ]
    return "\n".join(lines)


def _stored_model(settings: Settings, folder: RunFolder, request: Request) -> TrainedModel | None:
    """One that only the run's checkpoints describe."""
    return opening.load(folder.url, request.data) if settings.model.model == STORED else None


def _schedule(settings: Settings, examples: int, replicas: int) -> Iterator[str]:
    from trainer.training import schedule

    own, batch, passes = (
        settings.schedule,
        settings.sampling.batch_size,
        settings.devices.accumulation_steps,
    )
    length = Plan.of(own.epochs, own.steps, batch, examples)
    yield (
        f"{length.steps:,} steps make {length.epoch(length.steps):.3g} epochs. A replica has room "
        f"for its {batch // replicas // passes:,} images at a time."
    )
    first = 0
    for phase in schedule.phases(settings, length.steps):
        yield phase.describe(first)
        first = phase.stop
