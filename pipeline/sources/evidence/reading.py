"""Weighs the evidence, and gives every image a label and a split, or a reason to be left out."""

from dataclasses import dataclass, field

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Unused
from pipeline.runtime.text import counted, flag, some
from pipeline.sources import words
from pipeline.sources.evidence import accounts, folders, names, splits, survey, targets
from pipeline.sources.evidence.columns import one_to_one
from pipeline.sources.evidence.finder import UNCLEAR
from pipeline.sources.evidence.inventory import Inventory, objects
from pipeline.sources.evidence.sheets import Sheet
from pipeline.sources.evidence.survey import Tables
from pipeline.sources.evidence.targets import Rows
from pipeline.sources.evidence.votes import Count, Vote
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Unlabelled

MOST_UNLISTED = 0.2  # The share of the images that a table may leave out, unless it was asked for.


@dataclass
class Result:
    """The rows of both splits, each image's group, any declared classes, and words for the user."""

    train: Rows
    validation: Rows
    groups: np.ndarray
    classes: tuple[str, ...]
    layout: str
    grouped_by: str
    unused: list[Unused] = field(default_factory=list)


def decide(inventory: Inventory, settings: DataSettings, named: str = "") -> Result | None:
    """None if there are no images. `named` is the table that the user has named, if any."""
    needs_tables = not settings.label_pattern or settings.group_by
    opened = survey.open_all(inventory, named) if needs_tables else Tables()
    if not inventory.images:
        accounts.refuse_without_images(inventory, opened, named)
        return None
    return _Decision(inventory, settings, named, opened).result()


