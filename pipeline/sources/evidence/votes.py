"""Decides which sheets hold the labels, and whether they outweigh the folders."""

import re
from dataclasses import dataclass, replace

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.text import flag, some
from pipeline.sources import cells, words
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.columns import Choice, one_to_one
from pipeline.sources.evidence.finder import as_path
from pipeline.sources.evidence.folders import Folders
from pipeline.sources.evidence.inventory import Inventory, objects, suffix_of, texts
from pipeline.sources.evidence.sheets import Sheet
from pipeline.sources.evidence.table import SIDECARS
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree

_BOXED = re.compile(r"(\S+)( [\d.]+){4}( .*)?")


@dataclass(frozen=True)
class Vote:
    """A sheet, its label columns, and for each row their text, joined by tabs."""

    sheet: Sheet
    targets: list[str]
    labels: np.ndarray

    def __str__(self) -> str:
        names = list(dict.fromkeys(map(str, self.sheet.tables)))
        columns = f"column{'s' * (len(self.targets) > 1)} {some(self.targets)}"
        return f"{some(names)} ({columns})" if self.sheet.has_header else some(names)

    @property
    def file(self) -> str:
        return self.sheet.tables[0].file

    def flag(self, tree: Tree) -> str:
        """The one that chooses these labels."""
        if self.file == SIDECARS:
            return flag("target_columns", ",".join(self.targets))
        return flag("labels", tree.path(self.file))

    def take(self, rows: np.ndarray) -> Vote:
        return replace(self, sheet=self.sheet.take(rows), labels=self.labels[rows])


