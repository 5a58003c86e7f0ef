"""Which images a run trains and validates on, given those that it or its weights have seen."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import InputError
from pipeline.index import holdout
from pipeline.index.dataset import Dataset
from pipeline.index.holdout import History
from pipeline.runtime import schema
from pipeline.sources import datasets
from trainer.runs.folder import FORMAT, Record

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Division:
    """A run's data, and what its `run.json` must hold for a resume to divide it alike.

    In `record`, `held_out` numbers the training examples that became the validation split, and
    `unscored` the validation examples that were left out. `data` is the fingerprint of the rest.
    """

    dataset: Dataset
    record: Record


def for_new_run(whole: Dataset, share: float, history: History) -> Division:
    held = np.flatnonzero(datasets.held_out(whole, share, history)).tolist()
    unscored = np.flatnonzero(np.isin(whole.validation.hashes(), history.trained)).tolist()
    if unscored:
        log.warning(
            "The weights were trained on %s of the validation images, so those are not scored.",
            f"{len(unscored):,}",
        )
    return _divide(whole, {"format": FORMAT, "held_out": held, "unscored": unscored})


def for_resume(whole: Dataset, earlier: Record, folder: str) -> Division:
    """Refuses other data than that of the run whose record is `earlier`."""
    division = _as_recorded(whole, earlier)
    if changes := schema.differences(earlier["data"], division.record["data"]):
        raise InputError(
            f"{folder} holds a run with other data: {'; '.join(changes)}. Put the data back as it "
            "was to go on, or pass another --model_dir for a new run."
        )
    return division


def recover_history(whole: Dataset, record: Record) -> History:
    """Which of these images a checkpoint of format 1 has seen, from its run's record, if any."""
    if record:
        division, data = _as_recorded(whole, record), record["data"]
        if division.record["data"] == data:
            return History().after(division.dataset)
        total = data["training examples"] + data["validation examples"]
        if len(whole.train) == total and not len(whole.validation):
            log.warning(
                "The run is from before runs recorded their images, and these may be the same "
                "under other names. So all count as trained on, until they have their old names."
            )
            return History().after(whole)
    log.warning(
        "The weights are from before runs recorded their images. If they were trained on any of "
        "these, the score will be too high."
    )
    return History()


def _as_recorded(whole: Dataset, record: Record) -> Division:
    if record["format"] > 1:
        return _divide(whole, {key: record[key] for key in ("format", "held_out", "unscored")})
    dataset = datasets.with_validation(whole, record["settings"]["holdout"], by_name=True)
    return Division(dataset, {"format": 1, "data": dataset.fingerprint()})


def _divide(whole: Dataset, record: Record) -> Division:
    scored = ~np.isin(np.arange(len(whole.validation)), record["unscored"])
    dataset = replace(whole, validation=whole.validation.take(scored))
    if not len(whole.validation):
        dataset = holdout.divide(dataset, np.isin(np.arange(len(whole.train)), record["held_out"]))
    return Division(dataset, {"data": dataset.fingerprint()} | record)
