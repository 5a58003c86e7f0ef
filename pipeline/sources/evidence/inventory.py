"""Every image below a folder, and every file near them that may hold labels."""

import collections
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from pipeline.images import decode
from pipeline.runtime.threads import in_threads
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

    `sidecars` maps an image to the JSON file of the same name. `others` counts the remaining files
    of each folder by their endings. `read` and `size` take an image's number.
    """

    tree: Tree
    images: list[str] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    sidecars: dict[int, str] = field(default_factory=dict)
    others: dict[str, collections.Counter[str]] = field(default_factory=dict)

    @classmethod
    def of(cls, tree: Tree, without: str = "") -> Self:
        """Of all that lies below the tree's root, but for the folder `without`."""
        found = cls(tree)
        for folder, entries in tree.walk():
            if not (without and f"{folder}/".startswith(f"{without}/")):
                found._add(folder, entries.files, is_leaf=not entries.folders)
        return found

    def read(self, image: int) -> bytes:
        with open(self.tree.path(self.images[image]), "rb") as file:
            return file.read(decode.MAX_BYTES)

    def size(self, image: int) -> int:
        path = self.tree.path(self.images[image])
        return os.path.getsize(path) if os.path.exists(path) else -1

    def sample(self, images: Sequence[int], count: int = 5) -> Iterator[np.ndarray | None]:
        """A few of the images, decoded, or None for one that cannot be."""
        for image in spread(images, count):
            try:
                yield decode.decode(self.read(image), 64)
            except (decode.Unreadable, OSError):
                yield None

    def _add(self, folder: str, names: list[str], is_leaf: bool) -> None:
        prefix, first = folder and folder + "/", len(self.images)
        rest = {name: suffix_of(name) for name in names if not decode.has_image_name(name)}
        unknown = [
            x for x, suffix in rest.items() if suffix not in _NO_IMAGES and not _SHARD.search(x)
        ]
        for name, is_image in zip(unknown, self._sniff([prefix + x for x in unknown]), strict=True):
            if is_image:
                del rest[name]
        self.images += [prefix + name for name in names if name not in rest]
        own = enumerate(self.images[first:], first) if rest else ()
        stems = {name: n for n, path in own for name in (stem_of(path), path[len(prefix) :])}
        others = collections.Counter[str]()
        tables = []
        for name, suffix in rest.items():
            image = stems.get(name[: -len(suffix) or None])
            if image is not None and suffix in (".json", ".cls"):
                self.sidecars[image] = prefix + name
            elif image is None and suffix in TABLE_SUFFIXES:
                tables.append(name)
            else:
                others[suffix] += 1
        if len(tables) > 1000:  # One for each image, such as its boxes or its caption.
            others.update(map(suffix_of, tables))
        else:
            self.tables += [prefix + name for name in tables]
        if others or (is_leaf and not names and folder):
            self.others[folder] = others

    def _sniff(self, paths: list[str]) -> Iterator[bool]:
        def is_image(path: str) -> bool:
            return decode.is_image_file(self.tree.path(path))

        return in_threads(is_image, paths) if len(paths) > 64 else map(is_image, paths)


def spread(items: Sequence[int], count: int) -> list[int]:
    """Up to `count` of them, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).astype(int)
    return [int(items[place]) for place in places]


@dataclass
class Folder:
    """A folder that has images in it or below it."""

    path: str
    images: list[int] = field(default_factory=list)
    children: dict[str, "Folder"] = field(default_factory=dict)

    @classmethod
    def holding(cls, paths: Sequence[str]) -> "Folder":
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

    def folders(self) -> Iterator["Folder"]:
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
