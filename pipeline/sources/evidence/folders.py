"""What the folders say: which are splits, which are classes, and which are neither."""

from dataclasses import dataclass

import numpy as np

from pipeline.errors import InputError
from pipeline.runtime.text import flag, some
from pipeline.sources import words
from pipeline.sources.evidence import asides
from pipeline.sources.evidence.doubts import about_children, are_parts, class_names, level_pattern
from pipeline.sources.evidence.inventory import Folder, Inventory, texts

_DUMMIES = words.FILLERS | {*"0 unknown unlabeled unlabelled none dummy".split()}
UNLABELLED = "it has no labels"


@dataclass
class Folders:
    """For each image its split, class and group, and the reason to leave it out, or "".

    `aside_folders` has the folder for those that `asides.set_aside` found. If there is a `doubt`,
    the classes must not be used. `has_splits` says that some folders are splits.
    """

    splits: np.ndarray
    classes: np.ndarray
    groups: np.ndarray
    asides: np.ndarray
    aside_folders: np.ndarray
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
        depth = paths[image].split("/").index(self.classes[image])
        return f" For the folders' names, pass {level_pattern(depth)}."


def read(inventory: Inventory) -> Folders:
    top, count = Folder.holding(inventory.images), len(inventory.images)
    found = Folders(texts(count), texts(count), texts(count), *asides.set_aside(top, inventory))
    _Reader(inventory, found).read(top)
    return found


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
                other = f"{best.name} is the folder of that split"
                if folder in labelled and words.other_words(best.name):
                    self._doubt(
                        f"{self.inventory.where(best)} and {folder.name} are named like the same "
                        "split. Pass the training folder as --data, and the one to validate on as "
                        "--validation_data."
                    )
                self._leave(folder.below(), other if folder in labelled else UNLABELLED)

    def _leave_beside(self, rest: Folder, train: Folder) -> None:
        """Unless they may be the validation split, or classes like `train` itself."""
        inner, splits = class_names(train), self.found.splits
        lacks_validation = set(splits[self.found.classes != ""]) <= {"train"}
        outweigh = len(rest.children) > 1 and rest.count() > 1.5 * train.count()
        outweigh = outweigh and set(splits) <= {"", "train"}
        for name, folder in rest.children.items():
            is_alike = len(inner & class_names(folder)) > max(len(inner) / 2, 1)
            if (is_alike and lacks_validation) or (outweigh and not folder.children):
                own, other = map(self.inventory.where, (train, folder))
                self._doubt(
                    f"{other} lies beside {train.name}, which may be a split or a class. If it is "
                    f"a split, pass {flag('data', own)}, and {flag('validation_data', other)} to "
                    f"validate on {name}. If it is a class, pass {level_pattern(rest.depth)}."
                )
        self._leave(rest.below(), "it lies beside the split folders")

    def _read_splits_in_classes(self, top: Folder) -> None:
        self.found.has_splits = True
        nested = [
            x
            for x in top.children.values()
            if any(map(class_names, x.unwrapped().children.values()))
        ]
        if nested or are_parts(top.children):
            first = (nested or list(top.children.values()))[0]
            one = flag("data", self.inventory.where(first))
            self._doubt(
                f"{self.inventory.where(top)} holds several data sets, each with its splits: "
                f"{some(list(top.children))}. Pass one, as in {one}."
            )
        for name, folder in top.children.items():
            self.found.classes[folder.below()] = name
            for split in folder.unwrapped().children.values():
                self.found.splits[split.below()] = words.split_of(split.name)
        self._leave(top.images, "they lie beside the class folders")

    def _read_classes(self, top: Folder, is_test: bool = False) -> None:
        top = self._unwrap(top)
        if (inner := self._collection(top)) is not top:
            self._read_classes(inner, is_test)
            return
        names = list(top.children)
        if len(names) == 1 and not self._is_class(names[0], is_test):
            return
        if len(top.images) > top.count() - len(top.images):
            return  # The folders are small ones, among loose images.
        if len(names) > 1 and not is_test:
            self.found.doubt = self.found.doubt or about_children(top, self.inventory)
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
        nested = [x for x in children if class_names(x)]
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

    def _split_folders(self, top: Folder) -> dict[str, str]:
        """The split of each child that is one. `train` may also be a class, beside `truck`."""
        children = top.children
        named = {name: split for name in children if (split := words.split_of(name))}
        plain = {name: split for name, split in named.items() if not words.other_words(name)}
        nested = {name for name in named if class_names(children[name])}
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


def _merge(whole: Folder, part: Folder) -> None:
    whole.images += part.images
    for name, child in part.children.items():
        _merge(whole.children.setdefault(name, Folder(child.path)), child)


def _holds_splits(folder: Folder) -> bool:
    names = folder.unwrapped().children
    found = {words.split_of(name) for name in names if not words.other_words(name)}
    return "train" in found and len(found - {""}) > 1
