"""Data in a bucket, which is listed once and then read by range, with no copy on the disk."""

import collections
import errno
import functools
import gzip
import io
import os
import posixpath
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import numpy as np

from pipeline.errors import Failure, InputError, ReadFailure
from pipeline.runtime.threads import in_threads
from pipeline.storage import cache, segments, store
from pipeline.storage.cache import CacheSettings
from pipeline.storage.files import is_clutter
from pipeline.storage.segments import Segments
from pipeline.storage.store import Object, Store
from pipeline.storage.volume import Disk, NeedsCopy
from pipeline.storage.windows import Sweep, Window

PIECE = 2**22
ATTEMPTS = 3  # To get bytes that agree with their checksum.
TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx")
_PIECES_AHEAD = 3
_THREADS = 32
_SEGMENT_BYTES = 2**26
_STARTED = time.time()


class _Damaged(Exception):
    """An object's bytes did not agree with its checksum."""


def find(url: str, with_folder: bool = True) -> tuple[Store, list[Object]]:
    """The folder at `url`, or else the one file there. A table may bring its folder."""
    remote = store.open_store(url)
    objects = list(remote.objects())
    if not objects and (within := store.parent_and_name(url))[1]:
        remote, name = store.open_store(within[0]), within[1]
        objects = [found] if (found := remote.find(name)) else []
        if objects and with_folder and name.lower().endswith(TABLES):
            objects = list(remote.objects())
    if not objects:
        raise InputError(f"There is nothing at {url}.")
    return remote, objects


def is_url(path: str) -> bool:
    """For the whole paths that a volume takes."""
    return not path.startswith("/")


def is_data(name: str) -> bool:
    """This is also false for any name with `..`, which would lead out of the folder."""
    return not any(not part or is_clutter(part) for part in name.split("/"))


class Ranges:
    """Reads from the objects below `url`, in any process. A fault that lasts is a ReadFailure.

    Only the process that listed them has the `bucket`.
    """

    _connecting = threading.Lock()

    def __init__(self, url: str, bucket: Bucket | None = None) -> None:
        self.url, self.bucket, self._remote = url, bucket, bucket and bucket.remote

    def __reduce__(self) -> tuple[Any, ...]:
        return _ranges_of, (self.url,)

    def read(self, path: str, start: int, length: int) -> bytes:
        try:
            with self._connecting:
                self._remote = self._remote or store.open_store(self.url)
            return self._remote.read(posixpath.normpath(path[len(self.url) + 1 :]), start, length)
        except Failure as failure:
            raise ReadFailure(f"Cannot read {path}: {failure}") from failure


@functools.cache
def _ranges_of(url: str) -> Ranges:
    """A worker connects once."""
    return Ranges(url)


