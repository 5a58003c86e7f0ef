"""Ranges of bytes from buckets, kept in the cache within its limit.

Every byte of a bucket has an address: a hash of its object's URL and tag, plus its offset. A
segment is a file with a table of some ranges, and then their bytes. Nothing depends on a segment:
a reader checks what it gets, and goes to the bucket if that is wrong or gone. So processes may
share the folder, and remove each other's segments.
"""

import contextlib
import os
import secrets
import struct
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from pipeline.errors import Failure, InputError
from pipeline.storage import cache
from pipeline.storage.cache import CacheSettings

NOWHERE = 0  # In place of a segment's number.
_HEADER = struct.Struct("<8sq")  # The mark, and the number of ranges.
_MARK = b"ranges 1"
_RANGE_BYTES = 16  # An address and a length.


def path_of(folder: Path, segment: int) -> str:
    return f"{folder}/{segment:016x}"


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each range begins in a segment, and then where the last ends."""
    return _HEADER.size + _RANGE_BYTES * len(lengths) + np.append(0, np.cumsum(lengths))


def write(path: str, ranges: np.ndarray, contents: Iterable[bytes]) -> None:
    """Fills a reserved segment. `ranges` is int64 [n, 2]. A disk that refuses is passed over."""
    with contextlib.suppress(OSError), open(path, "r+b") as file:
        for offset, content in zip(offsets(ranges[:, 1]).tolist(), contents, strict=False):
            file.seek(offset)
            file.write(content)
        file.seek(0)  # The table goes last, so that a segment that was cut short holds nothing.
        file.write(_HEADER.pack(_MARK, len(ranges)) + ranges.astype("<i8").tobytes())


def read(path: str, offset: int, length: int) -> bytes:
    """Empty if the segment is gone."""
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return os.pread(file.fileno(), length, offset)
    return b""


def discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class Table:
    """What the segments in a folder hold at this moment."""

    def __init__(self, folder: Path) -> None:
        parts = [np.array([[-1, 0, NOWHERE, 0]])]
        for segment in numbers(folder):
            with contextlib.suppress(OSError, ValueError, struct.error):
                with open(path_of(folder, segment), "rb") as file:
                    mark, count = _HEADER.unpack(file.read(_HEADER.size))
                    is_whole = mark == _MARK and 0 < count < 2**24
                    table = file.read(_RANGE_BYTES * count * is_whole)
                ranges = np.frombuffer(table, "<i8").reshape(-1, 2)
                own = np.full(len(ranges), segment)
                parts.append(np.column_stack([ranges, own, offsets(ranges[:, 1])[:-1]]))
        rows = np.concatenate(parts)
        self._rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]
        self._starts, ends = self._rows[:, 0].copy(), self._rows[:, :2].sum(1)
        # Of the ranges up to each one, that which reaches furthest.
        furthest = ends == np.maximum.accumulate(ends)
        self._furthest = np.maximum.accumulate(np.arange(len(ends)) * furthest)

    def find(self, addresses: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """int64 [n, 2]: a segment that holds each of these ranges, or NOWHERE, and its offset."""
        rows = self._rows[self._furthest[np.searchsorted(self._starts, addresses, "right") - 1]]
        within = addresses - rows[:, 0]
        segments = np.where(within + lengths <= rows[:, 1], rows[:, 2], NOWHERE)
        return np.column_stack([segments, rows[:, 3] + within])


def numbers(folder: Path) -> list[int]:
    with contextlib.suppress(OSError):
        return [int(name, 16) for name in os.listdir(folder) if len(name) == 16 and _is_hex(name)]
    return []


def _is_hex(name: str) -> bool:
    return not name.strip("0123456789abcdef")


class Segments:
    """Hands out the `room` that the cache has. Those that were used longest ago make way."""

    def __init__(self, settings: CacheSettings, since: float = 0.0) -> None:
        """A segment counts as in use if it was written or touched `since` then."""
        self.folder, self.room = cache.root(settings) / cache.SEGMENTS, cache.room(settings)
        self._since = since or time.time()

    def in_use(self) -> int:
        """In bytes."""
        return sum(size for when, size, _ in self._listing() if when >= self._since)

    def touch(self, segments: Iterable[int]) -> None:
        for segment in segments:
            with contextlib.suppress(OSError):
                os.utime(path_of(self.folder, segment), (now := time.time(), now))

    def reserve(self, sizes: Sequence[int], spared: Collection[int] = ()) -> list[int]:
        """New segments that already take up their space, or none if there is no room for all."""
        made: list[int] = []
        try:
            with cache.held(self.folder):
                if self._make_way(sum(sizes), spared):
                    self.folder.mkdir(exist_ok=True)
                    for size in sizes:
                        made.append(secrets.randbits(62) + 1)
                        with open(path_of(self.folder, made[-1]), "xb") as file:
                            os.posix_fallocate(file.fileno(), 0, size)
        except Failure:  # The disk is full after all, or cannot be written.
            self.release(made)
            return []
        self.touch(made)
        return made

    def release(self, segments: Iterable[int]) -> None:
        for segment in segments:
            discard(path_of(self.folder, segment))

    def require(self, size: int) -> None:
        """Frees room for something else in the cache, or refuses it before it is begun."""
        if size > self.room:
            raise InputError(
                f"The data needs {size / 1e9:,.2f} GB in {self.folder.parent}, which has room for "
                f"{self.room / 1e9:,.2f} GB. Set --cache_dir to a larger disk, raise any "
                "--cache_limit, or empty that folder."
            )
        with cache.held(self.folder):
            self._make_way(size, ())

    def _make_way(self, size: int, spared: Collection[int]) -> bool:
        listing = self._listing()
        if size + sum(own for _, own, segment in listing if segment in spared) > self.room:
            return False
        excess = size + sum(own for _, own, _ in listing) - self.room
        for _, own, segment in sorted(listing):
            if excess > 0 and segment not in spared:
                self.release([segment])
                excess -= own
        return True

    def _listing(self) -> list[tuple[float, int, int]]:
        found = []
        for segment in numbers(self.folder):
            with contextlib.suppress(OSError):
                status = os.stat(path_of(self.folder, segment))
                found.append((status.st_mtime, status.st_size, segment))
        return found
