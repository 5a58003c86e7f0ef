"""A data set as an index: for each split, where every image lies and what its target is."""

import errno
import hashlib
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from pipeline.errors import InputError, ReadFailure
from pipeline.runtime.text import printable
from pipeline.storage import bucket, checksums
from pipeline.storage.retry import Retry

TaskName = Literal["classification", "multilabel", "regression"]

MAX_UNREADABLE = 0.01
NO_LABEL = -1  # Fills the rows of images that have fewer labels than others.
# `check` is the CRC-32 of the image's first and last bytes, which a resume compares. `content` is
# its content hash: see `listing.Listing.add`. For a whole file, `member` equals `file`. `sum` is
# the CRC-32C of all its bytes, or 0 where they were never read.
ROW = np.dtype(
    [
        ("file", "<i4"),
        ("member", "<i4"),
        ("offset", "<i8"),
        ("length", "<u4"),
        ("check", "<u4"),
        ("content", "<u8"),
        ("sum", "<u4"),
    ]
)
HEAD, TAIL = 16, 512  # The first and last bytes.


def content_hash(data: bytes) -> int:
    """64 bits by which an image is recognised under any name."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def group_hash(name: str) -> int:
    """As `Dataset.groups` holds it."""
    return content_hash(os.fsencode(name)) if name else 0


@dataclass(frozen=True)
class Names:
    """Millions of file names in two arrays: their bytes, and where each starts and ends."""

    text: np.ndarray
    bounds: np.ndarray

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.text[self.bounds[number] : self.bounds[number + 1]].tobytes())


class _Examples:
    """`targets` is int32 [examples] for classes, int32 [examples, most labels] for several labels
    an image, and float32 [examples, values] for regression.
    """

    rows: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, examples: np.ndarray) -> Self:
        return replace(self, rows=self.rows[examples], targets=self.targets[examples])  # type: ignore[type-var]


@dataclass(frozen=True)
class FileSplit(_Examples):
    """Encoded images as byte ranges of files: whole files, tar members or parts of records.

    If `root` is in a bucket, `ranges` reads them.
    """

    root: str
    names: Names
    rows: np.ndarray
    targets: np.ndarray
    retry: Retry = field(default_factory=Retry)
    ranges: bucket.Ranges | None = None

    def hashes(self) -> np.ndarray:
        """uint64 [examples]: the content hashes, which are equal for copies of an image."""
        return self.rows["content"]

    def identity(self) -> list[np.ndarray]:
        """Arrays that change with the images, but not with where they lie."""
        return [self.rows["length"], self.rows["check"], self.targets]

    def name(self, example: int) -> str:
        file, member, *_ = self.rows[example].item()
        return self.names[file] if member == file else f"{self.names[file]}/{self.names[member]}"

    def read(self, example: int) -> bytes:
        """The encoded image, or ReadFailure: a read that fails is no fault of the image."""
        file, member, offset, length, *_ = self.rows[example].item()
        path = os.path.join(self.root, self.names[file])
        if not (self.ranges and bucket.is_url(path)):
            return self.retry(self._read, path, offset, length, member == file)
        for _ in range(bucket.ATTEMPTS):
            if self.is_intact(example, data := self.ranges.read(path, offset, length)):
                return data
        raise ReadFailure(
            f"{printable(path)} has changed since it was indexed. Restore it, and start again."
        )

    def is_intact(self, example: int, data: bytes) -> bool:
        """Whether these are the bytes that were indexed."""
        *_, length, check, _, total = self.rows[example].item()
        if len(data) != length:
            return False
        if total:
            return checksums.of_bytes(data) == total
        return zlib.crc32(data[:HEAD] + data[-TAIL:]) == check

    def _read(self, path: str, offset: int, length: int, is_whole_file: bool) -> bytes:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # One byte more shows whether a whole file has grown.
            data = os.pread(descriptor, length + is_whole_file, offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from error
        finally:
            os.close(descriptor)
        if len(data) != length:
            raise OSError(errno.ESTALE, "its length has changed since it was indexed", path)
        return data


@dataclass(frozen=True)
class ArraySplit(_Examples):
    """Images in memory, uint8 or float32 [images, height, width, channels], and which belong."""

    images: np.ndarray
    image_hashes: np.ndarray
    rows: np.ndarray
    targets: np.ndarray

    @classmethod
    def of(cls, images: np.ndarray, targets: np.ndarray) -> Self:
        hashes = np.array([content_hash(image.tobytes()) for image in images], np.uint64)
        return cls(images, hashes, np.arange(len(images)), targets)

    def hashes(self) -> np.ndarray:
        return self.image_hashes[self.rows]

    def identity(self) -> list[np.ndarray]:
        return [self.images, self.rows, self.targets]

    def name(self, example: int) -> str:
        return f"image {self.rows[example]}"


Split = FileSplit | ArraySplit


def pixel_max(split: Split) -> float | None:
    """The value of a white pixel, or None for floats that are on no usual scale."""
    if not isinstance(split, ArraySplit) or split.images.dtype == np.uint8:
        return 255.0
    low, high = split.images.min(), split.images.max()
    return None if low < 0 or 1.01 < high < 64 or high > 256 else 1.0 if high < 64 else 255.0


def refuse_if_many(skipped: Sequence[str], listed: int, fault: str = "") -> None:
    """A few bad files are passed over, but many mean that the copy of the data is broken."""
    if len(skipped) > MAX_UNREADABLE * listed:
        examples = f"{', '.join(skipped[:3])}. {fault}".strip()
        raise InputError(
            f"More than 1 % of a split is missing or unreadable ({len(skipped):,} of {listed:,} "
            f"images), such as {printable(examples)} Mend or remove them; "
            "python -m pipeline.inspect lists them all."
        )


def concatenate(splits: Sequence[Split]) -> Split:
    """Several splits of one data set, as one."""
    if len(splits) == 1:
        return splits[0]
    targets = np.concatenate(same_width([split.targets for split in splits]))
    arrays = [split.images[split.rows] for split in splits if isinstance(split, ArraySplit)]
    forms = {x.root if isinstance(x, FileSplit) else x.images.shape[1:] for x in splits}
    if len(forms) > 1:
        raise InputError("The splits differ in their size or place. Take one split at a time.")
    if arrays:
        return ArraySplit.of(np.concatenate(arrays), targets)
    files = [split for split in splits if isinstance(split, FileSplit)]
    names, rows = files[0].names, [files[0].rows]
    for split in files[1:]:
        rows.append(split.rows.copy())
        for column in ("file", "member"):
            rows[-1][column] += len(names.bounds) - 1
        bounds = np.concatenate([names.bounds, split.names.bounds[1:] + len(names.text)])
        names = Names(np.concatenate([names.text, split.names.text]), bounds)
    return replace(files[0], names=names, rows=np.concatenate(rows), targets=targets)


def label_rows(lists: Sequence[Sequence[int]]) -> np.ndarray:
    """The targets of images that have these labels."""
    rows = np.full((len(lists), max(map(len, lists), default=0) or 1), NO_LABEL, np.int32)
    for row, labels in zip(rows, lists, strict=True):
        unique = sorted(set(labels))
        row[: len(unique)] = unique
    return rows


def same_width(targets: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Pads the rows of several labels an image, so that the arrays can be joined."""
    width = max(part.shape[1:] for part in targets)
    return [
        np.pad(part, ((0, 0), (0, width[0] - part.shape[1])), constant_values=NO_LABEL)
        if width
        else part
        for part in targets
    ]


