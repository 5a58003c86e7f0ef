"""Works out what the columns of a table hold: the split, the group, and the labels."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.errors import InputError
from pipeline.sources import cells, spreadsheet, words
from pipeline.sources.evidence.inventory import objects
from pipeline.sources.evidence.table import Table
from pipeline.sources.words import key

Columns = Mapping[str, np.ndarray]

_SPLIT_NAMES = ("split", "set", "subset", "partition", "usage", "phase")
_NO_LABELS = re.compile(r"|id|index|idx|unnamed\d*|k?fold|key|uuid|url|(note|comment|remark)s?")
# Columns that describe an image, and that nobody is likely to learn from it.
_DESCRIPTIVE = frozenset(
    "width height size bytes format roi bbox box xmin xmax ymin ymax date time datetime timestamp "
    "created url source license licence author photographer owner camera device site location "
    "batch day folder caption text description hash md sha status".split()
)
_LABEL_FILES = frozenset(
    "label labels class classes target targets annotations truth gt solution".split()
)
FEWEST_GROUPS = 5  # With fewer, a column such as `lesion` names kinds, and not cases.


class Choice(NamedTuple):
    """The columns to learn. If there are none, `candidates` are those that might be meant."""

    targets: list[str]
    is_sure: bool = False
    candidates: Sequence[str] = ()


def by_name(
    table: Table, header: list[str], found: list[np.ndarray], without: int
) -> dict[str, np.ndarray]:
    """Without a header, the columns are named 1, 2, 3 and so on, or a lone one after its file."""
    names = header + [str(number + 1) for number in range(len(header), len(found))]
    own = set(words.words(table.name))
    if len(found) == 2 and (not header or header == ["key", "value"]):
        is_split = own & {"split", "partition"} and len(set(found[1 - without])) <= 3
        names[1 - without] = (
            table.name if is_split else "label" if own & {"label", "labels"} else str(2 - without)
        )
    named: dict[str, np.ndarray] = {}
    for place, (name, column) in enumerate(zip(names, found, strict=True)):
        counts_rows = (
            not header
            and place > without
            and len(column) >= 10
            and all(map(str.__eq__, column, map(str, itertools.count(1)), strict=False))
        )
        if place != without and (name or column.any()) and not counts_rows:
            named[f"{name} ({place + 1})" if key(name) in map(key, named) else name] = column
    return named


def take_splits(found: dict[str, np.ndarray], where: Callable[[int], str]) -> np.ndarray | None:
    """Takes the column of splits out of `found`, and returns each row's split."""
    for name, column in found.items():
        own, values = words.words(name), set(column[:5000])
        is_flag = own[:1] == ("is",) and bool(words.splits_in(name))
        is_named = key(name) in _SPLIT_NAMES[:4] or bool({"split", "partition"} & set(own))
        by_words = {value: words.split_of(value) for value in values}
        looks_so = len(values) <= 4 and all(by_words.values()) and not is_label_name(name)
        if is_flag or is_named or (looks_so and (key(name) in _SPLIT_NAMES or len(values) > 1)):
            meanings = _meanings(name, set(column))
            splits = objects([meanings.get(cell) or words.split_of(cell) for cell in column])
            if (unknown := np.flatnonzero(splits == "")).size:
                raise InputError(
                    f"{where(unknown[0])}: the split {column[unknown[0]]!r} is none of train, "
                    "val and test."
                )
            del found[name]
            return splits
    return None


def _meanings(name: str, values: set[str]) -> dict[str, str]:
    """Of a flag such as `is_valid`, whose name says what 1 means, or of the codes 0, 1 and 2."""
    named, marks = words.splits_in(name), cells.marks(values)
    if named and marks and "partition" not in words.words(name):
        other = named[1] if len(named) > 1 else "test" if named[0] == "train" else "train"
        return {value: named[0] if mark else other for value, mark in marks.items()}
    return {"0": "train", "1": "validation", "2": "test"} if "0" in values else {}


