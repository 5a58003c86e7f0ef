"""Opens the tables near the images, and sorts them into sheets and the rest."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.sources import words
from pipeline.sources.evidence import columns, joins, sheets, table
from pipeline.sources.evidence.folders import Folders
from pipeline.sources.evidence.inventory import Folder, Inventory, spread, suffix_of
from pipeline.sources.evidence.sheets import Sheet
from pipeline.sources.evidence.table import Table
from pipeline.sources.settings import DataSettings

_GUESSES = frozenset("submission submissions predictions prediction preds guesses mistakes".split())


@dataclass
class Tables:
    """`guesses` are a model's answers, or a form for them. `rest` are not about the images.

    `faults` has the error of each file that may be about them, but cannot be used.
    """

    sheets: list[Sheet] = field(default_factory=list)
    guesses: list[Sheet] = field(default_factory=list)
    rest: list[Table] = field(default_factory=list)
    faults: dict[str, InputError] = field(default_factory=dict)

    def fault(self, named: str) -> InputError | None:
        """The first that matters. If the user has `named` a table, only its family does."""
        family = words.without_split(named)
        own = (x for file, x in self.faults.items() if family in ("", words.without_split(file)))
        return next(own, None)


def open_all(inventory: Inventory, named: str) -> Tables:
    """All as `rest`. It adds to the inventory the images that they list elsewhere."""
    found = Tables()
    for file in inventory.tables:
        if suffix_of(file) != ".parquet" or inventory.images or file == named:
            try:
                found.rest += [x for x in table.open_tables(inventory.tree, file) if x.head]
            except InputError as error:
                if file == named or _may_hold_labels(file, inventory.tree.head(file, 2**16)):
                    found.faults[file] = error
    known = set(inventory.images) if found.rest else set()
    for opened in found.rest:
        if (column := _column_from_elsewhere(opened, inventory, known)) is not None:
            paths = (_written(opened, row[column]) for row in opened.rows() if column < len(row))
            new = [x for x in dict.fromkeys(paths) if _is_elsewhere(x, inventory, known)]
            inventory.images += new
            known.update(new)
            for folder in {os.path.dirname(path) for path in new}:
                inventory.tree.watch(folder)
    return found


def _may_hold_labels(path: str, head: bytes) -> bool:
    """Text and JSON files may be mere notes or logs."""
    start = head.replace(b"\0", b"").lower()
    return (
        suffix_of(path) not in (".txt", ".json", ".jsonl")
        or bool({"labels", "metadata", "train"} & set(words.words(os.path.basename(path))))
        or any(suffix.encode() in start for suffix in decode.SUFFIXES)
    )


def _written(opened: Table, cell: str) -> str:
    return os.path.normpath(os.path.join(os.path.dirname(opened.file), cell.replace("\\", "/")))


def _is_elsewhere(path: str, inventory: Inventory, known: set[str]) -> bool:
    full = inventory.tree.path(path)
    return (
        os.path.relpath(full, inventory.tree.root) not in known
        and path not in known
        and inventory.tree.is_file(path)
    )


def _column_from_elsewhere(opened: Table, inventory: Inventory, known: set[str]) -> int | None:
    """That of paths which exist as they are written, but which the inventory lacks."""
    for _, row in opened.head[:30]:
        for column, cell in enumerate(row):
            if (
                ("/" in cell or decode.has_image_name(cell))
                and len(cell) < 4096
                and "\0" not in cell
            ):
                path = _written(opened, cell)
                if _is_elsewhere(path, inventory, known) and inventory.tree.is_image(path):
                    return column
    return None


def sort(
    found: Tables, inventory: Inventory, folders: Folders, settings: DataSettings, named: str
) -> Tables:
    """Moves what it can out of `found.rest`.

    A column of mere numbers is first tried as a key, and only then as the images' names.
    """
    is_sought = not settings.label_pattern or settings.group_by
    opened = (_of_sidecars(inventory, folders, settings) if is_sought else []) + found.rest
    if not opened:
        return found
    reader = sheets.Reader(inventory, folders.splits, folders.asides != "")
    image_columns = {id(x): reader.image_column(x) for x in opened}
    top = Folder.holding(inventory.images) if None in image_columns.values() else None
    for unmistakable in (True, False):
        read, waiting = [], []
        for own in opened:
            column = image_columns[id(own)]
            sheet = None
            try:
                if column and column[1] == unmistakable:
                    sheet = reader.read(own, *column)
                elif top and not column and not unmistakable:
                    sheet = reader.read_by_folder(own, top, folders.are_classes)
            except InputError as error:
                found.faults[own.file] = error
                continue
            if not sheet:
                waiting.append(own)
            elif own.file != named and _is_guesses(sheet):
                found.guesses.append(sheet)
            else:
                read.append(sheet)
        # Each split may number its rows anew, so its own tables are joined first.
        waiting = _join_all(read, waiting, _belongs_to)
        found.sheets += sheets.together(read, len(inventory.images))
        opened = _join_all(
            found.sheets, waiting, lambda table, sheet: not words.split_of(table.name)
        )
    found.rest = opened
    return found


def _join_all(
    found: list[Sheet], others: list[Table], may_join: Callable[[Table, Sheet], bool]
) -> list[Table]:
    """Joins what it can of `others` to the sheets, in place, and returns the rest."""
    for other in others:
        for place, sheet in enumerate(found):
            if may_join(other, sheet) and (joined := joins.join(sheet, other)):
                found[place] = joined
                return _join_all(found, [x for x in others if x is not other], may_join)
    return others


def _belongs_to(other: Table, sheet: Sheet) -> bool:
    own, split = sheet.tables[0], words.split_of(other.file)
    return other.file == own.file or (bool(split) and split == words.split_of(own.file))


def _is_guesses(sheet: Sheet) -> bool:
    is_scored = {"index", "label", "probability"} <= sheet.cells.keys()  # From `trainer.predict`.
    return is_scored or bool(_GUESSES & set(words.words(sheet.tables[0].name)))


def _of_sidecars(inventory: Inventory, folders: Folders, settings: DataSettings) -> list[Table]:
    """Cameras and photo libraries write such files too, so a few are looked at first."""
    files = inventory.sidecars or inventory.texts
    if not files:
        return []
    few = table.of_sidecars(inventory, {x: files[x] for x in spread(list(files), 50)})
    wanted = set(map(words.key, (*settings.target_columns, settings.group_by))) - {""}
    is_of_use = not folders.are_classes or any(
        columns.is_label_name(x) or words.is_group_name(x) or words.key(x) in wanted
        for x in few.header
    )
    if not inventory.sidecars:  # Text files may hold captions or boxes, which are longer.
        texts = {row[1] for _, row in few.head}
        is_of_use = 1 < len(texts) <= len(few.head) / 2 and max(len(x.split()) for x in texts) < 4
    return [table.of_sidecars(inventory, files)] if is_of_use else []
