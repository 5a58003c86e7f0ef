"""Every image below a folder, and every file near them that may hold labels."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline.images import decode
from pipeline.sources.tree import Tree

TABLE_SUFFIXES = frozenset(
    ".csv .tsv .txt .jsonl .ndjson .json .xlsx .xlsm .xls .ods .parquet".split()
)
# Pictures that cannot be decoded, and label files that are not read. Neither may go unmentioned.
OTHER_PICTURES = frozenset(
    ".dcm .dicom .nii .nii.gz .mha .nrrd .svs .ndpi .czi .fits .exr .hdr .tga .pcx .psd .svg .eps "
    ".jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .raw .mp4 .mov .avi".split()
)
OTHER_LABELS = frozenset(".mat .xml .pkl .pickle .rds .sqlite".split())
_NO_IMAGES = (
    TABLE_SUFFIXES
    | OTHER_PICTURES
    | OTHER_LABELS
    | {*".cls .md .py .yaml .html .pdf .npy .npz .bin .tar .gz .zip .tfrecord .tfrec".split()}
)
_FEW_TABLES = 20
_SHARD = re.compile(r"-\d+-of-\d+$")


def suffix_of(name: str) -> str:
    """In lower case, with its dot."""
    name = name.lower()
    return ".nii.gz" if name.endswith(".nii.gz") else os.path.splitext(name)[1]


def stem_of(path: str) -> str:
    """A file's name without its folders, and without its ending if that is a picture's."""
    name = path[path.rfind("/") + 1 :]
    suffix = name[name.rfind(".") :].lower()
    return name[: -len(suffix)] if suffix in decode.SUFFIXES or suffix in OTHER_PICTURES else name


@dataclass
class Inventory:
    """Paths start from the tree's root. Images go by their places in `images`.

    `sidecars` maps an image to the JSON or `.cls` file of the same name, and `texts` to its `.txt`
    file. `others` counts the remaining files of each folder by their endings.
    """

    tree: Tree
    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    sidecars: dict[int, str] = field(default_factory=dict)
    texts: dict[int, str] = field(default_factory=dict)
    others: dict[str, collections.Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: Tree, without: str = "") -> Self:
        """Of all that lies below the tree's root, but for the folder `without`."""
        found = cls(tree)
        for folder, entries in tree.walk():
            if not (without and f"{folder}/".startswith(f"{without}/")):
                found._add(folder, entries.files, is_leaf=not entries.folders)
        if len(found.tables) > _FEW_TABLES:  # They may be one for each image, in another folder.
            found.tables = found._without_sidecars(found.tables, 0)
        return found

    def read(self, image: int) -> bytes:
        return self.tree.head(self.images[image], min(self.size(image), decode.MAX_BYTES))

    def size(self, image: int) -> int:
        return (self.tree.volume.stamp(self.tree.path(self.images[image])) or [-1])[0]

    def where(self, folder: Folder) -> str:
        return self.tree.path(folder.path).rstrip("/")

    def sample(self, images: Sequence[int], count: int = 5) -> Iterator[np.ndarray | None]:
        """A few of the images, decoded, or None for one that cannot be."""
        for image in spread(images, count):
            try:
                yield decode.decode(self.read(image), 64)
            except decode.Unreadable, OSError:
                yield None

    def _add(self, folder: str, names: list[str], is_leaf: bool) -> None:
        prefix, first = folder and folder + "/", len(self.images)
        rest = {name: suffix_of(name) for name in names if not decode.has_image_name(name)}
        unknown = [
            x for x, suffix in rest.items() if suffix not in _NO_IMAGES and not _SHARD.search(x)
        ]
        are_images = self.tree.volume.map(self.tree.is_image, (prefix + x for x in unknown))
        for name, is_image in zip(unknown, are_images, strict=True):
            if is_image:
                del rest[name]
        self.images += [prefix + name for name in names if name not in rest]
        may_label = [
            prefix + x for x, suffix in rest.items() if suffix in TABLE_SUFFIXES | {".cls"}
        ]
        tables = self._without_sidecars(may_label, first) if may_label else []
        self.tables += [path for path in tables if suffix_of(path) != ".cls"]
        others = collections.Counter(x for x in rest.values() if x not in TABLE_SUFFIXES)
        if others or (is_leaf and not names and folder):
            self.others[folder] = others

    def _without_sidecars(self, files: list[str], first: int) -> list[str]:
        """Takes out the files that are named after one image, among those from `first` on."""
        stems = {stem_of(os.path.splitext(file)[0]) for file in files}
        namesakes = collections.defaultdict(list)
        for image, path in enumerate(self.images[first:], first):
            if (stem := stem_of(path)) in stems:
                namesakes[stem].append(image)
        rest = []
        for file in files:
            images, suffix = namesakes.get(stem_of(os.path.splitext(file)[0]), []), suffix_of(file)
            if images and suffix == ".txt":
                self.texts.setdefault(images[0], file)
            elif len(images) == 1 and suffix in (".json", ".cls"):
                self.sidecars[images[0]] = file
            elif not images or suffix != ".json":
                rest.append(file)
        return rest


def spread(items: Sequence[int], count: int) -> list[int]:
    """Up to `count` of them, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)
    return [int(items[place]) for place in places]


@dataclass
class Folder:
    """A folder that has images in it or below it."""

    path: str
    images: list[int] = field(default_factory=list)
    children: dict[str, Folder] = field(default_factory=dict)

    @classmethod
    def holding(cls, paths: Sequence[str]) -> Folder:
        folders = {"": cls("")}

        def find(path: str) -> Folder:
            if path not in folders:
                parent, _, name = path.rpartition("/")
                folders[path] = find(parent).children[name] = cls(path)
            return folders[path]

        for number, path in enumerate(paths):
            find(path.rpartition("/")[0]).images.append(number)
        return folders[""]

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def depth(self) -> int:
        """How many folders lie above those in this one."""
        return self.path.count("/") + bool(self.path)

    def unwrapped(self) -> Folder:
        """The first from here down that does not merely wrap another with folders in it."""
        only = next(iter(self.children.values()), self)
        is_wrapper = len(self.children) == 1 and not self.images and only.children
        return only.unwrapped() if is_wrapper else self

    def folders(self) -> Iterator[Folder]:
        """This one, and all below it."""
        yield self
        for child in list(self.children.values()):
            yield from child.folders()

    def below(self) -> list[int]:
        return [image for folder in self.folders() for image in folder.images]

    def count(self) -> int:
        return sum(len(folder.images) for folder in self.folders())


def texts(count: int, text: str = "") -> np.ndarray:
    """An array that holds any text or label for each image or row."""
    return np.full(count, text, object)


def objects(values: Sequence[object]) -> np.ndarray:
    """The same from a list, whose tuples stay tuples."""
    return np.fromiter(values, object, len(values))
