"""From what the user asked for to a run's data and settings, given the run that went before."""

import errno
import os
from dataclasses import dataclass, field, replace

from pipeline.index.dataset import Dataset
from pipeline.index.holdout import History
from pipeline.runtime import schema
from pipeline.runtime.schema import Values
from pipeline.sources import datasets
from pipeline.sources.crew import ALONE, Crew
from pipeline.sources.settings import DataSettings
from pipeline.storage import retry
from trainer.config import advice, defaults
from trainer.config.hardware import Hardware
from trainer.config.settings import DeviceSettings, Settings
from trainer.runs import division
from trainer.runs.division import Division
from trainer.runs.folder import Record, RunFolder
from trainer.tasks.known import TASKS, check_metric
from trainer.training.extras import Extras
from trainer.weights import opening
from trainer.weights.trained import TrainedModel


@dataclass(frozen=True)
class Request:
    """The user's settings, and what their program gives: data in place of `data`, and `extras`.

    In its methods, `earlier` is the record of the run to resume, and is empty for a new run.
    """

    given: Values
    arrays: datasets.Given | None = None
    extras: Extras = field(default_factory=Extras)

    @property
    def data(self) -> DataSettings:
        return schema.build(DataSettings, self.given)

    @property
    def devices(self) -> DeviceSettings:
        return schema.build(DeviceSettings, self.given)

    def await_data(self, earlier: Record) -> None:
        """Data that is gone from where the run found it is on a disk that is away."""

        def look(path: str) -> None:
            if not os.path.exists(path) or (os.path.isdir(path) and not os.listdir(path)):
                raise OSError(errno.ENOENT, "the run's data is no longer there", path)

        path = self.data.data and datasets.locate(self.data.data)
        if earlier and os.path.isabs(path) and path == earlier["settings"]["data"]:
            self._retry()(look, path)

    def open_data(
        self, earlier: Record, crew: Crew = ALONE
    ) -> tuple[Division, TrainedModel | None]:
        """The run's data, and the weights that a new run starts from."""
        data = self.data
        if earlier and earlier["settings"]["task"] != "classification":
            data = replace(data, task=data.task or earlier["settings"]["task"])
        whole = datasets.open_whole(data, self.arrays, crew).with_files(retry=self._retry())
        if earlier:
            return division.for_resume(whole, earlier, defaults.model_dir(self.given)), None
        if "weights" not in self.given:
            return division.for_new_run(whole, data.holdout, History()), None
        trained = opening.load(self.given["weights"], data).with_history(whole)
        return division.for_new_run(whole, data.holdout, trained.history), trained

    def settings(
        self,
        dataset: Dataset,
        hardware: Hardware,
        earlier: Record | None = None,
        trained: TrainedModel | None = None,
    ) -> Settings:
        """Refuses what contradicts the earlier run."""
        given = self.given
        if "weights" in given:
            given = given | {"weights": opening.locate(given["weights"])}
        of_task = TASKS[dataset.task].defaults(given, len(dataset.train))
        check_metric(TASKS[dataset.task].of(dataset), given.get("best_metric", ""))
        if not earlier:
            start = trained.starting_point(dataset) if trained else None
            return defaults.resolve(given, dataset, of_task, hardware, start)
        self.extras.refuse_changes(earlier)
        before = defaults.stored(earlier["settings"])
        kept = defaults.inherited(given, before, earlier["format"] == 1, hardware)
        settings = defaults.resolve(given, dataset, of_task, hardware, kept=kept)
        advice.refuse_changes(before, settings, earlier.get("diverged", False))
        return settings

    def refuse_changes(self, folder: RunFolder) -> None:
        """A finished run's result answers only the request that made it."""
        earlier, crew = folder.earlier(), Crew(shelf=folder.store)
        self.settings(self.open_data(earlier, crew)[0].dataset, Hardware(), earlier)

    def _retry(self) -> retry.Retry:
        """Gives up in time to save, before the run would count as hung."""
        return retry.Retry(min(retry.SECONDS, self.devices.hang_timeout / 2))
