"""What the folders say: which are splits, which are classes, and what speaks against that."""

import collections
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.images import likeness
from pipeline.runtime.text import flag, some
from pipeline.sources import words
from pipeline.sources.evidence import asides
from pipeline.sources.evidence.inventory import Folder, Inventory, stem_of, texts
from pipeline.sources.tree import Unlabelled

_PART_WORDS = (
    words.FILLERS
    | words.GROUPS
    | {
        *"part batch shard chunk fold folder dir disk vol volume day week month run upload export "
        "download archive camera cam site seq sequence".split()
    }
)
_DATE = re.compile(r"(199|20[0-3])\d([-_.]?[01]\d([-_.]?[0-3]\d)?([-_ T].*)?)?")
_CAMERA = re.compile(r"\d{3}[A-Z_]{5}")  # As in DCIM/100CANON.
# Words that say what was done with images, and not what they show.
_STAGES = frozenset(
    "misc extra more new old other others original originals processed resized cropped augmented "
    "cleaned".split()
)
_DUMMIES = words.FILLERS | {*"0 unknown unlabeled unlabelled none dummy".split()}
UNLABELLED = "it has no labels"


@dataclass
class Folders:
    """For each image its split, class and group, and the reason to leave it out, or "".

    `lures` has the folder of those that `asides.set_aside` found. If there is a `doubt`, the classes must not be used. `has_splits` says that they lie in split
    folders, or hold them.
    """

    splits: np.ndarray
    classes: np.ndarray
    groups: np.ndarray
    asides: np.ndarray
    lures: np.ndarray
    doubt: InputError | None = None
    has_splits: bool = False

    @property
    def are_classes(self) -> bool:
        return not self.doubt and len(set(self.classes) - {""}) > 1

    def offer(self, paths: list[str]) -> str:
        """The end of a message: the flag that makes these folders the classes, if they can be."""
        if not self.are_classes:
            return ""
        image = int(np.argmax(self.classes != ""))
        return f" For the folders' names, pass {level_pattern(paths[image].split('/').index(self.classes[image]))}."


def read(inventory: Inventory) -> Folders:
    top, count = Folder.holding(inventory.images), len(inventory.images)
    found = Folders(texts(count), texts(count), texts(count), *asides.set_aside(top, inventory))
    _Reader(inventory, found).read(top)
    return found


def level_pattern(depth: int) -> str:
    """The flag that makes classes of the folders with `depth` others above them."""
    return flag("label_pattern", f"^{'[^/]+/' * depth}([^/]+)/")


def are_parts(names: Iterable[str]) -> bool:
    """Whether names such as `batch_1` or `2024-05-01` only divide a collection."""
    return all(
        _DATE.fullmatch(name)
        or _CAMERA.fullmatch(name)
        or (re.search(r"\d", name) and set(words.words(name)[-1:]) & _PART_WORDS)
        for name in names
    )


