"""A data folder as the sources see it: sorted, without clutter, and noting what was read."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Unused
from pipeline.sources.crew import ALONE, Crew
from pipeline.sources.words import SPLIT_WORDS, split_of, split_word
from pipeline.storage.files import is_clutter
from pipeline.storage.volume import Disk

# What `trainer.evaluate --output` writes. Its pictures are no images to train on.
CLASS_REPORT = frozenset(
    "accuracy_by_class.csv confusion.csv confusion.png mistakes.csv mistakes.png".split()
)
LABEL_REPORT = frozenset("scores_by_label.csv mistakes.csv mistakes.png".split())
REPORT_FILES = CLASS_REPORT | LABEL_REPORT
TEST_SPLIT = "it is the test split, which trainer.evaluate --split=test scores"


class Unlabelled(InputError):
    """A source found images but no labels. This is reported if no other source finds any."""


@dataclass(frozen=True)
class Entries:
    """The names in one folder, sorted."""

    folders: list[str]
    files: list[str]


class Tree:
    """The folder `root`, or only one file in it. Paths are relative to `root`.

    With `wants_test`, sources give the test split, if there is one, as the validation split.
    They read through `volume`, and share their scans with the `crew`.
    """

    def __init__(
        self, path: str, wants_test: bool = False, volume: Disk | None = None, crew: Crew = ALONE
    ) -> None:
        self.volume, self.crew, self.was_scanned = volume or Disk(), crew, False
        self.root, self.only = (path, "") if self.volume.is_folder(path) else os.path.split(path)
        self.stamps: dict[str, list[int] | None] = {}
        self.unopened: list[str] = []  # Files that were missing or forbidden.
        self.unused: list[Unused] = []  # What the source has passed over.
        self.unlabelled = 0  # Loose images for which no labels were found.
        self.wants_test = wants_test
        self._near: dict[str, Entries] = {}

    def by_split(self, paths: list[str]) -> dict[str, list[str]]:
        """Sorts paths into splits by their names. Those that name none stand in for training."""
        words = [split_word(path) for path in paths]

        def named(spellings: Sequence[str | None]) -> list[str]:
            best = next((word for word in spellings if word in words), "")
            return [path for path, word in zip(paths, words, strict=True) if word == best]

        train, test = named((*SPLIT_WORDS["train"], None)), named(SPLIT_WORDS["test"])
        validation = named(SPLIT_WORDS["validation"]) or test
        scored = test if self.wants_test else validation if train else []
        used = {*(train or validation), *scored}
        self.unused += [
            Unused(path, 0, TEST_SPLIT if split_of(path) == "test" else "it is of no split in use")
            for path in paths
            if path not in used
        ]
        return {"train": train or validation, "validation": scored}

    def path(self, relative: str) -> str:
        return os.path.join(self.root, relative)

    def watch(self, relative: str) -> str:
        """Notes that the index depends on this file or folder, and returns its full path."""
        self.stamps.setdefault(relative, self.volume.stamp(self.path(relative)))
        return self.path(relative)

    def read(self, relative: str) -> bytes:
        with self.volume.open(self.path(relative)) as file:
            return file.read()

    def head(self, relative: str, length: int) -> bytes:
        return self.volume.head(self.path(relative), length)

    def size(self, relative: str) -> int:
        return self.volume.size(self.path(relative))

    def is_file(self, relative: str) -> bool:
        return self.volume.is_file(self.path(relative))

    def is_image(self, relative: str) -> bool:
        """By its name, or else by its first bytes."""
        with contextlib.suppress(OSError):
            return decode.has_image_name(relative) or decode.is_image(self.head(relative, 16))
        return False

    def entries(self, folder: str = "") -> Entries:
        """What a folder holds, remembered because every source asks about the top levels."""
        if folder not in self._near:
            is_file = self.only and not folder
            self._near[folder] = Entries([], [self.only]) if is_file else self._scan(folder)
        return self._near[folder]

    def find(self, pattern: str, folder: str = "", depth: int = 3) -> list[str]:
        """Files near the top whose names match. Never looks into a long row of class folders."""
        entries = self.entries(folder)
        matches = re.compile(pattern, re.IGNORECASE).search
        found = [os.path.join(folder, name) for name in entries.files if matches(name)]
        for name in entries.folders if depth and len(entries.folders) <= 16 else ():
            found += self.find(pattern, os.path.join(folder, name), depth - 1)
        return found

    def walk(self, folder: str = "", above: tuple[str, ...] = ()) -> Iterator[tuple[str, Entries]]:
        """Every folder from this one down, through symbolic links but never in a circle."""
        real = os.path.realpath(self.path(folder))
        if real in above or any((x + os.sep).startswith(real + os.sep) for x in above):
            return
        yield folder, (entries := self._scan(folder))
        for name in entries.folders:
            yield from self.walk(os.path.join(folder, name), (*above, real))

    def _scan(self, folder: str) -> Entries:
        try:
            folders, files = (
                [name for name in names if not is_clutter(name)]
                for names in self.volume.entries(self.watch(folder))
            )
        except PermissionError as error:
            raise InputError(f"Cannot list {self.path(folder)}: {error.strerror}.") from None
        if "mistakes.png" in files and any(x.issubset(files) for x in (CLASS_REPORT, LABEL_REPORT)):
            files = [name for name in files if name not in REPORT_FILES]
        return Entries(sorted(folders), sorted(files))
