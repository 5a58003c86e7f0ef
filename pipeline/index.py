"""A data set as an index: for each split, where every image lies and what its target is."""

import hashlib
import os
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pipeline.decode import Unreadable

# `key` hashes the image's name, and `check` its first and last bytes.
ROW = np.dtype(
    [
        ("file", "<i4"),
        ("member", "<i4"),
        ("offset", "<i8"),
        ("length", "<u4"),
        ("key", "<u4"),
        ("check", "<u4"),
    ]
)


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

    def keys(self) -> np.ndarray:
        """A number for each example that stays the same when others are added."""
        return self.rows["key"]

    def identity(self) -> list[np.ndarray]:
        """Arrays that change with the images, but not with where they lie."""
        return [self.rows["length"], self.rows["check"], self.targets]

    def name(self, example: int) -> str:
        file, member, *_ = self.rows[example].item()
        return self.names[file] if member == file else f"{self.names[file]}/{self.names[member]}"

    def read(self, example: int) -> bytes:
        """The encoded image. A failing disk raises OSError: that is no fault of the image."""
        file, _, offset, length, *_ = self.rows[example].item()
        try:
            descriptor = os.open(os.path.join(self.root, self.names[file]), os.O_RDONLY)
        except (FileNotFoundError, PermissionError) as error:
            raise Unreadable(error.strerror) from error
        try:
            return os.pread(descriptor, length, offset)
        finally:
            os.close(descriptor)


@dataclass(frozen=True)
class ArraySplit(_Examples):
    """Images in memory, uint8 or float32 [images, height, width, channels], and which belong."""

    images: np.ndarray
    rows: np.ndarray
    targets: np.ndarray

    def keys(self) -> np.ndarray:
        return self.rows

    def identity(self) -> list[np.ndarray]:
        return [self.images, self.rows, self.targets]

    def name(self, example: int) -> str:
        return f"image {self.rows[example]}"


Split = FileSplit | ArraySplit


@dataclass(frozen=True)
class Dataset:
    """`classes` is empty for regression. `skipped` names the unreadable files of each split."""

    classes: tuple[str, ...]
    train: Split
    validation: Split
    skipped: dict[str, list[str]]

    @property
    def outputs(self) -> int:
        return len(self.classes) or self.train.targets.shape[1]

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
