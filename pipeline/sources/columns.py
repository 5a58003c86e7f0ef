"""Works out which columns of a CSV file hold the images, the targets and the split."""

import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.sources import spreadsheet
from pipeline.sources.tree import Tree, split_word

CLASS_NAMES = ("label", "labels", "class", "classname", "classid", "category")
_SPLIT_NAMES = ("split", "set", "subset", "partition", "isvalid")
_IGNORED_NAMES = ("", "id", "index", "unnamed0")
_SUFFIXES = ("", ".jpg", ".png", ".jpeg", ".JPEG")
_HEAD = 30  # Rows in which to look for the header and the first image.


@dataclass(frozen=True)
class Paths:
    """The column of the images, and the folder and extension that its cells leave out."""

    column: int
    folder: str
    suffix: str

    def cell(self, row: list[str]) -> str:
        return row[self.column] if self.column < len(row) else ""

    def of(self, row: list[str]) -> str:
        name = self.cell(row).replace("\\", "/") + self.suffix
        return os.path.normpath(os.path.join(self.folder, name))

    def exists(self, row: list[str], tree: Tree) -> bool:
        path = tree.path(self.of(row))
        return os.path.isfile(path) and not path.lower().endswith((".csv", ".tsv"))


@dataclass(frozen=True)
class Columns:
    """Without a header, the columns are named 1, 2, 3 and so on."""

    file: str
    first_line: int
    header: list[str]
    paths: Paths
    targets: list[int]
    split: int | None


def key(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def find(tree: Tree, file: str, wanted: Sequence[str]) -> Columns:
    """`wanted` names the target columns, if the user has."""
    lines = list(itertools.islice(spreadsheet.read_rows(tree.watch(file)), _HEAD))
    rows = [row for _, row in lines]
    if len(rows) < 2:
        raise InputError(f"{tree.path(file)} is empty, or has only one row.")
    paths = _paths(tree, file, rows)
    first = next(
        n
        for n, row in enumerate(rows)
        if decode.has_image_name(paths.cell(row)) or paths.exists(row, tree)
    )
    above = [row for row in rows[:first] if sum(map(bool, row)) > 1]  # A title has one cell.
    width = max(n + 1 for row in rows[first:] for n, cell in enumerate(row) if cell)
    header = above[-1] if above else [str(number + 1) for number in range(width)]
    keys = [key(name) for name in header]
    split = next((keys.index(name) for name in _SPLIT_NAMES if name in keys), None)
    usual = [keys.index(name) for name in (*CLASS_NAMES, "target") if name in keys]
    others = [
        n
        for n, name in enumerate(keys)
        if n not in (paths.column, split) and name not in _IGNORED_NAMES
    ]
    targets = [keys.index(key(name)) for name in wanted if key(name) in keys]
    found = f"{tree.path(file)} has the columns {', '.join(header)}"
    if len(targets) < len(wanted) or not (targets or others):
        raise InputError(f"{found}, but needs {' and '.join(wanted) or 'one with labels'}.")
    if not (targets or usual) and len(others) > 1:
        raise InputError(f"{found}. Name those to learn with --target_columns=NAME[,NAME...].")
    return Columns(file, lines[first][0], header, paths, targets or usual[:1] or others, split)


def _paths(tree: Tree, file: str, rows: list[list[str]]) -> Paths:
    """The first reading under which an image exists."""
    likely = ["", os.path.splitext(file)[0], "images", split_word(file) or "train"]
    beside = Tree(tree.root).entries().folders
    # Of several folders, one that holds a listed name is more likely a class than all the images.
    folders = dict.fromkeys(likely + (beside if len(beside) == 1 else []))
    for suffix, row, folder in itertools.product(_SUFFIXES, rows, folders):
        for paths in (Paths(column, folder, suffix) for column, cell in enumerate(row) if cell):
            if paths.exists(row, tree):
                return paths
    raise InputError(
        f"No column of {tree.path(file)} names image files that exist. Paths must be absolute, or "
        "start from the file's folder."
    )