def renumber(targets: np.ndarray, numbers: Sequence[int]) -> np.ndarray:
    """The targets, where class `n` has become `numbers[n]`."""
    return np.array([*numbers, NO_LABEL], np.int32)[targets]


def strata(targets: np.ndarray) -> np.ndarray:
    """Each example's class, or a number for its rarest label. Values are all of one stratum."""
    if targets.ndim == 1 or targets.dtype.kind == "f":
        return targets if targets.ndim == 1 else np.zeros(len(targets), int)
    counts = np.append(np.bincount(targets[targets != NO_LABEL]), len(targets) + 1)
    return targets[np.arange(len(targets)), counts[targets].argmin(1)] - NO_LABEL


class Unused(NamedTuple):
    """A file or folder that is left out. `images` is 0 where they were not counted."""

    path: str
    images: int
    reason: str


@dataclass(frozen=True)
class Reading:
    """How the data was understood, in words for the user.

    `fault` says what is wrong with one of the unreadable images. `shrunk_to` is the short side
    of prepared images, if any lost pixels.
    """

    layout: str = ""
    unused: tuple[Unused, ...] = ()
    grouped_by: str = ""
    fault: str = ""
    shrunk_to: int = 0


@dataclass(frozen=True)
class Dataset:
    """`classes` names what the targets stand for. `skipped` names each split's unreadable files.

    Until there is a hold-out, `groups` may have a uint64 for each training example: a hash of its
    group's name, or 0 for none. Prepared data has the `pixel_range` that its originals had.
    """

    classes: tuple[str, ...]
    train: Split
    validation: Split
    skipped: dict[str, list[str]]
    reading: Reading = Reading()
    groups: np.ndarray | None = None
    pixel_range: tuple[float, ...] = ()

    def described(self, **changes: Any) -> Self:
        """The same data, with these fields of its `reading`."""
        return replace(self, reading=replace(self.reading, **changes))

    def with_files(self, **changes: Any) -> Self:
        """The same data, with these fields in each split that is of files."""
        train, validation = (
            replace(split, **changes) if isinstance(split, FileSplit) else split
            for split in self.splits.values()
        )
        return replace(self, train=train, validation=validation)

    @property
    def task(self) -> TaskName:
        """The targets' form says what they are: see `_Examples`."""
        if self.train.targets.dtype.kind == "f":
            return "regression"
        return "classification" if self.train.targets.ndim == 1 else "multilabel"

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.train.targets.shape[1]

    def counts(self, split: Split) -> np.ndarray:
        """The examples of each class in one of the splits."""
        labels = split.targets[split.targets != NO_LABEL] if self.classes else np.zeros(0, int)
        return np.bincount(labels, minlength=len(self.classes))

    @property
    def strata(self) -> np.ndarray:
        """For each training example, the set of which a hold-out takes its share."""
        return strata(self.train.targets)

    @property
    def splits(self) -> dict[str, Split]:
        return {"train": self.train, "validation": self.validation}

    def fingerprint(self) -> dict[str, Any]:
        """What a resume compares, to know that the data is the same wherever it now lies."""
        digest = hashlib.sha256()
        for array in self.train.identity() + self.validation.identity():
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return {
            "classes": list(self.classes),
            "training examples": len(self.train),
            "validation examples": len(self.validation),
            "checksum of images and labels": digest.hexdigest()[:16],
        }
