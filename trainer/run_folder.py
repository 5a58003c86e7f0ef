"""The files in `--model_dir`, and the rules that keep one run from harming another."""

import contextlib
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from pipeline import files, retry, schema
from pipeline.errors import InputError
from trainer.checkpoint import Checkpoints
from trainer.config import Config
from trainer.schedule import Progress

FORMAT = 2
LOGS = ("metrics.jsonl", "validation.jsonl")
_OURS = {"run.json", "config.yaml", "result.json", "checkpoints", "tensorboard", *LOGS}


def is_record(content: Any) -> bool:
    """Whether a `run.json` is a run's, and not some file of the same name."""
    kinds = {"format": int, "settings": dict, "data": dict}
    return isinstance(content, dict) and all(
        isinstance(content.get(k), t) for k, t in kinds.items()
    )


class RunFolder:
    """`run.json` records which run a folder belongs to: its settings and its data."""

    def __init__(self, path: str) -> None:
        self.url, self.path = path, Path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self._record: dict[str, Any] = {}

    def result(self) -> dict[str, Any] | None:
        """What a finished run reached."""
        return self._read("result.json") if self.record() else None

    def record(self) -> dict[str, Any]:
        """The content of `run.json`. It is empty if no run has begun here."""
        record = self._read("run.json")
        return record if is_record(record) else {}

    def earlier(self) -> dict[str, Any]:
        """The record of the run that must be continued here: none until it has saved something."""
        if not (record := self.record()):
            if taken := sorted(self._names() & _OURS):
                raise InputError(
                    f"{self.url} has a {taken[0]} that no run wrote. Choose another --model_dir."
                )
            return {}
        if record["format"] > FORMAT:
            raise InputError(f"{self.url} was written by a newer release. Upgrade to open it.")
        return record if self.result() or self.checkpoints.paths() else {}

    def claim(self) -> AbstractContextManager[None]:
        """Keeps other processes out while this one writes."""
        return files.claim(self.path, f"training in {self.url}", "--model_dir")

    def begin(self, config: Config, record: dict[str, Any], progress: Progress) -> None:
        """Records the run, and forgets what was logged after the checkpoint of `progress`."""
        settings, hung_at = schema.plain(config), self.record().get("hung_at")
        self._record = {"format": FORMAT, "settings": settings, "hung_at": hung_at} | record
        self._write("run.json", self._record)
        text = yaml.safe_dump(
            settings, sort_keys=False, default_flow_style=None, allow_unicode=True
        )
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

    def note(self, **facts: Any) -> None:
        """Adds to the record how this process ended, for the next one to know."""
        self._record |= facts
        self._write("run.json", self._record)

    def note_hang(self, step: int) -> bool:
        """Returns whether the run has hung before, at this step or a later one."""
        before = self._record["hung_at"]
        self.note(hung_at=max(step, before or 0))
        return before is not None and step <= before

    def finish(self, result: dict[str, Any]) -> None:
        self._write("result.json", result)

    def _bytes(self, name: str) -> bytes | None:
        try:
            return (self.path / name).read_bytes()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None
        except PermissionError as error:
            raise InputError(f"Cannot read {self.url}/{name}: {error.strerror}.") from None

    def _names(self) -> set[str]:
        return {path.name for path in self.path.glob("*")}

    def _read(self, name: str) -> Any:
        content = retry.Retry()(self._bytes, name)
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
