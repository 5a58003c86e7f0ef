"""Writing that a crash cannot leave half done, and folders that one process holds at a time."""

import contextlib
import fcntl
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import Failure, InputError

PARTIAL = ".partial"
_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found", "$recycle.bin")


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and tools leave about."""
    return name.startswith((".", "~$")) or name.lower() in _CLUTTER


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns a full disk, or any other refusal to write `path`, into a short message."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise Failure(f"Cannot write {path}: {reason}. Earlier files are whole.") from error


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the name `path` only once it is whole and on the disk."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
        with writing(path):
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Replaces a text file atomically."""
    with atomic(path) as file:
        file.write(text.encode())


@contextlib.contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock file, which the system frees on any exit. May raise BlockingIOError."""
    with path.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


@contextlib.contextmanager
def claim(folder: Path, doing: str, flag: str) -> Iterator[None]:
    """Makes the folder that `flag` names, and keeps other processes out while this one lives."""
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder / ".lock", wait=False))
        except BlockingIOError:
            raise InputError(
                f"Another process is {doing}. Stop it, or choose another {flag}."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
        yield


def check_writable(folder: Path) -> None:
    """Refuses a folder that could not be made or written to, and leaves nothing behind."""
    try:
        nearest = next(filter(Path.exists, (folder, *folder.parents)))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