class _Decision:
    def __init__(
        self, inventory: Inventory, settings: DataSettings, named: str, opened: Tables
    ) -> None:
        self.inventory, self.settings, self.named = inventory, settings, named
        self.paths, self.root = inventory.images, inventory.tree.root
        self.folders = folders.read(inventory)
        self.tables = survey.sort(opened, inventory, self.folders, settings, named)
        if fault := self.tables.fault(named):  # A table that cannot be used never gives way.
            raise InputError(f"{fault}{self.folders.offer(self.paths)}")
        self.reasons = self.folders.asides.copy()  # Why each image is left out, should it be.
        self.sources: list[str] = []  # Where the labels come from.
        self.classes: tuple[str, ...] = ()

    def result(self) -> Result:
        votes: list[Vote] = []
        lists = self.tables.sheets
        if self.settings.label_pattern:
            rows, lists = self._by_pattern(), []
        else:
            count = Count(self.inventory, self.folders, self.settings, self.named)
            votes = count.votes(self._named_sheets() or lists)
            rows = self._by_votes(votes, count) if votes else self._by_folders()
        of_image, by_lists = splits.of_images(
            lists, self._named_sheets(), votes, self.folders, self.inventory.tree
        )
        rows = self._with_other_splits(rows)
        if self.folders.are_classes and self.folders.has_splits:  # They give the order too.
            rows = rows.take(np.argsort(rows.images, kind="stable"))
        self._refuse_unlabelled(rows, of_image, votes)
        train, validation = splits.divide(rows, of_image, self.reasons, self.inventory.tree)
        groups, grouped_by = splits.groups(
            self.tables.sheets, votes, self.folders, self.settings.group_by
        )
        unused = accounts.unused(self.inventory, self.reasons, self.tables, bool(votes))
        layout = self._layout(by_lists, bool(len(validation)))
        return Result(train, validation, groups, self.classes, layout, grouped_by, unused)

    def _named_sheets(self) -> list[Sheet]:
        """That of `--labels`, with those that are named like it but for the split."""
        if not self.named:
            return []
        family = words.without_split(self.named)
        found = []
        for sheet in self.tables.sheets:
            if any(words.without_split(table.file) == family for table in sheet.tables):
                found.append(sheet)
        if not found:
            raise accounts.names_no_images(self.inventory, self.named)
        return found

    def _by_pattern(self) -> Rows:
        pattern, found = self.settings.label_pattern, self.folders
        labels = names.by_pattern(self.paths, pattern)
        if not labels.any():
            raise InputError(
                f"--label_pattern is found in no image's path, such as {self.paths[0]}."
            )
        # A folder that the pattern names is a class, also if it looks like a split or like masks.
        for label in set(labels) - {""}:
            if split := words.split_of(label):
                others = set(labels[found.splits == split])
                found.splits[(labels == label) & (others == {label})] = ""
        set_aside = objects([path.rpartition("/")[2] or path for path in found.aside_folders])
        is_named = (set_aside == "") | (set_aside == labels)
        self.reasons[(labels != "") & is_named] = ""
        self.reasons[(labels == "") & (self.reasons == "")] = "--label_pattern is not found in it"
        self.sources.append("the images' paths, by --label_pattern")
        images = np.flatnonzero(self.reasons == "")
        are_folders = all(f"/{labels[x]}/" in f"/{self.paths[x]}" for x in images.tolist())
        if are_folders and not self.settings.task:
            return Rows.of(images, labels[images])
        return targets.of_text(images, labels[images], "--label_pattern", self.settings.task)

    def _by_folders(self) -> Rows:
        """Or, where those are no classes, by the files' names."""
        found = self.folders
        if found.doubt and not isinstance(found.doubt, Unlabelled):
            raise found.doubt
        if not found.are_classes and (rows := self._by_names()):
            return rows
        if found.doubt:
            raise accounts.no_labels(self.inventory, self.tables, str(found.doubt))
        if not (found.has_splits or self.named):
            accounts.refuse_stray_labels(self.inventory, self.tables, found.offer(self.paths))
        accounts.refuse_lost_classes(self.inventory, found.classes)
        images = np.flatnonzero(found.classes != "")
        self.sources += ["the folders' names"] * bool(len(images))
        return Rows.of(images, found.classes[images])

    def _by_names(self) -> Rows | None:
        is_open = self.reasons == ""
        images = np.flatnonzero(is_open & (self.folders.splits != "test"))
        labels = names.before_the_number([self.paths[x] for x in images])
        if not names.may_be_classes(labels) or accounts.unread_labels(self.inventory):
            return None
        if one_to_one(labels, objects([self.paths[x].rpartition("/")[0] for x in images])):
            return None  # They say no more than the folders, which are in doubt.
        tests = np.flatnonzero(is_open & (self.folders.splits == "test"))
        of_tests = names.before_the_number([self.paths[x] for x in tests])
        if set(of_tests) <= set(labels):
            images, labels = np.concatenate([images, tests]), np.concatenate([labels, of_tests])
        self.sources.append("the files' names, before their numbers")
        return targets.of_text(images, labels, f"The names in {self.root}", "classification")

    def _by_votes(self, votes: list[Vote], count: Count) -> Rows:
        for vote in votes:
            if (unclear := np.flatnonzero(vote.sheet.images == UNCLEAR)).size:
                raise InputError(
                    f"{vote.sheet.where(unclear[0])}: several images in {self.root} are called "
                    f"{vote.sheet.names[unclear[0]]!r}. Give their folders in the table, or pass "
                    f"one folder as --data, with {vote.flag(self.inventory.tree)}."
                )
        spellings = [count.as_folders(vote) for vote in votes]
        has_folders = [self.folders.classes[vote.sheet.found].any() for vote in votes]
        agree = all(x is not None for x, has in zip(spellings, has_folders, strict=True) if has)
        is_listing = (
            self.named
            or self.settings.task == "regression"
            or any(map(count.is_own_listing, votes))
        )
        if count.are_classes and agree and any(has_folders) and not is_listing:
            return self._by_folders_and(
                votes, {k: v for x in spellings for k, v in (x or {}).items()}
            )
        self.sources += map(str, votes)
        test_images = self.folders.splits == "test"
        rows, self.classes = targets.of_votes(votes, test_images, self.settings.task, self.root)
        rows, source = targets.with_names(
            rows, votes, self.paths, self.tables.rest, count.as_folders(votes[0])
        )
        self.sources[-1] += f", with the names from {source}" * bool(source)
        return rows

    def _by_folders_and(self, votes: list[Vote], spelling: dict[str, str]) -> Rows:
        """The tables repeat the class folders, and may label images that lie in none."""
        parts = [self._by_folders()]
        for vote in votes:
            images = vote.sheet.images
            more = vote.take(
                (images >= 0) & (self.folders.classes[images] == "") & (vote.labels != "")
            )
            if len(more.sheet) and not self.reasons[more.sheet.images].all():
                parts.append(
                    Rows.of(more.sheet.images, objects([spelling.get(x, x) for x in more.labels]))
                )
                self.sources.append(str(vote))
        return Rows.together(parts)

    def _with_other_splits(self, rows: Rows) -> Rows:
        """A split without any label yet gets them from its folders, or by ImageNet's numbers."""
        has_label, found = rows.covers(len(self.paths)), self.folders
        for split in () if self.settings.label_pattern else (*words.SPLIT_WORDS, ""):
            images = np.flatnonzero((found.splits == split) & (self.reasons == ""))
            if has_label[images].any() or not len(images):
                continue
            labels, source = found.classes[images], "the folders' names"
            fit = split == "train" or (split and set(labels) <= set(rows.labels))
            if not (fit and labels.all() and found.are_classes):
                labels = names.by_imagenet_number([self.paths[x] for x in images])
                source = "ImageNet's list of validation labels"
            if labels.all():
                rows = Rows.together([rows, Rows.of(images, labels)])
                self.sources.append(source)
        return rows

    def _refuse_unlabelled(self, rows: Rows, of_image: np.ndarray, votes: list[Vote]) -> None:
        is_open = ~rows.covers(len(self.paths)) & (self.reasons == "")
        is_asked = of_image == "test"
        for sheet in self.tables.guesses:
            is_asked[sheet.found] = True
        self.reasons[is_open & is_asked] = "it is a test split without labels"
        unlabelled = np.flatnonzero(is_open & ~is_asked)
        if not len(rows) or (len(unlabelled) and not votes):
            first = self.paths[unlabelled[0] if len(unlabelled) else 0]
            problem = f"{self.inventory.tree.path(first)} has no label."
            if len(rows):
                train = self.paths[rows.images[0]].rpartition(f"/{rows.labels[0]}/")[0]
                without = flag("data", self.inventory.tree.path(train))
                problem += f" To train without its folder, pass {without}."
            raise accounts.no_labels(self.inventory, self.tables, problem)
        is_chosen = self.named or (self.settings.target_columns and self.inventory.sidecars)
        listers = some([str(vote.sheet.tables[0]) for vote in votes])
        self.reasons[unlabelled] = f"there is no label for it in {listers}"
        if len(unlabelled) > MOST_UNLISTED * (len(rows) + len(unlabelled)) and not is_chosen:
            only, other = votes[0].flag(self.inventory.tree), self.folders.offer(self.paths)
            raise InputError(
                f"{counted(len(unlabelled), 'image')} in {self.root}, such as "
                f"{self.paths[unlabelled[0]]}, have no label in {listers}, which labels "
                f"{len(rows):,}. To train on only those, pass {only}.{other}"
            )

    def _layout(self, by_lists: str, has_validation: bool) -> str:
        how = f", and splits from {by_lists or 'the folders'}" if has_validation else ""
        layout = f"Image files, with labels from {' and '.join(dict.fromkeys(self.sources))}{how}."
        for table in (table for sheet in self.tables.sheets for table in sheet.tables):
            if not table.encoding.startswith("utf"):
                return (
                    f"{layout} {table.file} is not UTF-8, and was read as {table.encoding}: if its "
                    "names look wrong, save it as 'CSV UTF-8'."
                )
        return layout
