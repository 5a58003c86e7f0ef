"""Collects the images that a source finds, and screens each by its first and last bytes."""

import array
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Self, TypeVar

import numpy as np
from tqdm import tqdm

from pipeline.errors import InputError, ReadFailure
from pipeline.images import decode
from pipeline.index.dataset import ROW, FileSplit, Names, content_hash
from pipeline.runtime.threads import in_threads
from pipeline.sources.tree import Tree
from pipeline.storage.retry import Retry

T = TypeVar("T")

_PACK_ROW = struct.Struct("<iiqIIQ").pack
_VARIED = 160  # Of 512 compressed bytes, about 220 differ. Those of a plain border repeat.
OPEN_SECONDS = 10.0  # How long an index waits for files that it could do without.


class Window:
    """Small reads from a file, served from the two blocks that were read last.

    A block begins a little before what was asked for, so that one read gets the end of an image
    together with the header and the start of the next.
    """

    BLOCK, BEHIND = 8192, 1536

    def __init__(self, path: str) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        self.size = os.fstat(self._descriptor).st_size
        self._blocks = [(0, b""), (0, b"")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._descriptor)

    def read(self, offset: int, length: int) -> bytes:
        for start, block in self._blocks:
            if start <= offset and offset + length <= start + len(block):
                return block[offset - start : offset - start + length]
        start = max(offset - self.BEHIND, 0)
        block = os.pread(self._descriptor, max(offset - start + length, self.BLOCK), start)
        self._blocks = [(start, block), self._blocks[0]]
        return block[offset - start : offset - start + length]

    def damaged(self, offset: int) -> InputError:
        """For a shard or an archive: what came after the damage cannot even be named."""
        return InputError(f"{self.path} is damaged or cut short at byte {offset:,}. Copy it again.")


class Listing:
    """The images of one split, in compact arrays, with each label as the source spells it."""

    def __init__(self) -> None:
        self.text, self.bounds = bytearray(), array.array("q", [0])
        self.rows, self.label_ids = bytearray(), array.array("i")
        self.labels: dict[str, int] = {}
        self.skipped: dict[str, str] = {}  # The label of each unreadable image, by its name.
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
        """Adds `file`, or its `member` at `span` (offset, length), unless the image is broken.

        The content hash is of the length and the ends where those tell images apart, as they do
        for a compressed photo, and else of all bytes. Checkpoints hold it, so it must not change.
        """
        offset, length = span or (0, window.size)
        name = f"{file}/{member}" if member else file
        head = window.read(offset, min(length, 16))
        tail = window.read(offset + max(length - 512, 0), min(length, 512))
        try:
            if length > decode.MAX_BYTES:
                raise decode.Unreadable("it is larger than 2 GiB")
            whole = decode.looks_whole(head, tail, length)
            compressed = whole and not head.startswith(b"BM")
            ends_suffice = compressed and length > 8192 and len(set(tail)) > _VARIED
            content = b"%d " % length + head + tail if ends_suffice else window.read(offset, length)
            if not whole:
                decode.decode(content, 1)
        except decode.Unreadable:
            self.skipped[name] = label
            return
        if file != self._file:
            self._file, self._file_id = file, self._store(file)
        member_id = self._store(member) if member else self._file_id
        sums = zlib.crc32(head + tail), content_hash(content)
        self.rows += _PACK_ROW(self._file_id, member_id, offset, length, *sums)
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
        self.skipped |= other.skipped
        self._file = ""

    def relabel(self, new: Mapping[str, str]) -> "Listing":
        """The images whose labels are keys of `new`, under their new labels."""
        part = Listing()
        if new:
            part.text, part.bounds = self.text, self.bounds
        part.skipped = {name: new[label] for name, label in self.skipped.items() if label in new}
        ids = [
            part.labels.setdefault(new[old], len(part.labels)) if old in new else -1
            for old in self.labels
        ]
        label_ids = np.array(ids, np.int32)[self.label_ids]
        part.rows += np.frombuffer(self.rows, ROW)[label_ids >= 0].tobytes()
        part.label_ids.frombytes(label_ids[label_ids >= 0].tobytes())
        return part

    def spellings(self) -> list[str]:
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


def gather(scan: Callable[[T], Listing], parts: Iterable[T]) -> Listing:
    """Scans many parts at once, since each mostly waits for the disk, and joins them in order."""
    whole = Listing()
    with tqdm(desc="Indexing", unit=" images", delay=2, disable=None, leave=False) as bar:
        for listing in in_threads(scan, parts):
            whole.extend(listing)
            bar.update(len(listing))
    return whole


def list_files(tree: Tree, labelled: Iterable[tuple[str, str]], sure: bool = False) -> Listing:
    """Lists whole files, from (path, label). Unless `sure`, passes over what is no image.

    A file that stays missing or forbidden is skipped, and noted in `tree.unopened`.
    """
    retry = Retry(OPEN_SECONDS)

    def add(listing: Listing, file: str, label: str, meant: bool) -> bool:
        path = tree.path(file)
        try:
            with Window(path) as window:
                if meant or decode.is_image(window.read(0, min(window.size, 16))):
                    listing.add(window, file, label)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            # A table or a link may well name a file that its folder lacks: that is no fault.
            named_only = sure or os.path.islink(path)
            if named_only and os.path.exists(os.path.dirname(os.path.realpath(path))):
                return False
            raise
        return True

    def scan(part: list[tuple[str, str]]) -> Listing:
        listing = Listing()
        for file, label in part:
            meant = sure or decode.has_image_name(file)
            try:
                if retry(add, listing, file, label, meant):
                    continue
            except ReadFailure as failure:
                lasting = FileNotFoundError, NotADirectoryError, PermissionError
                folder = tree.path("" if sure else os.path.dirname(file))
                if not (isinstance(failure.__cause__, lasting) and os.path.isdir(folder)):
                    raise
            tree.unopened.append(file)
            listing.skipped |= {file: label} if meant else {}
        return listing

    remaining = iter(labelled)
    return gather(scan, iter(lambda: list(itertools.islice(remaining, 256)), []))
