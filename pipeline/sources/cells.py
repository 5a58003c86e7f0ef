"""What the text of a label means: a class, several labels, or an amount."""

import collections
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from pipeline.errors import InputError
from pipeline.sources import spreadsheet
from pipeline.sources.listing import Label
from pipeline.sources.words import key

# Names of columns, as `words.key` spells them. The first of them that a table has wins.
CLASS_NAMES = ("label", "labels", "class", "classname", "classid", "category")
LABEL_NAMES = (*CLASS_NAMES, "target")
OTHER_LABEL_NAMES = tuple(
    "classes categories categoryid categoryname labelid labelname finelabel tag tags choice "
    "choices dx diagnosis groundtruth gt cls".split()
)
BLANKS = ("", "n/a", "#n/a", "na", "nan", "null", "-")
_NUMBER = re.compile(r"-?\d{1,18}(\.\d*(e[-+]?\d+)?)?")
_MARKS = {"true": 1, "yes": 1, "x": 1, "false": 0, "no": 0, "": 0}


def interpret(
    cells: Sequence[str], column: str, where: str, task: str, are_whole: bool = False
) -> dict[str, Label]:
    """The label for each distinct cell of a column.

    `are_whole` says that an image's labels stand in rows of their own, so spaces join none.
    """
    if (tags := as_tags(cells, column, where, task, are_whole)) is not None:
        return tags
    says_class = key(column) in CLASS_NAMES + OTHER_LABEL_NAMES
    cells = [cell for cell in cells if cell.lower() not in BLANKS]
    numeric = sum(bool(spreadsheet.decimal_marks(cell)) for cell in cells) / max(len(cells), 1)
    # Unless told otherwise, stray text among numbers is a mistake rather than a class.
    if task != "regression" and (numeric < 1 if task else numeric < (0.75 if says_class else 0.5)):
        names = {cell: " ".join(cell.split()) for cell in cells}
        check_names(dict.fromkeys(names.values()), where, not task and not says_class)
        return dict(names)
    values = spreadsheet.read_numbers(cells, where)
    if task == "regression" or (not task and _are_amounts(set(values.values()), says_class, where)):
        return {cell: (value,) for cell, value in values.items()}
    return {cell: f"{value:.15g}" for cell, value in values.items()}


def as_tags(
    cells: Sequence[str], column: str, where: str, task: str, are_whole: bool
) -> dict[str, Label] | None:
    """`interpret` for cells that join several labels or numbers. It is None for any others."""
    if not (mark := _joining_mark(cells, column, where, task, are_whole)):
        return None
    parts = {cell: _parts(cell, mark) for cell in cells}
    if all(_NUMBER.fullmatch(part) for own in parts.values() for part in own):
        rows = {
            cell: tuple(float(x) if "." in x else int(x) for x in own)
            for cell, own in parts.items()
        }
        meaning = of_numbers(list(set(rows.values())), task, where)
        return {cell: meaning[row] for cell, row in rows.items()}
    if task in ("classification", "regression"):
        return None
    tags = {cell: _tags(cell, mark) for cell in cells}
    check_names(dict.fromkeys(tag for own in tags.values() for tag in own), where)
    return dict(tags)


def marks(cells: Iterable[str]) -> dict[str, int] | None:
    """1 or 0 for each distinct cell, or None if the column holds more than yes and no."""
    found, noes = {}, set()
    for cell in set(cells):
        try:
            value = (
                _MARKS[cell.lower()] if cell.lower() in _MARKS else float(cell.replace(",", "."))
            )
        except ValueError:
            return None
        if value not in (-1, 0, 1):
            return None
        found[cell] = int(value == 1)
        noes |= {value if cell else None} - {1}
    # A blank or -1 means "no" only where nothing else does. Beside 0, it means "unknown".
    return found if len(noes) <= 1 else None


def of_marks(rows: np.ndarray, names: Sequence[str], where: str, task: str) -> list[Label]:
    """The label for each row of 0 and 1, which is a class if every row has a single 1."""
    is_one_hot = len(names) > 1 and (rows.sum(1) == 1).all()
    if task == "classification" and not is_one_hot:
        raise not_one_class(where)
    distinct, row_of = np.unique(np.packbits(rows.astype(bool), 1), axis=0, return_inverse=True)
    tags = [tuple(names[n] for n in np.unpackbits(row).nonzero()[0].tolist()) for row in distinct]
    found: list[Label] = [x[0] for x in tags] if is_one_hot and task != "multilabel" else [*tags]
    return [found[row] for row in row_of.tolist()]


