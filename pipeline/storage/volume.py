"""Where data lies, as its sources see it. `Disk` is one kind, and `bucket.Bucket` the other."""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, BinaryIO

from pipeline.runtime.threads import in_threads_if_slow
from pipeline.storage.windows import FileWindow, Window

if TYPE_CHECKING:
    from pipeline.storage.bucket import Ranges


class NeedsCopy(Exception):
    """The data must be converted, and so must first come out of its bucket."""


class Disk:
    """Paths are whole, and faults are OSError. With `wants_sums`, scans read every byte."""

    FILES_A_TASK = 256
    ranges: Ranges | None = None  # What reads the images, if they are not on a disk.

    def __init__(self, wants_sums: bool = False) -> None:
        self.wants_sums = wants_sums

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        """The names of the folders and of the files in a folder."""
        folders, files = [], []
        with os.scandir(path) as found:
            for entry in found:
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.is_file() or entry.is_symlink():  # A broken link is reported later.
                    files.append(entry.name)
        return folders, files

    def stamp(self, path: str) -> list[int] | None:
        """The size, and what changes when a file is written or a folder's entries change."""
        try:
            status = os.stat(path)
        except OSError:
            return None
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]

    def size(self, path: str) -> int:
        return os.path.getsize(path)

    def open(self, path: str) -> BinaryIO:
        """For a file that will be read whole."""
        return open(path, "rb")

    def head(self, path: str, length: int) -> bytes:
        with open(path, "rb") as file:
            return file.read(length)

    def window(self, path: str) -> Window:
        """For a few reads here and there."""
        return FileWindow(path, self.wants_sums)

    def scan(self, path: str, start: int = 0, length: int | None = None) -> Window:
        """For going through all of a file, or of a part of it. Call it inside `map`."""
        return self.window(path)

    def map[T, R](self, work: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
        """`map`, with as many reads in flight as suit the volume."""
        return in_threads_if_slow(work, parts)

    def require_disk(self) -> None:
        """Raises NeedsCopy unless the paths are a disk's."""