class Bucket(Disk):
    """Paths are URLs. Any other, such as that of a table of labels, is the disk's.

    What it reads whole stays in the cache while `keeps` is set, as far as there is room.
    """

    FILES_A_TASK = 8
    ranges: Ranges

    def __init__(self, remote: Store, objects: list[Object], settings: CacheSettings) -> None:
        super().__init__()
        self.url, self.settings, self.keeps = remote.url, settings, True
        self.remote = remote
        self.ranges = Ranges(remote.url, self)
        # A run folder among the data changes all the time, and holds none of it.
        names = {found.name for found in objects}
        runs = tuple(
            f"{folder}/"
            for folder, _, name in (x.rpartition("/") for x in names)
            if name == ".owner" or (name == "run.json" and f"{folder}/validation.jsonl" in names)
        )
        self._objects = {
            o.name: o for o in objects if is_data(o.name) and not o.name.startswith(runs)
        }
        self._folders: dict[str, tuple[set[str], list[str]]] = collections.defaultdict(
            lambda: (set(), [])
        )
        for name in self._objects:
            folder, _, own = name.rpartition("/")
            self._folders[folder][1].append(own)
        for folder in list(self._folders):
            while folder:
                folder, _, own = folder.rpartition("/")
                self._folders[folder][0].add(own)
        self._distrusted: set[str] = set()
        self._unwritten: list[tuple[int, bytes]] = []
        self._unwritten_bytes, self._lock = 0, threading.Lock()

    @property
    def tag(self) -> str:
        """It changes when any object does."""
        return cache.digest(list(self._objects.values()))

    @property
    def has_ranges(self) -> bool:
        """Whether the images can be read by range. Gzipped tables are simply read whole."""
        return not any(o.is_gzipped and not x.endswith(TABLES) for x, o in self._objects.items())

    def address(self, path: str) -> int:
        """That of an object's first byte, as `segments` has it."""
        found = self._object(path)
        return int(cache.digest((self.url + "/" + found.name, found.size, found.tag))[:16], 16) >> 2

    def new_segments(self) -> Segments:
        return Segments(self.settings, _STARTED)

    def is_folder(self, path: str) -> bool:
        return self._name(path) in self._folders if is_url(path) else super().is_folder(path)

    def is_file(self, path: str) -> bool:
        return self._name(path) in self._objects if is_url(path) else super().is_file(path)

    def entries(self, path: str) -> tuple[list[str], list[str]]:
        folders, files = self._folders.get(self._name(path), ((), ()))
        return list(folders), list(files)

    def stamp(self, path: str) -> list[int] | None:
        """Only the size: `tag` follows the rest."""
        return [self.size(path)] if self.is_file(path) else None

    def size(self, path: str) -> int:
        return self._object(path).size if is_url(path) else super().size(path)

    def open(self, path: str) -> BinaryIO:
        if not is_url(path):
            return super().open(path)
        content = self._insisting(lambda _: b"".join(self._pieces(path, 0, self.size(path))), path)
        return io.BytesIO(gzip.decompress(content) if self._object(path).is_gzipped else content)

    def head(self, path: str, length: int) -> bytes:
        if not is_url(path):
            return super().head(path, length)
        if (found := self._object(path)).is_gzipped or found.size <= length:
            return self.open(path).read(length)
        return self.ranges.read(path, 0, length)

    def window(self, path: str) -> Window:
        if not is_url(path):
            return super().window(path)
        return Window(path, self.size(path), functools.partial(self.ranges.read, path))

    def scan(self, path: str, start: int = 0, length: int | None = None) -> Window:
        if not is_url(path):
            return super().window(path)
        size, read = self.size(path), functools.partial(self.ranges.read, path)
        stop = size if length is None else start + length
        return Sweep(path, size, read, self._pieces(path, start, stop), start)

    def map[T, R](self, work: Callable[[T], R], parts: Iterable[T]) -> Iterator[R]:
        return in_threads(functools.partial(self._insisting, work), parts, _THREADS)

    def require_disk(self) -> None:
        raise NeedsCopy

    def flush(self) -> None:
        """Writes what has been read into the cache."""
        with self._lock:
            unwritten, self._unwritten, self._unwritten_bytes = self._unwritten, [], 0
        if not unwritten:
            return
        ranges = np.array([(address, len(content)) for address, content in unwritten])
        size, kept = int(segments.offsets(ranges[:, 1])[-1]), self._segments
        # Half the room at most, unless all fits: training needs some for what it reads ahead.
        room = kept.room if self._bytes <= 0.9 * kept.room else kept.room // 2
        if kept.in_use() + size > room or not (made := kept.reserve([size])):
            self.keeps = False
        else:
            segments.write(
                segments.path_of(kept.folder, made[0]), ranges, (x for _, x in unwritten)
            )

    @functools.cached_property
    def _bytes(self) -> int:
        return sum(found.size for found in self._objects.values())

    @functools.cached_property
    def _segments(self) -> Segments:
        return self.new_segments()

    @functools.cached_property
    def _table(self) -> segments.Table:
        return segments.Table(self._segments.folder)

    def _name(self, path: str) -> str:
        name = posixpath.normpath(path[len(self.url) + 1 :])
        return "" if name == "." else name

    def _object(self, path: str) -> Object:
        if not (found := self._objects.get(self._name(path))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return found

    def _insisting[T, R](self, work: Callable[[T], R], part: T) -> R:
        for attempt in range(1, ATTEMPTS + 1):
            try:
                return work(part)
            except InputError:  # A part of an object has no checksum, and may have come damaged.
                if attempt == ATTEMPTS:
                    raise
            except _Damaged as error:
                self._distrusted.add(path := str(error))
        raise ReadFailure(f"{path} keeps arriving with a wrong checksum, or is being rewritten.")

    def _pieces(self, path: str, start: int, stop: int) -> Iterator[bytes]:
        """Where they make up the whole object, it ends by checking them."""
        found, address, digest = self._object(path), self.address(path), self.remote.new_digest()
        step = found.size if found.is_gzipped else PIECE

        def fetch(at: int) -> bytes:
            length = min(step, stop - at)
            [(segment, offset)] = self._table.find(np.array([address + at]), np.array([length]))
            if segment and path not in self._distrusted:
                kept = segments.path_of(self._segments.folder, segment)
                if len(content := segments.read(kept, offset, length)) == length:
                    return content
            if len(content := self.ranges.read(path, at, length)) != length:
                raise _Damaged(path)
            self._keep(address + at, content)
            return content

        starts = range(start, stop, step)
        for piece in (
            in_threads(fetch, starts, _PIECES_AHEAD) if len(starts) > 1 else map(fetch, starts)
        ):
            digest.update(piece)
            yield piece
        if stop - start == found.size and not self.remote.confirms(found, digest):
            raise _Damaged(path)

    def _keep(self, address: int, content: bytes) -> None:
        if self.keeps:
            with self._lock:
                self._unwritten.append((address, content))
                self._unwritten_bytes += len(content)
            if self._unwritten_bytes >= min(_SEGMENT_BYTES, self._segments.room // 4):
                self.flush()
