"""Collects the images that a source finds, and screens each by its first and last bytes."""

import array
import copy
import io
import itertools
import json
import os
import struct
import zlib
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from tqdm import tqdm

from pipeline.errors import ReadFailure
from pipeline.images import decode
from pipeline.index.dataset import HEAD, ROW, TAIL, FileSplit, Names, content_hash, group_hash
from pipeline.sources.tree import Tree
from pipeline.storage import checksums
from pipeline.storage.retry import Retry
from pipeline.storage.windows import Window

# A class's name, the names of several labels, or numbers.
Label = str | tuple[str, ...] | tuple[float, ...]

_PACK_ROW = struct.Struct("<iiqIIQI").pack
_ARRAYS = {"text": "", "bounds": "q", "rows": "", "label_ids": "i", "groups": "Q"}
_VARIED = 160  # Of 512 compressed bytes, about 220 differ. Those of a plain border repeat.
OPEN_SECONDS = 10.0  # How long an index waits for files that it could do without.


class Listing:
    """The images of one split, in compact arrays, with each label as the source spells it."""

    def __init__(self) -> None:
        self.text, self.bounds = bytearray(), array.array("q", [0])
        self.rows, self.label_ids = bytearray(), array.array("i")
        self.groups = array.array("Q")  # See `Dataset.groups`.
        self.labels: dict[Any, int] = {}
        self.skipped: dict[str, Any] = {}  # The label of each unreadable image, by its name.
        self.fault = ""  # What is wrong with the first of those.
        self.notes: dict[str, str] = {}  # What else the source has seen. The first note counts.
        self._file, self._file_id = "", 0

    def __len__(self) -> int:
        return len(self.label_ids)

    def add(
        self,
        window: Window,
        file: str,
        label: Hashable,
        member: str = "",
        span: tuple[int, int] | None = None,
        group: str = "",
    ) -> None:
        """Adds `file`, or its `member` at `span` (offset, length), unless the image is broken.

        The content hash is of the length and the ends where those tell images apart, as they do
        for a compressed photo, and else of all bytes. Checkpoints hold it, so it must not change.
        """
        offset, length = span or (0, window.size)
        name = f"{file}/{member}" if member else file
        head = window.read(offset, min(length, HEAD))
        tail = window.read(offset + max(length - TAIL, 0), min(length, TAIL))
        try:
            if length > decode.MAX_BYTES:
                raise decode.Unreadable("it is larger than 2 GiB")
            whole = decode.looks_whole(head, tail, length)
            compressed = whole and not head.startswith(b"BM")
            ends_suffice = compressed and length > 8192 and len(set(tail)) > _VARIED
            content = b"%d " % length + head + tail if ends_suffice else window.read(offset, length)
            if not whole:
                decode.values(content, 1)
        except decode.Unreadable as error:
            self.skip(name, label, str(error))
            return
        if file != self._file:
            self._file, self._file_id = file, self._store(file)
        member_id = self._store(member) if member else self._file_id
        total = checksums.of_bytes(window.read(offset, length)) if window.wants_sums else 0
        sums = zlib.crc32(head + tail), content_hash(content), total
        self.rows += _PACK_ROW(self._file_id, member_id, offset, length, *sums)
        self.label_ids.append(self.labels.setdefault(label, len(self.labels)))
        self.groups.append(group_hash(group))

    def skip(self, name: str, label: Hashable, reason: str) -> None:
        self.skipped[name] = label
        self.fault = self.fault or f"Of {name}: {reason.rstrip('.')}."

    def extend(self, other: Listing) -> None:
        rows = np.frombuffer(other.rows, ROW).copy()
        for column in ("file", "member"):
            rows[column] += len(self.bounds) - 1
        ids = [self.labels.setdefault(label, len(self.labels)) for label in other.labels]
        self.rows += rows.tobytes()
        self.label_ids.frombytes(np.array(ids, np.int32)[other.label_ids].tobytes())
        self.bounds.frombytes((np.asarray(other.bounds)[1:] + len(self.text)).tobytes())
        self.text += other.text
        self.groups += other.groups
        self.skipped |= other.skipped
        self.fault = self.fault or other.fault
        self.notes = other.notes | self.notes
        self._file = ""

    def packed(self) -> bytes:
        """For another worker. It is no pickle, since their connection has no authentication."""
        told = [list(self.labels), list(self.skipped.items()), self.fault, self.notes]
        arrays = {name: np.frombuffer(getattr(self, name), np.uint8) for name in _ARRAYS}
        np.savez(
            file := io.BytesIO(), allow_pickle=False, told=np.bytes_(json.dumps(told)), **arrays
        )
        return file.getvalue()

    @classmethod
    def unpacked(cls, content: bytes) -> Self:
        def as_label(value: Any) -> Hashable:
            return tuple(map(as_label, value)) if isinstance(value, list) else value

        found = cls()
        with np.lib.npyio.NpzFile(io.BytesIO(content)) as file:
            labels, skipped, found.fault, found.notes = json.loads(file["told"].item())
            for name, code in _ARRAYS.items():
                data = file[name].tobytes()
                setattr(found, name, array.array(code, data) if code else bytearray(data))
        found.labels = {as_label(label): number for number, label in enumerate(labels)}
        found.skipped = {name: as_label(label) for name, label in skipped}
        return found

    def rename(self, new: Mapping[Any, Hashable]) -> Listing:
        """The same images, under new labels."""
        part = copy.copy(self)
        part.labels, part.skipped = {}, {name: new[old] for name, old in self.skipped.items()}
        ids = [part.labels.setdefault(new[old], len(part.labels)) for old in self.labels]
        part.label_ids = array.array("i", np.array(ids, np.int32)[self.label_ids].tobytes())
        return part

    def select(
        self, examples: Sequence[int], labels: Iterable[Label], groups: Iterable[str]
    ) -> Listing:
        """Some images under new labels. The unreadable ones are numbered after the others."""
        part, skipped, kept = Listing(), list(self.skipped), []
        for example, label, group in zip(examples, labels, groups, strict=True):
            if example >= len(self):
                part.skipped[skipped[example - len(self)]], part.fault = label, self.fault
                continue
            kept.append(example)
            part.label_ids.append(part.labels.setdefault(label, len(part.labels)))
            part.groups.append(group_hash(group))
        if kept:
            part.text, part.bounds = self.text, self.bounds
            part.rows += np.frombuffer(self.rows, ROW)[kept].tobytes()
        return part

    def spellings(self) -> list[Any]:
        """Every label, also those that only unreadable images have."""
        return list(self.labels | dict.fromkeys(self.skipped.values()))

    def split(self, root: str, targets: np.ndarray) -> FileSplit:
        """The finished split, given the target that each of `labels` stands for."""
        names = Names(np.frombuffer(self.text, np.uint8), np.asarray(self.bounds))
        return FileSplit(root, names, np.frombuffer(self.rows, ROW), targets[self.label_ids])

    def _store(self, name: str) -> int:
        self.text += os.fsencode(name)
        self.bounds.append(len(self.text))
        return len(self.bounds) - 2


