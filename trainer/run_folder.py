"""The files in `--model_dir`, and the rules that keep one run from harming another."""

import contextlib
import json
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import yaml

from pipeline import files, schema
from pipeline.errors import InputError
from trainer.checkpoint import Checkpoints
from trainer.config import Config
from trainer.schedule import Progress

FORMAT = 1
LOGS = ("metrics.jsonl", "validation.jsonl")
_OURS = {"config.yaml", "result.json", "checkpoints", "tensorboard", *LOGS}


class RunFolder:
    """`run.json` records which run a folder belongs to: its settings and its data."""

    def __init__(self, path: str) -> None:
        self.url, self.path = path, Path(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints")

    def result(self) -> dict[str, Any] | None:
        """What a finished run reached."""
        return self._read("result.json")

    def earlier(self) -> dict[str, Any]:
        """The record of the run that must be continued here: none until it has saved something."""
        record = self._read("run.json")
        if record is None:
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

    def refuse_changes(self, what: str, before: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := schema.differences(before, now):
            raise InputError(
                f"{self.url} holds a run with {what}: {'; '.join(changes)}. Choose another "
                "--model_dir for a new run. Its config.yaml has the settings to go on with."
            )

    def begin(self, config: Config, data: dict[str, Any], progress: Progress) -> None:
        """Records the run, and forgets what was logged after the checkpoint of `progress`."""
        settings = schema.plain(config)
        self._write("run.json", {"format": FORMAT, "settings": settings, "data": data})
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

    def finish(self, result: dict[str, Any]) -> None:
        self._write("result.json", result)

    def _bytes(self, name: str) -> bytes | None:
        return (self.path / name).read_bytes() if (self.path / name).exists() else None

    def _names(self) -> set[str]:
        return {path.name for path in self.path.glob("*")}

    def _read(self, name: str) -> dict[str, Any] | None:
        try:
            return None if (content := self._bytes(name)) is None else json.loads(content)
        except (OSError, json.JSONDecodeError) as error:
            raise InputError(f"Cannot read {self.url}/{name}: {error}.") from None

    def _write(self, name: str, record: dict[str, Any]) -> None:
        files.write_text(self.path / name, json.dumps(record, indent=2) + "\n")


def _step_of(line: str) -> float:
    """A line that a crash cut short counts as infinitely late."""
    with contextlib.suppress(ValueError):
        if line.endswith("\n"):
            return json.loads(line)["step"]
    return float("inf")
