"""Which images a run trains and validates on, given those that it or its weights have seen."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pipeline import datasets, holdout, schema
from pipeline.errors import InputError
from pipeline.holdout import History
from pipeline.index import Dataset
from trainer.run_folder import FORMAT
from trainer.weights import Trained

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Division:
    """A run's data, and what its `run.json` must hold for a resume to divide it alike.

    In `record`, `held_out` numbers the training examples that became the validation split, and
    `unscored` the validation examples that were left out. `data` is the fingerprint of the rest.
    """

    dataset: Dataset
    record: dict[str, Any]


def for_new_run(whole: Dataset, share: float, trained: Trained | None) -> Division:
    history = (trained and trained.history) or History()
    held = np.flatnonzero(datasets.held_out(whole, share, history)).tolist()
    unscored = np.flatnonzero(np.isin(whole.validation.hashes(), history.trained)).tolist()
    if unscored:
        log.warning(
            "The weights were trained on %s of the validation images, so those are not scored.",
            f"{len(unscored):,}",
        )
    return _divide(whole, {"format": FORMAT, "held_out": held, "unscored": unscored})


def for_resume(whole: Dataset, earlier: dict[str, Any], folder: str) -> Division:
    """Refuses other data than that of the run whose record is `earlier`."""
    division = _as_recorded(whole, earlier)
    if changes := schema.differences(earlier["data"], division.record["data"]):
        raise InputError(
            f"{folder} holds a run with other data: {'; '.join(changes)}. Put the data back as it "
            "was to go on, or pass another --model_dir for a new run."
        )
    return division


def with_history(trained: Trained, whole: Dataset) -> Trained:
    """For a checkpoint of format 1, works out from its run's record which images it has seen."""
    if trained.history:
        return trained
    if record := trained.record:
        division = _as_recorded(whole, record)
        if division.record["data"] == record["data"]:
            return replace(trained, history=History().after(division.dataset))
        total = record["data"]["training examples"] + record["data"]["validation examples"]
        if len(whole.train) == total and not len(whole.validation):
            log.warning(
                "The run is from before runs recorded their images, and these may be the same "
                "under other names. So all count as trained on, until they have their old names."
            )
            return replace(trained, history=History().after(whole))
    log.warning(
        "The weights are from before runs recorded their images. If they were trained on any of "
        "these, the score will be too high."
    )
    return replace(trained, history=History())


def _as_recorded(whole: Dataset, record: dict[str, Any]) -> Division:
    if record["format"] > 1:
        return _divide(whole, {key: record[key] for key in ("format", "held_out", "unscored")})
    dataset = datasets.with_validation(whole, record["settings"]["holdout"], by_name=True)
    return Division(dataset, {"format": 1, "data": dataset.fingerprint()})


def _divide(whole: Dataset, record: dict[str, Any]) -> Division:
    scored = ~np.isin(np.arange(len(whole.validation)), record["unscored"])
    dataset = replace(whole, validation=whole.validation.take(scored))
    if not len(whole.validation):
        dataset = holdout.divide(dataset, np.isin(np.arange(len(whole.train)), record["held_out"]))
    return Division(dataset, {"data": dataset.fingerprint()} | record)
