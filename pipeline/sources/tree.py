"""A data folder as the sources see it: sorted, without clutter, and noting what was read."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.errors import InputError

_CLUTTER = ("thumbs.db", "desktop.ini", "__macosx", "@eadir", "lost+found", "$recycle.bin")
# In order of preference: `test` stands in only where there is no validation split.
SPLIT_WORDS = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation", "test", "testing", "t10k"),
}


class Unlabelled(InputError):
    """A source found images but no labels. This is reported if no other source finds any."""


def is_clutter(name: str) -> bool:
    """Whether a file or folder is one that operating systems and tools leave about."""
    return name.startswith(".") or name.lower() in _CLUTTER


def split_word(name: str) -> str | None:
    """The last word of a path that names a split, as in `imagenet1k-train-0000.tar`."""
    known = SPLIT_WORDS["train"] + SPLIT_WORDS["validation"]
    words = re.findall(r"t10k|[a-z]+", name.lower())
    return next((word for word in reversed(words) if word in known), None)


def by_split(paths: list[str]) -> dict[str, list[str]]:
    """Sorts paths into splits by their names. Those that name none stand in for training."""
    words = [split_word(path) for path in paths]
    splits = {}
    for split, spellings in SPLIT_WORDS.items():
        best = next((word for word in spellings if word in words), "")
        splits[split] = [path for path, word in zip(paths, words, strict=True) if word == best]
    if not splits["train"]:
        unnamed = [path for path, word in zip(paths, words, strict=True) if not word]
        if not unnamed:
            return {"train": splits["validation"], "validation": []}
        splits["train"] = unnamed
    return splits


@dataclass(frozen=True)
class Entries:
    """The names in one folder, sorted."""

    folders: list[str]
    files: list[str]


class Tree:
    """The folder `root`, or only one file in it. Paths are relative to `root`."""

    def __init__(self, path: str) -> None:
        self.root, self.only = (path, "") if os.path.isdir(path) else os.path.split(path)
        self.stamps: dict[str, list[int] | None] = {}
        self._near: dict[str, Entries] = {}

    def path(self, relative: str) -> str:
        return os.path.join(self.root, relative)

    def watch(self, relative: str) -> str:
        """Notes that the index depends on this file or folder, and returns its full path."""
        self.stamps.setdefault(relative, stamp(self.path(relative)))
        return self.path(relative)

    def entries(self, folder: str = "") -> Entries:
        """What a folder holds, remembered because every source asks about the top levels."""
        if folder not in self._near:
            only = self.only and not folder
            self._near[folder] = Entries([], [self.only]) if only else self._scan(folder)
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
        except OSError as error:
            raise InputError(f"Cannot list {self.path(folder)}: {error.strerror}.") from None
        return Entries(sorted(folders), sorted(files))


def stamp(path: str) -> list[int] | None:
    """What changes when a file is written, or a folder gains or loses an entry."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
