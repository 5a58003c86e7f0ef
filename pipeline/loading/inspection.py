"""What `pipeline.inspect` finds out about a data set and its training input."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.loading import survey
from pipeline.loading.rate import images_per_second
from pipeline.loading.settings import InputSettings, LoaderSettings
from pipeline.loading.workers import Workers
from pipeline.runtime import machine, schema
from pipeline.runtime.schema import Values, optional, setting
from pipeline.sources import datasets, description, pixels, summary
from pipeline.sources.settings import DataSettings

if TYPE_CHECKING:
    from pipeline.loading.loader import Loader

SHEET_IMAGES = 36


@dataclass(frozen=True, kw_only=True)
class InspectSettings(LoaderSettings, DataSettings):
    """The data, and what to report."""

    json: bool = setting(False, "Print the report as JSON, with every list in full.")
    decode: int = setting(5000, "Images of each split to decode in full; 0 for all.", at_least=0)
    sheet: str = optional("", "Save augmented samples to this .png or .jpg file.")
    throughput: bool = setting(False, "Time the training input, at 224 px unless told otherwise.")
    seconds: float = setting(5.0, "How long to time it.", above=0)


def inspect(values: Values, say: Callable[[str], None]) -> dict[str, Any]:
    """What `--json` prints. `values` holds InspectSettings and any input settings.

    Without `--json`, the reading goes to `say` as soon as it is known.
    """
    settings = schema.build(InspectSettings, values)
    whole = datasets.read(settings)
    if not settings.json:
        say("\n".join(summary.lines(whole)))
    dataset = datasets.with_validation(whole, settings.holdout)
    values = {"pixel_range": values.get("pixel_range") or pixels.pixel_range(dataset)} | values
    found: dict[str, Any] = description.describe(dataset, settings.decode, values["pixel_range"])
    found["problems"] = []
    try:
        datasets.check(whole, settings)
    except InputError as error:
        found["problems"].append(str(error))
    if settings.sheet:
        with open_loader(dataset, values) as loader:
            sheet = loader.sheet(SHEET_IMAGES)
        try:
            sheet.save(settings.sheet)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot save {settings.sheet}: {error}.") from None
    if settings.throughput:
        with open_loader(dataset, {"image_size": 224, "batch_size": 128} | values) as loader:
            batches = (batch["images"] for batch in loader.iterate(loader.training(0, 2**53)))
            found["images_per_second"] = images_per_second(batches, settings.seconds)
    return found


@contextlib.contextmanager
def open_loader(dataset: Dataset, given: Values) -> Iterator[Loader]:
    """The training input of one replica, with the defaults that suit the data."""
    machine.import_tensorflow()
    from pipeline.loading.loader import Loader, Share

    settings = InputSettings.of(survey.defaults_for(dataset, given))
    share, skipped = Share(settings.sampling.batch_size), dataset.skipped["train"]
    with (
        Workers(schema.build(LoaderSettings, given).loader_workers) as workers,
        Loader(dataset.train, settings, share, skipped, workers) as loader,
    ):
        yield loader