def group_column(found: Columns, asked: str) -> str | None:
    """The one that `--group_by` names, or else the coarsest that plainly names a group."""
    if asked:
        return next((name for name in found if key(name) == key(asked)), None)
    counts = {name: len(set(found[name])) for name in found if words.is_group_name(name)}
    plain = [x for x in counts if counts[x] >= FEWEST_GROUPS or key(x) not in words.GROUPS]
    return min(plain, key=counts.__getitem__, default=None)


def is_label_name(name: str) -> bool:
    return key(name) in (*cells.LABEL_NAMES, *cells.OTHER_LABEL_NAMES)


def is_descriptive(name: str) -> bool:
    return bool(_DESCRIPTIVE & set(words.words(name)))


def claims_labels(table: Table) -> bool:
    """Whether a table's name says that it holds the labels."""
    own = set(words.words(table.name))
    return bool(own & _LABEL_FILES or words.split_of(table.name)) and not own & {
        "box",
        "boxes",
        "bbox",
    }


def choose(found: Columns, wanted: Sequence[str], has_header: bool) -> Choice:
    """`wanted` names the target columns, if the user has."""
    by_key = {key(name): name for name in found}
    if wanted:
        has_all = all(key(name) in by_key for name in wanted)
        return Choice([by_key[key(name)] for name in wanted], True) if has_all else Choice([])
    if usual := [by_key[name] for name in cells.LABEL_NAMES if name in by_key]:
        return Choice(usual[:1], True)
    named = [by_key[name] for name in cells.OTHER_LABEL_NAMES if name in by_key]
    if named and all(one_to_one(found[named[0]], found[name]) is not None for name in named[1:]):
        return Choice(named[:1], True)
    candidates = [name for name in found if _may_hold_labels(name, found[name])]
    marked = [name for name in candidates if cells.marks(found[name]) is not None]
    if len(marked) > 1:
        is_all = all(name in marked or is_descriptive(name) for name in candidates)
        if is_all or (mark_rows(found, marked).sum(1) == 1).all():
            return Choice(marked, True)
    if not has_header and len(candidates) > 1:  # In a list, the label comes first.
        numbers = [bool(spreadsheet.decimal_marks(found[name][0])) for name in candidates]
        if all(numbers[1:]) and not (all(numbers) and len(numbers) == 4):  # Four are a box.
            return Choice(candidates[:1])
    if len(candidates) == 1:
        return Choice(candidates)
    return Choice([], candidates=candidates)


def mark_rows(found: Columns, names: Sequence[str]) -> np.ndarray:
    """[rows, columns] of 0 and 1, from columns that `cells.marks` accepts."""
    meanings = [cells.marks(found[name]) or {} for name in names]
    return np.array(
        [[own[x] for x in found[name]] for name, own in zip(names, meanings, strict=True)], np.uint8
    ).T


def one_to_one(first: np.ndarray, second: np.ndarray) -> dict | None:
    """The mapping from the first values to the second, if they divide the rows alike."""
    pairs = set(zip(first.tolist(), second.tolist(), strict=True))
    mapping = dict(pairs)
    return mapping if len(mapping) == len(pairs) == len(set(mapping.values())) else None


def _may_hold_labels(name: str, column: np.ndarray) -> bool:
    if _NO_LABELS.fullmatch(key(name)) or words.is_group_name(name) or not column.any():
        return False
    some = column[:5000].tolist()
    if len(some) < 10 or len(set(some)) < 0.95 * len(some):
        return True
    # Nearly every cell differs. Amounts do that, but so do captions, other files and counters.
    if all(map(str.isdecimal, some)):
        return max(map(int, some)) - min(map(int, some)) >= len(some) and words.words(name)[
            -1:
        ] != ("id",)
    return any("|" in cell for cell in some) or 2 * sum(
        bool(spreadsheet.decimal_marks(x)) for x in some
    ) > len(some)
