"""Checkpoints: one `.npz` file each, whole or absent, with a checksum on every array."""

import hashlib
import json
import logging
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from pipeline.errors import InputError
from pipeline.index.holdout import History
from pipeline.storage import files, retry

log = logging.getLogger(__name__)

FORMAT = 2
KEEP = 2
BEST = "best.npz"


@dataclass(frozen=True)
class Checkpoint:
    """`metadata` is JSON; `arrays` has the keys `model/<weight>` and `optimizer/<variable>`.

    Checkpoints of format 1 have no `history`.
    """

    metadata: dict[str, Any]
    arrays: dict[str, np.ndarray]
    history: History | None = None


def weights_sha256(arrays: Mapping[str, np.ndarray], prefix: str = "model/") -> str:
    """Of the model's weights and batch norm statistics, in the order of their names."""
    digest = hashlib.sha256()
    for name in sorted(name for name in arrays if name.startswith(prefix)):
        digest.update(name.encode() + arrays[name].astype("<f4", copy=False).tobytes())
    return digest.hexdigest()


def dump(file: BinaryIO, checkpoint: Checkpoint) -> None:
    metadata = np.bytes_(json.dumps({"format": FORMAT, **checkpoint.metadata}))
    history = vars(checkpoint.history) if checkpoint.history else {}
    arrays = checkpoint.arrays | {f"history/{name}": hashes for name, hashes in history.items()}
    np.savez(file, allow_pickle=False, facts=metadata, **arrays)


def load(file: BinaryIO, optimizer: bool = True) -> Checkpoint:
    with np.lib.npyio.NpzFile(file) as archive:
        wanted = (name for name in archive if optimizer or not name.startswith("optimizer/"))
        arrays = {name: archive[name] for name in wanted}
    metadata, history = json.loads(arrays.pop("facts").item()), None
    if "history/trained" in arrays:
        history = History(arrays.pop("history/trained"), arrays.pop("history/validated"))
    return Checkpoint(metadata, arrays, history)


def read(path: Path, optimizer: bool = True) -> Checkpoint | None:
    """None, with a message, if the file is damaged. One that cannot be read is not damaged."""
    return retry.Retry()(_read, path, optimizer)


def _read(path: Path, optimizer: bool) -> Checkpoint | None:
    with path.open("rb") as file:
        try:
            checkpoint = load(file, optimizer)
        except MemoryError:
            raise
        except Exception as error:  # Flipped bits reach zipfile's and NumPy's parsers alike.
            retry.raise_if_disk_fault(error)
            log.warning("The checkpoint %s is damaged (%s), and is passed over.", path.name, error)
            return None
    if checkpoint.metadata["format"] > FORMAT:
        raise InputError(f"{path} was written by a newer release. Upgrade to open it.")
    return checkpoint


class Checkpoints:
    """A run's `checkpoints` folder. Writes go on in the background, one at a time."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self.folder.glob("step-*.npz"), reverse=True)

    def latest(self, optimizer: bool = True) -> Checkpoint | None:
        """The newest whole checkpoint, or None for a run that has saved none."""
        paths = self.paths()
        found = next(filter(None, (read(path, optimizer) for path in paths)), None)
        if paths and not found:
            raise InputError(
                f"Every checkpoint in {self.folder} is damaged. Restore one, or remove them to "
                "train from the start."
            )
        return found

    def save(self, checkpoint: Checkpoint, name: str | None = None) -> None:
        """Under `name`, or else under its step, in which case the oldest make way."""
        self.wait()
        self._writing = self._writer.submit(self._save, checkpoint, name)

    def wait(self) -> None:
        """Returns once the last checkpoint is on the disk, or raises what kept it from there."""
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _save(self, checkpoint: Checkpoint, name: str | None) -> None:
        path = self.folder / (name or f"step-{checkpoint.metadata['progress']['step']:010}.npz")
        with files.atomic(path) as file:
            dump(file, checkpoint)
        if not name:
            # Any that are newer than this one were found damaged, and must not count as kept.
            kept = [other for other in self.paths() if other <= path][:KEEP]
            for other in set(self.paths()) - set(kept):
                other.unlink()