def gather[T](tree: Tree, scan: Callable[[T], Listing], parts: Iterable[T]) -> Listing:
    """Scans the parts, many at once if that pays, and joins them in order.

    Each worker of the tree's crew scans a share, and all get the whole.
    """
    own, crew, tree.was_scanned = Listing(), tree.crew, True
    if crew.size > 1:
        every = list(parts)
        first, stop = (n * len(every) // crew.size for n in (crew.index, crew.index + 1))
        parts = every[first:stop]
    with tqdm(desc="Indexing", unit=" images", delay=2, disable=None, leave=False) as bar:
        for listing in tree.volume.map(scan, parts):
            own.extend(listing)
            bar.update(len(listing))
    if crew.size == 1:
        return own
    whole = Listing()
    for content in crew.exchange(own.packed()):
        whole.extend(Listing.unpacked(content))
    return whole


def list_files(tree: Tree, labelled: Iterable[tuple[str, Label, str]]) -> Listing:
    """Lists whole files, from (path, label, group).

    A file that stays missing or forbidden is skipped, and noted in `tree.unopened`.
    """
    retry = Retry(OPEN_SECONDS)

    def add(listing: Listing, file: str, label: Label, group: str) -> None:
        path = tree.path(file)
        try:
            with tree.volume.scan(path) as window:
                listing.add(window, file, label, group=group)
        except FileNotFoundError:
            # A link may well name a file that its folder lacks: that is no fault of the disk.
            if not (
                os.path.islink(path) and os.path.exists(os.path.dirname(os.path.realpath(path)))
            ):
                raise
            tree.unopened.append(file)
            listing.skip(file, label, "it is a broken link")

    def scan(part: list[tuple[str, Label, str]]) -> Listing:
        listing = Listing()
        for file, label, group in part:
            try:
                retry(add, listing, file, label, group)
            except ReadFailure as failure:
                cause, folder = failure.__cause__, tree.path(os.path.dirname(file))
                lasting = FileNotFoundError, NotADirectoryError, PermissionError
                if not (isinstance(cause, lasting) and os.path.isdir(folder)):
                    raise
                tree.unopened.append(file)
                listing.skip(file, label, str(cause.strerror))
        return listing

    remaining = iter(labelled)
    count = tree.volume.FILES_A_TASK
    return gather(tree, scan, iter(lambda: list(itertools.islice(remaining, count)), []))
