"""A data folder as the sources see it: sorted, without clutter, and noting what was read."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pipeline.errors import InputError
from pipeline.storage.files import is_clutter

# What `trainer.evaluate --output` writes. Its pictures are no images to train on.
REPORT_FILES = frozenset(
    "accuracy_by_class.csv confusion.csv confusion.png mistakes.csv mistakes.png".split()
)
TEST_WORDS = ("test", "testing", "t10k")
# In order of preference: `test` stands in only where there is no validation split.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", *TEST_WORDS),
}


class Unlabelled(InputError):
    """A source found images but no labels. This is reported if no other source finds any."""


def split_word(name: str) -> str | None:
    """The last word of a path that names a split, as in `imagenet1k-train-0000.tar`."""
    known = SPLIT_WORDS["train"] + SPLIT_WORDS["validation"]
    words = re.findall(r"t10k|[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in known), None)


@dataclass(frozen=True)
class Entries:
    """The names in one folder, sorted."""

    folders: list[str]
    files: list[str]


class Tree:
    """The folder `root`, or only one file in it. Paths are relative to `root`.

    With `wants_test`, sources give the test split, if there is one, as the validation split.
    """

    def __init__(self, path: str, wants_test: bool = False) -> None:
        self.root, self.only = (path, "") if os.path.isdir(path) else os.path.split(path)
        self.stamps: dict[str, list[int] | None] = {}
        self.unopened: list[str] = []  # Files that were missing or forbidden.
        self.wants_test = wants_test
        self._near: dict[str, Entries] = {}

    def by_split(self, paths: list[str]) -> dict[str, list[str]]:
        """Sorts paths into splits by their names. Those that name none stand in for training."""
        words = [split_word(path) for path in paths]

        def named(spellings: Sequence[str | None]) -> list[str]:
            best = next((word for word in spellings if word in words), "")
            return [path for path, word in zip(paths, words, strict=True) if word == best]

        train, validation = named((*SPLIT_WORDS["train"], None)), named(SPLIT_WORDS["validation"])
        if self.wants_test:
            return {"train": train or validation, "validation": named(TEST_WORDS)}
        return {"train": train or validation, "validation": validation if train else []}

    def path(self, relative: str) -> str:
        return os.path.join(self.root, relative)

    def watch(self, relative: str) -> str:
        """Notes that the index depends on this file or folder, and returns its full path."""
        self.stamps.setdefault(relative, stamp(self.path(relative)))
        return self.path(relative)

    def entries(self, folder: str = "") -> Entries:
        """What a folder holds, remembered because every source asks about the top levels."""
        if folder not in self._near:
            found = Entries([], [self.only]) if self.only and not folder else self._scan(folder)
            kept = [n for n in found.folders if not self._is_report(os.path.join(folder, n))]
            self._near[folder] = Entries(kept, found.files)
        return self._near[folder]

    def find(self, pattern: str, folder: str = "", depth: int = 3) -> list[str]:
        """Files near the top whose names match. Never looks into a long row of class folders."""
        entries = self.entries(folder)
        matches = re.compile(pattern, re.IGNORECASE).search
        found = [os.path.join(folder, name) for name in entries.files if matches(name)]
        for name in entries.folders if depth and len(entries.folders) <= 16 else ():
            found += self.find(pattern, os.path.join(folder, name), depth - 1)
        return found

    def walk(self, folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
        """Every file below a folder, through symbolic links but never in a circle."""
        real = os.path.realpath(self.path(folder))
        if real in above or (above and (above[0] + os.sep).startswith(real + os.sep)):
            return
        entries = self._near.get(folder) or self._scan(folder)
        yield from (os.path.join(folder, name) for name in entries.files)
        for name in entries.folders:
            yield from self.walk(os.path.join(folder, name), (*above, real))

    def _scan(self, folder: str) -> Entries:
        folders, files = [], []
        try:
            with os.scandir(self.watch(folder)) as found:
                for entry in found:
                    if is_clutter(entry.name):
                        continue
                    if entry.is_dir():
                        folders.append(entry.name)
                    elif entry.is_file() or entry.is_symlink():  # A broken link is reported later.
                        files.append(entry.name)
        except PermissionError as error:
            raise InputError(f"Cannot list {self.path(folder)}: {error.strerror}.") from None
        if REPORT_FILES.issubset(files):
            files = [name for name in files if name not in REPORT_FILES]
        return Entries(sorted(folders), sorted(files))

    def _is_report(self, folder: str) -> bool:
        """Whether a folder holds a report and nothing else."""
        has_report = all(os.path.exists(self.path(f"{folder}/{name}")) for name in REPORT_FILES)
        return has_report and self._scan(folder) == Entries([], [])


def stamp(path: str) -> list[int] | None:
    """What changes when a file is written, or a folder gains or loses an entry."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