class _Reader:
    def __init__(self, inventory: Inventory, found: Folders) -> None:
        self.inventory, self.found = inventory, found

    def read(self, top: Folder) -> None:
        top = self._unwrap(top)
        if splits := self._split_folders(top):
            self._read_splits(top, splits)
        elif sum(_holds_splits(x) for x in top.children.values()) * 2 > len(top.children):
            self._read_splits_in_classes(top)
        else:
            self._read_classes(top)

    def _read_splits(self, top: Folder, splits: dict[str, str]) -> None:
        found = self.found
        found.has_splits = True
        rest = Folder(
            top.path, top.images, {k: x for k, x in top.children.items() if k not in splits}
        )
        if "train" not in splits.values() and rest.children:  # Classes, and a `test` beside them.
            self._read_classes(rest)
        for name in sorted(splits, key=lambda name: list(words.SPLIT_WORDS).index(splits[name])):
            found.splits[top.children[name].below()] = splits[name]
            self._read_classes(top.children[name], is_test=splits[name] == "test")
        for split in words.SPLIT_WORDS:
            self._choose_among([top.children[name] for name in splits if splits[name] == split])
        if "train" in splits.values():
            self._leave_beside(rest, next(top.children[x] for x in splits if splits[x] == "train"))

    def _choose_among(self, folders: list[Folder]) -> None:
        """`train_1` and `train_2` are one split. Beside `train`, `train_augmented` is left out."""
        labelled = [x for x in folders if self.found.classes[x.below()].any()] or folders
        best = min(labelled, key=lambda x: len(words.other_words(x.name)), default=None)
        for folder in folders:
            if best and words.words(folder.name) != words.words(best.name):
                reason = (
                    f"{best.name} is the folder of that split" if folder in labelled else UNLABELLED
                )
                if folder in labelled and words.other_words(best.name):
                    self._doubt(
                        f"{self._where(best)} and {folder.name} are both named like one split. Pass "
                        "the training folder as --data, and the other split as --validation_data."
                    )
                self._leave(folder.below(), reason)

    def _leave_beside(self, rest: Folder, train: Folder) -> None:
        inner = _class_names(train)
        for name, folder in rest.children.items():
            is_alike = len(inner & _class_names(folder)) > max(len(inner) / 2, 1)
            has_validation = set(self.found.splits[self.found.classes != ""]) > {"train"}
            if (is_alike and not has_validation) or (
                not folder.children
                and len(rest.children) > 1
                and rest.count() > 1.5 * train.count()
                and len(set(self.found.splits)) < 3
            ):
                self._doubt(
                    f"{self._where(folder)} lies beside {train.name}, which may be a split or a class. "
                    f"If it is a split, pass {flag('data', self._where(train))}, and "
                    f"{flag('validation_data', self._where(folder))} to validate on {name}. If it "
                    f"is a class, pass {level_pattern(train.path.count('/'))}."
                )
        self._leave(rest.below(), "it lies beside the split folders")

    def _read_splits_in_classes(self, top: Folder) -> None:
        self.found.has_splits = True
        nested = [
            x for x in top.children.values() if any(map(_class_names, _inner(x).children.values()))
        ]
        if nested or are_parts(top.children):
            first = (nested or list(top.children.values()))[0]
            self._doubt(
                f"{self._where(top)} holds several data sets, each with its splits: "
                f"{some(list(top.children))}. Pass one, as in {flag('data', self._where(first))}."
            )
        for name, folder in top.children.items():
            self.found.classes[folder.below()] = name
            for split in _inner(folder).children.values():
                self.found.splits[split.below()] = words.split_of(split.name)
        self._leave(top.images, "they lie beside the class folders")

    def _read_classes(self, top: Folder, is_test: bool = False) -> None:
        top = self._unwrap(top)
        if (inner := self._collection(top)) is not top:
            self._read_classes(inner, is_test)
            return
        names, depth = list(top.children), _depth(top)
        if len(names) == 1 and not self._is_class(names[0], is_test):
            return
        if len(top.images) > top.count() - len(top.images):
            return  # The folders are small ones, among loose images.
        if len(names) > 1 and not is_test:
            self._look_for_doubts(top, names, depth)
        if is_test and are_parts(names) and not set(names) & set(self.found.classes):
            return
        for name, folder in top.children.items():
            self.found.classes[folder.below()] = name
        self._leave(top.images, "they lie beside the class folders")

    def _is_class(self, name: str, is_test: bool) -> bool:
        """Of a split's only folder. Loaders that need a class folder make people add a dummy."""
        if is_test:
            return name != "0" and name in set(self.found.classes)
        return name == "0" or words.key(name) not in _DUMMIES

    def _collection(self, top: Folder) -> Folder:
        """The folder that holds the classes, if `top` only has it beside others, or in parts."""
        children = list(top.children.values())
        nested = [x for x in children if _class_names(x)]
        if len(nested) == 1 and len(children) > 1 and words.key(nested[0].name) in words.FILLERS:
            self._leave(
                sorted(set(top.below()) - set(nested[0].below())),
                f"it lies beside {nested[0].name}",
            )
            return nested[0]
        by_letter = all(
            len(x.name) == 1 and all(y.startswith(x.name) for y in x.children) for x in children
        )
        if not (
            len(children) > 1
            and all(x.children for x in children)
            and (are_parts(top.children) or (by_letter and children[0].name.isalpha()))
        ):
            return top
        merged = Folder(children[0].path)
        for part in children:
            if set(words.words(part.name)) & words.GROUPS:
                self.found.groups[part.below()] = part.name
            _merge(merged, part)
        self._leave(top.images, "they lie beside the class folders")
        return merged

    def _look_for_doubts(self, top: Folder, names: list[str], depth: int) -> None:
        where, children = (
            f"{self._where(top)} has the folders {some(names)}",
            list(top.children.values()),
        )
        as_classes = f"If they are the classes, pass {level_pattern(depth)}."
        inner = [_class_names(x) for x in children]
        uses = collections.Counter(name for own in inner for name in own)
        shared = sorted(name for name, count in uses.items() if count > 1)
        largest = max(children, key=Folder.count)
        if (
            are_parts(names)
            or self._are_shards(children)
            or all(words.words(x) and set(words.other_words(x)) <= _STAGES for x in names)
            or any(words.key(x) in words.CONTAINERS for x in names)
        ):
            self.found.doubt = self.found.doubt or Unlabelled(
                f"{where}, which look like parts of one collection, so the images have no labels. "
                f"Name a table of labels with --labels. {as_classes}"
            )
        elif (
            2 * sum(map(bool, inner)) > len(inner)
            and len(shared) > 1
            and 2 * sum(uses[x] for x in shared) > uses.total()
        ):
            one = children[0]
            self._doubt(
                f"{where}, with the same folders below each: {some(shared)}. For only one of them, "
                f"such as one rendering of the same pictures, pass {flag('data', self._where(one))}. "
                f"To pool them, pass {level_pattern(_depth(_inner(one)))}. {as_classes}"
            )
        elif (
            sum(map(bool, inner)) == 1
            and _class_names(largest)
            and largest.count() > 0.8 * top.count()
        ):
            self._doubt(
                f"{where}, but nearly all images are in the folders below {largest.name}. If those "
                f"are the classes, pass {flag('data', self._where(largest))}. "
                + as_classes.replace("they", "the first")
            )
        elif self._show_the_same(children[0], children[1]):
            self._doubt(
                f"{where}, which hold the same pictures under the same names, like renderings of "
                f"one collection. Name a table of labels with --labels. {as_classes}"
            )

    def _are_shards(self, folders: list[Folder]) -> bool:
        """As in `00012/000120345.jpg` or `ab/ab93f0c1.jpg`."""
        stems = [(x.name, stem_of(self.inventory.images[x.below()[-1]])) for x in folders]
        return all(
            len(name) > 1 and stem.startswith(name) and re.fullmatch(r"[\da-f]{8,}", stem)
            for name, stem in stems
        )

    def _show_the_same(self, first: Folder, second: Folder) -> bool:
        """Classes may number their files alike, so the pixels decide."""
        a, b = (
            {stem_of(self.inventory.images[x]): x for x in own.below()} for own in (first, second)
        )
        if len(shared := sorted(a.keys() & b.keys())) < max(0.9 * len(a), 0.9 * len(b), 3):
            return False
        pairs = zip(
            *(self.inventory.sample([own[x] for x in shared]) for own in (a, b)), strict=True
        )
        return all(
            x is not None
            and y is not None
            and not np.array_equal(x, y)
            and likeness.correlation(likeness.thumbnail(x), likeness.thumbnail(y)) > 0.8
            for x, y in pairs
        )

    def _split_folders(self, top: Folder) -> dict[str, str]:
        """The split of each child that is one. `train` may also be a class, beside `truck`."""
        children = top.children
        named = {name: split for name in children if (split := words.split_of(name))}
        plain = {name: split for name, split in named.items() if not words.other_words(name)}
        nested = {name for name in named if _class_names(children[name])}
        trains = [name for name in named if named[name] == "train"]
        held = [name for name in named if named[name] != "train"]
        if any(
            words.other_words(a) == words.other_words(b) or {a, b} <= nested
            for a in trains
            for b in held
        ):
            is_pair = nested or len(children) <= 2 * len(named) + 4
            return named if is_pair else {}
        if nested & set(trains):  # Among many classes, `freight train` has subfolders too.
            return named if len(children) <= 2 * len(named) + 4 else {}
        if len(named) == len(children) and (nested or len(plain) == len(children) > 1):
            return named
        # A `test` beside classes. `valid` is a class unless it holds the others.
        tests = {x: s for x, s in plain.items() if s == "test" or (s != "train" and x in nested)}
        return tests if len(children) > len(tests) + 1 else {}

    def _unwrap(self, top: Folder) -> Folder:
        """Goes down through folders that hold one other, and at most a few stray pictures."""
        while len(top.children) == 1 and (inner := next(iter(top.children.values()))).children:
            if len(top.images) > inner.count() / 4:
                break
            self._leave(top.images, f"they lie beside {inner.name}")
            top = inner
        return top

    def _leave(self, images: list[int], reason: str) -> None:
        self.found.asides[images], self.found.classes[images] = reason, ""

    def _doubt(self, message: str) -> None:
        self.found.doubt = self.found.doubt or InputError(message)

    def _where(self, folder: Folder) -> str:
        return os.path.normpath(self.inventory.tree.path(folder.path))


def _merge(whole: Folder, part: Folder) -> None:
    whole.images += part.images
    for name, child in part.children.items():
        _merge(whole.children.setdefault(name, Folder(child.path)), child)


def _inner(folder: Folder) -> Folder:
    while (
        len(folder.children) == 1
        and not folder.images
        and (only := next(iter(folder.children.values()))).children
    ):
        folder = only
    return folder


def _class_names(folder: Folder) -> set[str]:
    """The names of the folders in it, if they could be classes."""
    names = _inner(folder).children.keys()
    return set(names) if len(names) > 1 and not are_parts(names) else set()


def _holds_splits(folder: Folder) -> bool:
    names = _inner(folder).children
    found = {words.split_of(name) for name in names if not words.other_words(name)}
    return "train" in found and len(found - {""}) > 1


def _depth(folder: Folder) -> int:
    """How many folders lie above those in this one."""
    return folder.path.count("/") + bool(folder.path)
