"""Scores a model on the validation split, or else on the images that it was not trained on.

python -m trainer.evaluate --weights=runs/default --data=my_photos --output=report
python -m trainer.evaluate --weights=hf:timm/resnet34.tv_in1k --data=/imagenet --json
"""

import contextlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline import command, datasets, delivery, files, machine, schema, survey, text
from pipeline.errors import InputError
from pipeline.index import Split
from pipeline.schema import setting
from pipeline.settings import InputSettings
from pipeline.sources.tree import REPORT_FILES
from trainer import classes, console, selection
from trainer.config import Config
from trainer.inference import InferenceSettings, batch_size
from trainer.weights import Trained, open_weights

log = logging.getLogger("trainer.evaluate")

_SHOWN = 20


@dataclass(frozen=True, kw_only=True)
class EvaluateSettings(InferenceSettings, selection.SelectionSettings):
    """The model, the data, and what to report."""

    output: str | None = setting(
        None, "A folder for accuracy by class, confusions and mistakes, as CSV files and pictures."
    )


def main(given: dict[str, Any]) -> None:
    settings = schema.parse(EvaluateSettings, given)
    datasets.require(settings)
    trained, output = open_weights(settings), settings.output
    if output and not trained.classes:
        raise InputError("--output reports on classes, but this model predicts values.")
    chosen = selection.select(settings, trained)
    with delivery.replacing_own(output, REPORT_FILES) if output else contextlib.nullcontext() as to:
        scores, report = score(chosen.trained, chosen.split, chosen.skipped, settings)
        if chosen.by_number and classes.reordered(report.truths, report.guesses):
            raise InputError(
                f"Matched by number, the classes score {scores['top1']:.1%}, and the guesses "
                f"suggest that the model has them in another order. Pass {selection.NAMING}."
            )
        if to:
            _save(report, to)
    if settings.json:
        print(json.dumps(scores))
        return
    print(console.summary(scores))
    if report:
        print("", *report.lines(_SHOWN), sep="\n")
        where = f"are in {settings.output}" if settings.output else "are written with --output=DIR"
        log.info("The confusion matrix and the surest mistakes %s.", where)


def score(
    trained: Trained, split: Split, skipped: list[str], settings: InferenceSettings
) -> tuple[dict[str, Any], Any]:
    """The metrics, and for a classifier a `Report`, from every device of this machine."""
    trained = trained.for_pixels(survey.white(split))
    machine.import_tensorflow()
    from pipeline.loader import Loader, Share
    from trainer import devices, folded, transfer
    from trainer.evaluation import Evaluator
    from trainer.report import Report

    replicas = devices.set_up(Config())
    each = batch_size(settings, trained, -(-len(split) // replicas.replicas), replicas.on_gpu)
    inputs = InputSettings(**vars(trained.view))
    forward = folded.forward(trained, settings.flip_average)
    with Loader(split, inputs, Share(each, replicas.replicas), skipped) as loader:
        evaluator = Evaluator(forward, transfer.objective_of(trained), loader, replicas, xla=False)
        with console.counting(-(-len(split) // loader.share.round), "batches") as bar:
            scores = evaluator(bar.update) | {"skipped": sorted(loader.renderer.skipped)}
    report = Report(trained.classes, loader.renderer, evaluator.found) if trained.classes else None
    return scores, report


def _save(report: Any, folder: Path) -> None:
    with files.writing(folder):
        for name, rows in report.tables().items():
            # Excel needs the byte order mark to read UTF-8.
            (folder / f"{name}.csv").write_text(text.csv_text(rows), "utf-8-sig")
        for name, picture in report.pictures().items():
            picture.save(folder / f"{name}.png")


if __name__ == "__main__":
    command.run(main, __doc__, command.define_flags(EvaluateSettings))
