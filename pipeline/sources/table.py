"""A CSV file of image paths with labels or numeric targets: one file, or one for each split."""

import os
import re
from collections.abc import Iterator

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.index.dataset import Dataset
from pipeline.sources import columns, labels, spreadsheet
from pipeline.sources.columns import Columns
from pipeline.sources.listing import list_files
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled, split_word

_MISSING = ("", "n/a", "#n/a", "na", "nan", "null", "-")
_IS_VALID = {"true": "val", "1": "val", "false": "train", "0": "train"}  # fast.ai's column.


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    tables = _tables(tree, settings)
    if not tables:
        return None
    splits = tree.by_split(list(tables))
    rows: dict[str, list[tuple[str, str]]] = {"train": [], "validation": [], "test": []}
    for split, names in splits.items():
        if len(names) > 1:
            raise InputError(f"{tree.root} has both {names[0]} and {names[1]}. Pass one as --data.")
        usual = "test" if tree.wants_test and split == "validation" else split
        for own_split, path, label in _rows(tree, tables[names[0]]) if names else ():
            rows[own_split or usual].append((path, label))
    scored = rows["test"] if tree.wants_test else rows["validation"] or rows["test"]
    rows = {"train": rows["train"], "validation": scored}
    first = tables[splits["train"][0]]
    spellings = list(dict.fromkeys(label for found in rows.values() for _, label in found))
    regress, new = _interpret(spellings, first, tree, settings.task)
    listings = {
        split: list_files(tree, ((path, new[label]) for path, label in found), sure=True)
        for split, found in rows.items()
    }
    if regress:
        return labels.join_values(tree.root, listings, settings.task)
    return labels.join(tree.root, listings)


def _tables(tree: Tree, settings: DataSettings) -> dict[str, Columns]:
    """The tables that list labelled images. Any other may be mere notes beside class folders."""
    tables, problems = {}, {}
    for name in tree.find(r"^(?!.*submission).*\.[ct]sv$", depth=0):
        try:
            tables[name] = columns.find(tree, name, settings.target_columns)
        except InputError as error:
            problems[name] = error
    for name, problem in problems.items():
        if not tables or (split_word(name) or "").startswith(("train", "val")):
            raise Unlabelled(str(problem))
    return tables


def _rows(tree: Tree, table: Columns) -> Iterator[tuple[str | None, str, str]]:
    """(split, path, the target cells joined by tabs) for each image."""
    seen: dict[str, str] = {}
    for line, row in spreadsheet.read_rows(tree.path(table.file)):
        where, path, cell = (
            f"{tree.path(table.file)}, line {line}",
            table.paths.of(row),
            table.paths.cell(row),
        )
        if line < table.first_line or row == table.header or _is_remark(row, table, tree):
            continue
        if any(row[len(table.header) :]):
            raise InputError(f"{where}: more cells than columns. Quote a cell that holds a comma.")
        row += [""] * (len(table.header) - len(row))
        split, values = _split(row, table, where), [row[column] for column in table.targets]
        if not cell or any(value.lower() in _MISSING for value in values):
            if split == "test":
                continue
            raise InputError(f"{where}: the {'target' if cell else 'path'} is missing.")
        label = "\t".join(" ".join(value.split()) for value in values)
        if seen.setdefault(path, label) != label:
            raise InputError(f"{where}: {path} is listed as both {seen[path]!r} and {label!r}.")
        yield split, path, label
    for folder in {os.path.dirname(path) for path in seen}:
        tree.watch(folder)


def _is_remark(row: list[str], table: Columns, tree: Tree) -> bool:
    """A note or a row of totals below the data."""
    alone = row[0] and not any(row[1:])
    if not (alone or columns.key(row[0]) in ("total", "sum", "average", "grandtotal")):
        return False
    return not (decode.has_image_name(table.paths.cell(row)) or table.paths.exists(row, tree))


def _split(row: list[str], table: Columns, where: str) -> str | None:
    if table.split is None:
        return None
    cell, is_flag = row[table.split], columns.key(table.header[table.split]) == "isvalid"
    word = _IS_VALID.get(cell.lower()) if is_flag else split_word(cell)
    if not word:
        raise InputError(f"{where}: the split {cell!r} is none of train, val and test.")
    return "train" if word.startswith("train") else "validation" if word[0] == "v" else "test"


def _interpret(
    spellings: list[str], table: Columns, tree: Tree, task: str
) -> tuple[bool, dict[str, str]]:
    """Whether the targets are values to regress, and each one as `labels` takes it."""
    cells = list(dict.fromkeys(cell for label in spellings for cell in label.split("\t")))
    column = table.header[table.targets[0]]
    where = f"{tree.path(table.file)}, column {column}"
    if len(table.targets) > 1 and task == "classification":
        raise InputError(f"{where}: an image has one class, so name one target column.")
    task = "regression" if len(table.targets) > 1 else task
    says_class = columns.key(column) in columns.CLASS_NAMES
    numeric = sum(bool(spreadsheet.decimal_marks(cell)) for cell in cells) / max(len(cells), 1)
    # Unless told otherwise, stray text among numbers is a mistake rather than a class.
    if task != "regression" and (numeric < 1 if task else numeric < (0.75 if says_class else 0.5)):
        _check_names(cells, where, may_be_amounts=not task and not says_class)
        return False, {cell: cell for cell in cells}
    values = spreadsheet.read_numbers(cells, where)
    if task == "regression" or (not task and _are_amounts(set(values.values()), says_class, where)):
        return True, {x: labels.spell_values([values[c] for c in x.split("\t")]) for x in spellings}
    return False, {cell: f"{value:.15g}" for cell, value in values.items()}


def _are_amounts(values: set[float], says_class: bool, where: str) -> bool:
    if any(value % 1 for value in values):
        return True
    low, high = min(values), max(values)
    if low >= 0 and (says_class or (low <= 1 and high - low < len(values))):
        return False
    raise InputError(
        f"{where}: whole numbers from {low:g} to {high:g} may be classes or amounts. "
        "Set --task=classification or --task=regression."
    )


def _check_names(names: list[str], where: str, may_be_amounts: bool) -> None:
    first: dict[str, str] = {}
    for name in names:
        if may_be_amounts and re.fullmatch(r"\D{0,4}\d[\d.,]*[.,]\d+\D{0,5}", name):
            raise InputError(
                f"{where}: {name!r} may be a class or a number with a unit. Remove the unit, or "
                "set --task=classification."
            )
        if first.setdefault(name.casefold(), name) != name and len(name) > 1:  # `a` is not `A`.
            raise InputError(
                f"{where}: the classes {first[name.casefold()]!r} and {name!r} differ only in "
                "case. Spell them alike, or tell them apart in another way."
            )
