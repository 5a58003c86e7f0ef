"""A data set as an index: for each split, where every image lies and what its target is."""

import errno
import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np

from pipeline.errors import InputError
from pipeline.storage.retry import Retry

TaskName = Literal["classification", "regression"]

MAX_UNREADABLE = 0.01
# `check` is the CRC-32 of the image's first and last bytes, which a resume compares. `content` is
# its content hash: see `listing.Listing.add`. For a whole file, `member` equals `file`.
ROW = np.dtype(
    [
        ("file", "<i4"),
        ("member", "<i4"),
        ("offset", "<i8"),
        ("length", "<u4"),
        ("check", "<u4"),
        ("content", "<u8"),
    ]
)


def content_hash(data: bytes) -> int:
    """64 bits by which an image is recognised under any name."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


@dataclass(frozen=True)
class Names:
    """Millions of file names in two arrays: their bytes, and where each starts and ends."""

    text: np.ndarray
    bounds: np.ndarray

    def __getitem__(self, number: int) -> str:
        return os.fsdecode(self.text[self.bounds[number] : self.bounds[number + 1]].tobytes())


class _Examples:
    rows: np.ndarray
    targets: np.ndarray

    def __len__(self) -> int:
        return len(self.targets)

    def take(self, examples: np.ndarray) -> Self:
        return replace(self, rows=self.rows[examples], targets=self.targets[examples])  # type: ignore[type-var]


@dataclass(frozen=True)
class FileSplit(_Examples):
    """Encoded images as byte ranges of files: whole files, tar members or parts of records.

    `targets` is int32 [examples] for classes, and float32 [examples, values] for regression.
    """

    root: str
    names: Names
    rows: np.ndarray
    targets: np.ndarray
    retry: Retry = field(default_factory=Retry)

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
        return self.retry(self._read, example)

    def _read(self, example: int) -> bytes:
        file, member, offset, length, *_ = self.rows[example].item()
        path = os.path.join(self.root, self.names[file])
        descriptor = os.open(path, os.O_RDONLY)
        try:
            # One byte more shows whether a whole file has grown.
            data = os.pread(descriptor, length + (member == file), offset)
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


def refuse_if_many(skipped: Sequence[str], listed: int) -> None:
    """A few bad files are passed over, but many mean that the copy of the data is broken."""
    if len(skipped) > MAX_UNREADABLE * listed:
        raise InputError(
            f"More than 1 % of a split is unreadable ({len(skipped):,} of {listed:,} images), such "
            f"as {', '.join(skipped[:3])}. Mend or remove them; "
            "python -m pipeline.inspect lists them all."
        )


def concatenate(splits: Sequence[Split]) -> Split:
    """Several splits of one data set, as one."""
    if len(splits) == 1:
        return splits[0]
    targets = np.concatenate([split.targets for split in splits])
    if arrays := [split.images[split.rows] for split in splits if isinstance(split, ArraySplit)]:
        if len({images.shape[1:] for images in arrays}) > 1:
            raise InputError("The images of the splits differ in size. Take one split at a time.")
        return ArraySplit.of(np.concatenate(arrays), targets)
    files = [split for split in splits if isinstance(split, FileSplit)]
    names, rows = files[0].names, [files[0].rows]
    for split in files[1:]:
        rows.append(split.rows.copy())
        for column in ("file", "member"):
            rows[-1][column] += len(names.bounds) - 1
        bounds = np.concatenate([names.bounds, split.names.bounds[1:] + len(names.text)])
        names = Names(np.concatenate([names.text, split.names.text]), bounds)
    return FileSplit(files[0].root, names, np.concatenate(rows), targets)


@dataclass(frozen=True)
class Dataset:
    """`classes` names what the targets stand for. `skipped` names each split's unreadable files."""

    classes: tuple[str, ...]
    train: Split
    validation: Split
    skipped: dict[str, list[str]]

    @property
    def task(self) -> TaskName:
        """The targets' form says what they are: see `FileSplit`."""
        return "regression" if self.train.targets.dtype.kind == "f" else "classification"

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.train.targets.shape[1]

    @property
    def strata(self) -> np.ndarray:
        """For each training example, the group of which a hold-out takes its share."""
        is_classified = self.task == "classification"
        return self.train.targets if is_classified else np.zeros(len(self.train), int)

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
