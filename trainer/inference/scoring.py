"""Scores a trained model on data, and writes its report."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import InputError
from pipeline.index.dataset import Split, pixel_max
from pipeline.loading.settings import InputSettings
from pipeline.runtime import machine, streams, text
from pipeline.runtime.schema import optional
from pipeline.sources import datasets, pixels
from pipeline.sources.given import Given
from pipeline.sources.tree import REPORT_FILES
from pipeline.storage import delivery, files
from trainer.config.settings import DeviceSettings
from trainer.inference import selection
from trainer.inference.settings import InferenceSettings, batch_size
from trainer.tasks.task import Report, Scores
from trainer.weights.opening import open_weights
from trainer.weights.trained import TrainedModel


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(InferenceSettings, selection.SelectionSettings):
    """The model, the data, and what to report."""

    output: str = optional(
        "", "A folder for accuracy by class, confusions and mistakes, as CSV files and pictures."
    )


def evaluate(
    settings: EvaluateSettings, trained: TrainedModel | None = None, given: Given | None = None
) -> tuple[Scores, Report | None]:
    """A program may pass the model and the data, in place of those that the settings name."""
    if given is None:
        datasets.require(settings)
    trained, output = trained or open_weights(settings), settings.output
    if output and not trained.task.has_report:
        raise InputError(f"--output reports on classes, but this model predicts {trained.task}.")
    chosen, skipped = selection.select(settings, trained, given)
    with delivery.replacing_own(output, REPORT_FILES) if output else contextlib.nullcontext() as to:
        scores, report = score(replace(trained, task=chosen.task), chosen.split, skipped, settings)
        if report and chosen.assumed:
            report.refuse_wrong_alignment()
        if report and to:
            _save(report, to)
    return scores, report


def score(
    trained: TrainedModel, split: Split, skipped: list[str], settings: InferenceSettings
) -> tuple[Scores, Report | None]:
    """On every device of this machine. The split's targets are in the model's own terms."""
    trained = trained.for_pixels(pixel_max(split)).for_files(pixels.some_files(split))
    machine.import_tensorflow()
    from pipeline.loading.loader import Loader, Share
    from trainer.distributed import devices
    from trainer.inference import folding
    from trainer.inference.evaluator import Evaluator

    replicas, own = devices.set_up(DeviceSettings()), trained.preprocessing
    each = batch_size(
        settings, own.image_size, -(-len(split) // replicas.replicas), replicas.on_gpu
    )
    forward = folding.forward(trained, settings.flip_average, settings.precision)
    share = Share(each, replicas.replicas)
    with (
        Loader(split, InputSettings.for_scoring(own), share, skipped) as loader,
        streams.counting(-(-len(split) // share.round), "batches") as bar,
    ):

        def count_batch() -> bool:
            bar.update()
            return False

        evaluator = Evaluator(forward, trained.task, loader, replicas, xla=False)
        scores = evaluator(count_batch) | {"skipped": sorted(loader.renderer.skipped)}
    return scores, evaluator.report()


def _save(report: Report, folder: Path) -> None:
    with files.writing(folder):
        for name, rows in report.tables().items():
            # Excel needs the byte order mark to read UTF-8.
            (folder / f"{name}.csv").write_text(text.csv_text(rows), "utf-8-sig")
        for name, picture in report.pictures().items():
            picture.save(folder / f"{name}.png")
