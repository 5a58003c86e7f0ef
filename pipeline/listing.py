"""Collects the images that a source finds, screens them cheaply, and joins their labels by name."""

import array
import itertools
import logging
import os
import struct
import unicodedata
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np
from tqdm import tqdm

from pipeline import decode
from pipeline.errors import InputError
from pipeline.index import ROW, Dataset, FileSplit, Names

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

MAX_UNREADABLE = 0.01
_THREADS = 16
_PACK_ROW = struct.Struct("<iiqIII").pack


def refuse_if_many(skipped: Sequence[str], listed: int) -> None:
    """A few bad files are passed over, but many mean that the copy of the data is broken."""
    if len(skipped) > MAX_UNREADABLE * listed:
        raise InputError(
            f"More than 1 % of a split is unreadable ({len(skipped):,} of {listed:,} images), such "
            f"as {', '.join(skipped[:3])}. Mend or remove them."
        )


class Window:
    """Small reads from a file, served from the block that was read last."""

    BLOCK = 8192

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size
        self._start, self._block = 0, b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> bytes:
        at = offset - self._start
        if at < 0 or at + length > len(self._block):
            self._block = os.pread(self._descriptor, max(length, self.BLOCK), offset)
            self._start, at = offset, 0
        return self._block[at : at + length]


class Listing:
    """The images of one split, in compact arrays, with each label as the source spells it."""

    def __init__(self) -> None:
        self.text, self.bounds = bytearray(), array.array("q", [0])
        self.rows, self.label_ids = bytearray(), array.array("i")
        self.labels: dict[str, int] = {}
        self.skipped: list[str] = []
        self._file, self._file_id = "", 0

    def __len__(self) -> int:
        return len(self.label_ids)

    def add(
        self,
        window: Window,
        file: str,
        label: str,
        member: str = "",
        span: tuple[int, int] | None = None,
    ) -> None:
        """Adds `file`, or its `member` at `span` (offset, length), unless the image is broken."""
        offset, length = span or (0, window.size)
        name = f"{file}/{member}" if member else file
        head = window.read(offset, min(length, 16))
        tail = window.read(offset + max(length - 512, 0), min(length, 512))
        try:
            if length > decode.MAX_BYTES:
                raise decode.Unreadable("it is larger than 2 GiB")
            if not decode.looks_whole(head, tail, length):
                decode.decode(window.read(offset, length), 1)
        except decode.Unreadable:
            self.skipped.append(name)
            return
        if file != self._file:
            self._file, self._file_id = file, self._store(file)
        member_id = self._store(member) if member else self._file_id
        key, check = zlib.crc32(os.fsencode(name)), zlib.crc32(head + tail)
        self.rows += _PACK_ROW(self._file_id, member_id, offset, length, key, check)
        self.label_ids.append(self.labels.setdefault(label, len(self.labels)))

    def extend(self, other: "Listing") -> None:
        rows = np.frombuffer(other.rows, ROW).copy()
        for column in ("file", "member"):
            rows[column] += len(self.bounds) - 1
        ids = [self.labels.setdefault(label, len(self.labels)) for label in other.labels]
        self.rows += rows.tobytes()
        self.label_ids.frombytes(np.array(ids, np.int32)[other.label_ids].tobytes())
        self.bounds.frombytes((np.asarray(other.bounds)[1:] + len(self.text)).tobytes())
        self.text += other.text
        self.skipped += other.skipped
        self._file = ""

    def split(self, root: str, targets: np.ndarray) -> FileSplit:
        """The finished split, given the target that each of `labels` stands for."""
        names = Names(np.frombuffer(self.text, np.uint8), np.asarray(self.bounds))
        return FileSplit(root, names, np.frombuffer(self.rows, ROW), targets[self.label_ids])

    def _store(self, name: str) -> int:
        self.text += os.fsencode(name)
        self.bounds.append(len(self.text))
        return len(self.bounds) - 2


def in_threads(work: Callable[[T], R], parts: Iterable[T], threads: int = _THREADS) -> Iterator[R]:
    """`map` on threads, in order, holding only a few results at a time."""
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for part in parts:
            pending.append(pool.submit(work, part))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def gather(scan: Callable[[T], Listing], parts: Iterable[T]) -> Listing:
    """Scans many parts at once, since each mostly waits for the disk, and joins them in order."""
    whole = Listing()
    with tqdm(desc="Indexing", unit=" images", delay=2, disable=None, leave=False) as bar:
        for listing in in_threads(scan, parts):
            whole.extend(listing)
            bar.update(len(listing))
    return whole


def list_files(root: str, labelled: Iterable[tuple[str, str]]) -> Listing:
    """Lists whole files, from (path, label). Passes over files that are no images."""

    def scan(part: list[tuple[str, str]]) -> Listing:
        listing = Listing()
        for file, label in part:
            named_as_image = os.path.splitext(file)[1].lower() in decode.SUFFIXES
            try:
                with Window(os.path.join(root, file)) as window:
                    if named_as_image or decode.is_image(window.read(0, 16)):
                        listing.add(window, file, label)
            except (FileNotFoundError, PermissionError):
                listing.skipped += [file] if named_as_image else []
        return listing

    remaining = iter(labelled)
    return gather(scan, iter(lambda: list(itertools.islice(remaining, 256)), []))


def join(root: str, train: Listing, validation: Listing, classes: Sequence[str] = ()) -> Dataset:
    """Numbers the classes: as declared, or else the training split's, sorted by name."""
    classes = tuple(map(_canonical, classes)) or tuple(sorted(set(map(_canonical, train.labels))))
    numbers = {name: number for number, name in enumerate(classes)}

    def numbered(listing: Listing, split: str) -> FileSplit:
        if unknown := [label for label in listing.labels if _canonical(label) not in numbers]:
            raise InputError(
                f"The {split} split of {root} has the class {unknown[0]!r}, which is not among "
                f"the {len(classes)} training classes ({', '.join(classes[:3])}, ...). "
                "Rename or remove it."
            )
        targets = [numbers[_canonical(label)] for label in listing.labels]
        return listing.split(root, np.array(targets, np.int32))

    skipped = {"train": train.skipped, "validation": validation.skipped}
    return Dataset(
        classes, numbered(train, "training"), numbered(validation, "validation"), skipped
    )


def _canonical(name: str) -> str:
    """macOS spells accented names with combining marks, and other systems without."""
    return unicodedata.normalize("NFC", name)
