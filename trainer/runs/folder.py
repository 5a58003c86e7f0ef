"""The files in `--model_dir`, and the rules that keep one run from harming another."""

import contextlib
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import InputError
from pipeline.storage import files, store
from trainer.config.settings import Settings
from trainer.runs.checkpoint import Checkpoints
from trainer.runs.progress import Progress
from trainer.tasks.task import Scores

FORMAT = 2
LOGS = ("metrics.jsonl", "validation.jsonl")
_OURS = {"run.json", "config.yaml", "result.json", "checkpoints", "tensorboard", *LOGS}

Record = dict[str, Any]  # The content of `run.json`.


def is_record(content: object) -> bool:
    """Whether a `run.json` is a run's, and not some file of the same name."""
    kinds = {"format": int, "settings": dict, "data": dict}
    return isinstance(content, dict) and all(
        isinstance(content.get(k), t) for k, t in kinds.items()
    )


class RunFolder:
    """`run.json` records which run a folder belongs to: its settings and its data."""

    EVENT_FILE_BYTES = 2**40  # After which TensorBoard's events go on in another file.

    def __init__(self, url: str, path: Path | None = None) -> None:
        """It is read from `url`. It is written in `path`, if that is another place."""
        self.url, self.store, self.path = url, store.open_store(url), path or Path(url)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._record: Record = {}

    def result(self) -> Scores | None:
        """What a finished run reached."""
        return self._read("result.json") if self.record() else None

    def record(self) -> Record:
        """It is empty if no run has begun here."""
        record = self._read("run.json")
        return record if is_record(record) else {}

    def earlier(self) -> Record:
        """The record of the run that must be continued here: none until it has saved something."""
        if not (record := self.record()):
            if taken := sorted(self.store.names() & _OURS):
                raise InputError(
                    f"{self.url} has a {taken[0]} that no run wrote. Choose another --model_dir."
                )
            return {}
        if record["format"] > FORMAT:
            raise InputError(f"{self.url} was written by a newer release. Upgrade to open it.")
        return record if self.result() or self.has_saved() else {}

    def has_saved(self) -> bool:
        return bool(self.checkpoints.paths())

    def check_writable(self) -> None:
        """It leaves nothing behind."""
        files.check_writable(self.path)

    def claim(self) -> AbstractContextManager[None]:
        """Keeps other processes out while this one writes."""
        return files.claim(self.path, f"training in {self.url}", "--model_dir")

    def begin(self, settings: Settings, record: Record, progress: Progress) -> None:
        """Records the run, and forgets what was logged after the checkpoint of `progress`."""
        values, hung_at = settings.plain(), self.record().get("hung_at")
        self._record = {"format": FORMAT, "settings": values, "hung_at": hung_at} | record
        self._write("run.json", self._record)
        text = yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True)
        files.write_text(self.path / "config.yaml", text)
        with files.writing(self.path):
            self.checkpoints.folder.mkdir(exist_ok=True)
            for leftover in self.checkpoints.folder.glob(f".*{files.PARTIAL}"):
                leftover.unlink()
        for name, step in zip(LOGS, (progress.step, progress.validated), strict=True):
            path = self.path / name
            lines = path.read_text(errors="replace").splitlines(True) if path.exists() else []
            files.write_text(path, "".join(line for line in lines if _step_of(line) <= step))

    def append(self, name: str, record: dict[str, Any]) -> None:
        with files.writing(self.path / name), (self.path / name).open("a") as file:
            file.write(json.dumps(record) + "\n")

    def note(self, **entries: object) -> None:
        """Adds to the record how this process ended, for the next one to know."""
        self._record |= entries
        self._write("run.json", self._record)

    def note_hang(self, step: int) -> bool:
        """Returns whether the run has hung before, at this step or a later one."""
        before = self._record["hung_at"]
        self.note(hung_at=max(step, before or 0))
        return before is not None and step <= before

    def finish(self, result: Scores) -> None:
        self._write("result.json", result)

    def _read(self, name: str) -> Any:
        content = store.read_whole(self.store, name)
        try:
            return None if content is None else json.loads(content)
        except ValueError as error:
            raise InputError(
                f"{self.url}/{name} is damaged, or no run wrote it ({error}). Restore it, or "
                "choose another --model_dir."
            ) from None

    def _write(self, name: str, record: dict[str, Any]) -> None:
        files.write_text(self.path / name, json.dumps(record, indent=2) + "\n")


def _step_of(line: str) -> float:
    """A line that a crash cut short counts as infinitely late."""
    with contextlib.suppress(ValueError):
        if line.endswith("\n"):
            return json.loads(line)["step"]
    return float("inf")