class Count:
    """`named` is the table that the user has named, if any."""

    def __init__(
        self, inventory: Inventory, folders: Folders, settings: DataSettings, named: str
    ) -> None:
        self.inventory, self.folders = inventory, folders
        self.settings, self.named = settings, named
        self.tree = inventory.tree
        self.are_classes, self.class_names = folders.are_classes, set(folders.classes) - {""}

    def votes(self, sheets: list[Sheet]) -> list[Vote]:
        """No two of them have the same image. Raises InputError where the user must choose."""
        wanted = self.settings.target_columns
        choices = [(sheet, self._choose(sheet)) for sheet in sheets]
        if wanted and not any(choice.targets for _, choice in choices):
            has = (
                "; ".join(self._columns(sheet) for sheet in sheets)
                or "No table is about these images"
            )
            raise InputError(f"{has}, but --target_columns needs {' and '.join(wanted)}.")
        choices.sort(key=lambda x: (not x[1].is_sure, -len(x[0].found), len(x[0])))
        covered = np.zeros(len(self.inventory.images), bool)
        votes: list[Vote] = []
        for sheet, choice in choices:
            is_side_issue = votes and (covered[sheet.found].all() or (sheet.splits == "test").all())
            if not (choice.is_sure or self.named) and (
                is_side_issue or self._is_notes(sheet, choice)
            ):
                continue
            if votes and _repeats_features(choice, votes[0]):
                continue
            if choice.candidates:
                raise self._ask_for_columns(sheet, choice)
            if choice.targets:
                vote = Vote(sheet, choice.targets, self._labels(sheet, choice.targets))
                self._check_against_folders(vote, choice.is_sure)
                vote = self._beside(vote, votes)
                votes += [vote] * bool(len(vote.sheet.found) or not votes)
                covered[vote.sheet.found] = True
        return votes

    def as_folders(self, vote: Vote) -> dict[str, str] | None:
        """The class folder that each label stands for, if the labels just repeat the folders."""
        labels, classes = self._beside_folders(vote)
        return one_to_one(labels, classes) if self.are_classes and len(labels) else None

    def is_own_listing(self, vote: Vote) -> bool:
        """A CSV file at the top that spells out its paths is how its author means the data."""
        sheet = vote.sheet
        row = int(np.argmax(sheet.images >= 0))
        path, name = (
            self.tree.path(self.inventory.images[sheet.images[row]]),
            as_path(sheet.names[row]),
        )
        is_spelled_out = "/" in name and path.rpartition("/")[0].endswith(
            name.rpartition("/")[0].lstrip("./")
        )
        is_at_top = "/" not in vote.file and suffix_of(vote.file) in (".csv", ".tsv")
        trains = not set(sheet.splits) <= {"validation", "test"}
        return is_at_top and is_spelled_out and trains and not self.folders.has_splits

    def _choose(self, sheet: Sheet) -> Choice:
        choice = columns.choose(sheet.cells, self.settings.target_columns, sheet.has_header)
        if choice.is_sure or self.settings.target_columns:
            return choice
        for name in (*choice.targets, *choice.candidates, *sheet.cells) if self.are_classes else ():
            vote = Vote(sheet, [name], self._labels(sheet, [name]))
            repeats_folders = (
                len(self.as_folders(vote) or ()) > 1 or set(vote.labels) <= self.class_names
            )
            if repeats_folders and not columns.is_descriptive(name):
                return Choice([name], True)
        if not (
            choice.targets or choice.candidates or self.are_classes
        ):  # A person may be a class.
            return Choice([], candidates=list(filter(words.is_group_name, sheet.cells)))
        return choice._replace(
            is_sure=bool(choice.targets) and columns.claims_labels(sheet.tables[0])
        )

    def _labels(self, sheet: Sheet, targets: list[str]) -> np.ndarray:
        if len(targets) > 1:
            return objects(
                list(map("\t".join, zip(*(sheet.cells[name] for name in targets), strict=True)))
            )
        column = sheet.cells[targets[0]]
        # The name of a class folder may be followed by the corners of its boxes.
        boxed = {cell: _BOXED.fullmatch(cell) for cell in set(column)} if self.are_classes else {}
        first = {cell: found[1] for cell, found in boxed.items() if found}
        if len(first) == len(boxed) and not self.class_names.isdisjoint(first.values()):
            return objects([first[cell] for cell in column])
        return column

    def _beside_folders(self, vote: Vote) -> tuple[np.ndarray, np.ndarray]:
        """The labels and the class folders of the rows that have both."""
        images = vote.sheet.images
        classes = np.where(images >= 0, self.folders.classes[images], "")
        both = (classes != "") & (vote.labels != "")
        return vote.labels[both], classes[both]

    def _is_notes(self, sheet: Sheet, choice: Choice) -> bool:
        """Whether a sheet only describes images that class folders have labelled."""
        if not (self.are_classes and self.folders.classes[sheet.found].all()):
            return False
        is_descriptive = all(map(columns.is_descriptive, (*choice.targets, *choice.candidates)))
        claims = columns.claims_labels(sheet.tables[0])
        return is_descriptive or (
            not claims
            and (
                self.folders.has_splits or not sheet.has_header or sheet.tables[0].file == SIDECARS
            )
        )

    def _check_against_folders(self, vote: Vote, is_sure: bool) -> None:
        labels, classes = self._beside_folders(vote)
        if self.named or self.settings.target_columns or not (self.are_classes and len(labels)):
            return
        may_be_stale = not self.class_names.isdisjoint(labels) and not self.is_own_listing(vote)
        is_amount = self.is_own_listing(vote) and self.settings.task == "regression"
        if (may_be_stale or not (is_sure or is_amount)) and one_to_one(labels, classes) is None:
            raise InputError(
                f"{vote} and the folders in {self.tree.root} give different labels. For "
                f"the table's, pass {vote.flag(self.tree)}."
                + self.folders.offer(self.inventory.images)
            )

    def _beside(self, vote: Vote, earlier: list[Vote]) -> Vote:
        """What a vote adds to the earlier ones, in their spelling."""
        for other in earlier:
            theirs = texts(len(self.inventory.images) + 2)  # The last two are for images not found.
            theirs[other.sheet.found] = other.labels[other.sheet.images >= 0]
            both = (theirs[vote.sheet.images] != "") & (vote.labels != "")
            spelling = one_to_one(vote.labels[both], theirs[vote.sheet.images[both]])
            if spelling is None or (len(vote.targets) != len(other.targets) and not both.any()):
                raise InputError(
                    f"{other} and {vote} in {self.tree.root} give different labels. "
                    f"Pass {other.flag(self.tree)} or {vote.flag(self.tree)}."
                )
            if both.any():
                vote = vote.take(~both & (vote.sheet.images >= 0))
                vote = replace(vote, labels=objects([spelling.get(x, x) for x in vote.labels]))
        return vote

    def _ask_for_columns(self, sheet: Sheet, choice: Choice) -> InputError:
        marked = [x for x in choice.candidates if cells.marks(sheet.cells[x]) is not None]
        example = (
            ",".join(marked)
            if len(marked) > 1
            else min(choice.candidates, key=columns.is_descriptive)
        )
        folders = self.folders.offer(self.inventory.images)
        return InputError(
            f"{self._columns(sheet)}. Name those to learn with --target_columns=NAME[,NAME...], "
            f"as in {flag('target_columns', example)}.{folders}"
        )

    def _columns(self, sheet: Sheet) -> str:
        table = sheet.tables[0]
        name = "Each of " + SIDECARS if table.file == SIDECARS else self.tree.path(str(table))
        return f"{name} has the columns {some(list(sheet.cells), 50) or 'of the images alone'}"


def _repeats_features(choice: Choice, first: Vote) -> bool:
    """Whether a table has only the columns that the first has beside its labels."""
    others = first.sheet.cells.keys() - set(first.targets)
    return first.sheet.has_header and {*choice.targets, *choice.candidates} <= others