def of_numbers(
    found: list[tuple], task: str, where: str, classes: Sequence[str] = ()
) -> dict[tuple, Label]:
    """The label for each list of numbers: 0 and 1 for each class, indices, or amounts."""
    widths, items = set(map(len, found)), [item for field in found for item in field]
    width = min(widths, default=0)
    are_marks = (
        len(widths) == 1 and width > 1 and len(classes) in (0, width) and set(items) <= {0, 1}
    )
    if are_marks and task != "regression":
        names = list(map(str, range(width)))
        return dict(zip(found, of_marks(np.array(found), names, where, task), strict=True))
    has_floats = any(isinstance(item, float) for item in items)
    if task == "regression" or (has_floats and not task):
        return {field: tuple(map(float, field)) for field in found}
    if widths - {1} and task == "classification":
        raise not_one_class(where)
    if (
        not task
        and len(widths) == 1
        and width > 1
        and not classes
        and any(len(set(x)) < width for x in found)
    ):
        raise InputError(
            f"{where} has rows of whole numbers, which may be labels or amounts. Set "
            "--task=multilabel or --task=regression."
        )
    spelled = {field: tuple(f"{item:.15g}" for item in field) for field in found}
    several = task == "multilabel" or widths != {1}
    return {field: names if several else names[0] for field, names in spelled.items()}


def not_one_class(where: str) -> InputError:
    return InputError(f"{where}: some images have several labels, or none. Set --task=multilabel.")


def check_names(names: Iterable[str], where: str, may_be_amounts: bool = False) -> None:
    """Refuses names that are probably one class, typed in two ways."""
    first: dict[str, str] = {}
    for name in names:
        if may_be_amounts and re.fullmatch(r"\D{0,4}\d[\d.,]*[.,]\d+\D{0,5}", name):
            raise InputError(
                f"{where}: {name!r} may be a class or a number with a unit. Remove the unit, or "
                "set --task=classification."
            )
        plain = re.sub(r"[.\u3002](?!\d)", "", unicodedata.normalize("NFKC", name)).strip() or name
        other = first.setdefault(plain.casefold() if len(plain) > 1 else plain, name)  # a is not A.
        if unicodedata.normalize("NFC", other) != unicodedata.normalize("NFC", name):
            raise InputError(
                f"{where}: the classes {other!r} and {name!r} differ only in case, in full stops "
                "or in the width of letters. Spell them alike, or tell them apart in another way."
            )


def _parts(cell: str, mark: str) -> list[str]:
    parts = () if cell.lower() in BLANKS else re.split(mark, re.sub(r"^\[|\]$", "", cell))
    return list(filter(None, (" ".join(part.split()).strip("'\"") for part in parts)))


def _tags(cell: str, mark: str) -> tuple[str, ...]:
    return tuple(sorted(set(_parts(cell, mark))))


def _joining_mark(cells: Sequence[str], column: str, where: str, task: str, are_whole: bool) -> str:
    """A pattern for what joins several labels in a cell, or "" if each cell is one label."""
    if any("|" in cell or ";" in cell for cell in cells):
        return "[|;]"
    # As pandas saves a list.
    if any(cells) and all(cell[:1] + cell[-1:] in ("[]", "") for cell in cells):
        return r"[,\s]" if all(re.fullmatch(r"[][\d,.\s-]*", cell) for cell in cells) else ","
    if task in ("classification", "regression"):
        return ""
    has_commas = any("," in cell for cell in cells)
    mark, marks_name = (",", "commas") if has_commas else (r"\s", "spaces")
    if all(re.fullmatch(r"[\d,\s]*", cell) for cell in cells):
        if any(cell.count(",") > 1 and not spreadsheet.decimal_marks(cell) for cell in cells):
            return r"[,\s]"
        if any(re.search(r"\d\s+(?!\d{3}\b)\d", cell) for cell in cells):  # Not thousands.
            return r"[,\s]"
    if not task and all(spreadsheet.decimal_marks(cell) for cell in cells if cell):
        return ""
    evidence = _evidence_of_tags(
        [_tags(cell, mark) for cell in cells], key(column) in ("tag", "tags")
    )
    if task:
        return mark if evidence == "strong" or not are_whole else "[|;]"
    if evidence == "some":
        example = max(cells, key=lambda cell: len(_tags(cell, mark)))
        raise InputError(
            f"{where}: {example!r} may be one class, or several labels joined by {marks_name}. "
            "Set --task=classification or --task=multilabel."
        )
    return mark if evidence else ""


def _evidence_of_tags(cells: list[tuple[str, ...]], named_tags: bool) -> str:
    """strong, some or "". Tags come and go freely, while the words of a name stay together."""
    known, longer = set(cells), [cell for cell in cells if len(cell) > 1]
    uses = collections.Counter(tag for cell in known for tag in cell)
    if not any(uses[tag] > 1 for cell in longer for tag in cell):
        return "some" if longer and named_tags else ""
    # Cells that are another cell with a word more, or hold a word that stands alone too.
    grown = sum(
        any(cell[:n] + cell[n + 1 :] in known or (tag,) in known for n, tag in enumerate(cell))
        for cell in longer
    )
    if named_tags or (grown >= len(longer) / 2 and len(known) > len(uses)):
        return "strong"
    is_varied = len(known) >= len(uses) and min(uses.values()) > 1
    return "some" if grown >= len(longer) / 4 or is_varied else ""


def _are_amounts(values: set[float], says_class: bool, where: str) -> bool:
    if any(value % 1 for value in values):
        return True
    low, high = min(values, default=0), max(values, default=0)
    if low >= 0 and (says_class or (low <= 1 and high - low < len(values))):
        return False
    raise InputError(
        f"{where}: whole numbers from {low:g} to {high:g} may be classes or amounts. "
        "Set --task=classification or --task=regression."
    )
