"""Finds the image that a table's cell means: by its path, by the path's end, or by its stem."""

import os
import unicodedata
import urllib.parse
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.sources import words
from pipeline.sources.evidence.inventory import stem_of

MISSING, UNCLEAR = -1, -2
_SPLIT = -1


class Context(NamedTuple):
    """What tells files of the same name apart: the table's folder and name, and the row's split."""

    folder: str
    name: str
    split: str


def plain(name: str) -> str:
    """A name as any system may have kept it. Spreadsheets drop the zeros before a number."""
    if name.isascii():
        return name.lstrip("0") or name[:1] if name.isdigit() else name.lower()
    return unicodedata.normalize("NFC", name).casefold()


def as_path(cell: str) -> str:
    """Of a path from any system, or a URL."""
    if "://" in cell or "?" in cell:
        url = urllib.parse.urlsplit(cell.replace("[", "%5B").replace("]", "%5D"))
        cell = urllib.parse.unquote(url.path + url.query * url.path.endswith("/"))
    return cell.replace("\\", "/").rstrip("/")


class Finder:
    """`splits` and `is_aside` are those of the `paths`, and `size` takes the number of one."""

    def __init__(
        self,
        paths: Sequence[str],
        splits: np.ndarray,
        is_aside: np.ndarray,
        size: Callable[[int], int],
    ) -> None:
        self.paths, self.splits, self.is_aside, self.size = paths, splits, is_aside, size
        self._by_stem: dict[str, int | list[int]] = {}
        for number, path in enumerate(paths):
            stem = plain(stem_of(path))
            same = self._by_stem.setdefault(stem, number)
            if isinstance(same, list):
                same.append(number)
            elif same != number:
                self._by_stem[stem] = [same, number]
        # Each list of namesakes is divided once and judged once, so no row looks through one.
        self._divisions: dict[tuple[int, int], dict[str, list[int]]] = {}
        self._preferred: dict[tuple[int, Context, str], int] = {}

    def knows(self, cell: str) -> bool:
        return plain(stem_of(as_path(cell))) in self._by_stem

    def find(self, cell: str, context: Context, hints: Callable[[], Sequence[str]]) -> int:
        """A path's number, MISSING or UNCLEAR. Any of the row's `hints` may name the folder."""
        cell = as_path(cell)
        found = self._by_stem.get(plain(stem_of(cell)), MISSING)
        if isinstance(found, list):
            found = self._among(found, cell, context, hints)
        if found < 0 or self.paths[found].endswith(cell) or not self.splits[found]:
            return found
        # `test/1.jpg` is not `train/1.jpg`.
        named = words.split_of(cell.rpartition("/")[0].rpartition("/")[2])
        return (
            MISSING
            if named and named != self.splits[found] and not words.other_words(cell.split("/")[-2])
            else found
        )

    def _among(
        self, namesakes: list[int], cell: str, context: Context, hints: Callable[[], Sequence[str]]
    ) -> int:
        *folders, name = cell.split("/")
        depth = 0
        for folder in reversed([x for x in folders if x != "."]):
            if not (narrower := self._divided(namesakes, depth).get(plain(folder))):
                break
            namesakes, depth = narrower, depth + 1
        if len(namesakes) > 1 and context.split:
            namesakes = self._divided(namesakes, _SPLIT).get(context.split, namesakes)
        if len(namesakes) > 1:
            by_folder = self._divided(namesakes, depth)
            named = (by_folder.get(plain(x)) for x in (os.path.basename(context.folder), *hints()))
            namesakes = next(filter(None, named), namesakes)
        if len(namesakes) == 1:
            return namesakes[0]
        key = id(namesakes), context, name
        if key not in self._preferred:
            self._preferred[key] = self._prefer(namesakes, context, cell)
        return self._preferred[key]

    def _divided(self, namesakes: list[int], depth: int) -> dict[str, list[int]]:
        """By the name of the folder that lies `depth` above their own, or by their `_SPLIT`."""
        if (key := (id(namesakes), depth)) not in self._divisions:
            found = self._divisions.setdefault(key, {})
            for number in namesakes:
                folders = ["/"] * (depth + 1) + self.paths[number].split("/")[:-1]
                name = self.splits[number] if depth == _SPLIT else plain(folders[-1 - depth])
                found.setdefault(name, []).append(number)
        return self._divisions[key]

    def _prefer(self, namesakes: list[int], context: Context, cell: str) -> int:
        paths, written = self.paths, os.path.normpath(os.path.join(context.folder, cell))
        tests: tuple[Callable[[int], object], ...] = (
            lambda n: paths[n] == written,
            lambda n: not self.is_aside[n],
            lambda n: paths[n].startswith(context.folder + "/"),
            lambda n: self.splits[n] == (context.split or "train"),
            lambda n: context.name in paths[n].split("/"),
            lambda n: stem_of(paths[n]) == stem_of(cell),
            lambda n: paths[n].endswith(cell.rpartition("/")[2]),
            lambda n: paths[n].split("/")[-2:-1] in ([], ["images"]),
        )
        for test in tests:
            namesakes = list(filter(test, namesakes)) or namesakes
        are_copies = len(namesakes) == 1 or len(set(map(self.size, namesakes[:8]))) == 1
        return namesakes[0] if are_copies else UNCLEAR
