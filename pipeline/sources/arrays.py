"""Data in memory: NumPy arrays as Keras's `fit` takes them, `.npz` files and IDX files."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError
from pipeline.index.dataset import ArraySplit, Dataset, Reading, Unused
from pipeline.runtime.text import some
from pipeline.sources import targets, words
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import TEST_SPLIT, Tree, Unlabelled
from pipeline.storage import retry

MAX_CHANNELS = 64
_IDX_NAME = re.compile(r"images[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def from_arrays(arrays: Mapping[str, ArrayLike], task: str, wants_test: bool = False) -> Dataset:
    """From `x_train` and `y_train`, with `x_val` or `x_test` and its targets if present.

    Other usual names, such as `train_images`, mean the same.
    """
    given, arrays = list(arrays), _by_usual_names(arrays)
    present = [s for s in ("train", "val", "test") if {f"x_{s}", f"y_{s}"} & set(arrays)]
    present = present or ["train"]
    others = [s for s in present[1:] if s == "test" or not wants_test]
    splits, other = [present[0], *others[:1]], "".join(others[:1])
    if missing := [f"{v}_{s}" for s in splits for v in "xy" if f"{v}_{s}" not in arrays]:
        raise Unlabelled(f"The data has no array {missing[0]}, only: {', '.join(given)}.")
    unused = [
        Unused(f"x_{s}", len(np.asarray(arrays.get(f"x_{s}", ()))), TEST_SPLIT) for s in others[1:]
    ]
    images = [_images(arrays[f"x_{split}"], f"x_{split}") for split in splits]
    classes, labels = targets.interpret({f"y_{s}": arrays[f"y_{s}"] for s in splits}, task)
    for split, x, y in zip(splits, images, labels, strict=True):
        if len(x) != len(y):
            raise InputError(f"x_{split} has {len(x):,} images, but y_{split} {len(y):,} targets.")
    if (images[0].dtype, images[0].shape[3]) != (images[-1].dtype, images[-1].shape[3]):
        found = [f"{x.dtype} with {x.shape[3]} channels" for x in images]
        raise InputError(f"x_train is {found[0]}, but x_{other} is {found[1]}. Make them alike.")
    train, *rest = map(ArraySplit.of, images, labels, strict=True)
    validation = rest[0] if rest else train.take(np.arange(0))
    reading = Reading("Arrays.", tuple(unused))
    return Dataset(classes, train, validation, {"train": [], "validation": []}, reading)


def with_names(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Gives numbered classes their names, if there are as many of those or more."""
    return (
        replace(dataset, classes=tuple(names))
        if 0 < len(dataset.classes) <= len(names)
        else dataset
    )


def _by_usual_names(arrays: Mapping[str, ArrayLike]) -> dict[str, ArrayLike]:
    names: dict[str, str] = {}
    for name in sorted(filter(_usual_name, arrays), key=lambda x: x.lower() != _usual_name(x)):
        first = names.setdefault(_usual_name(name), name)
        if first != name and first.lower() != _usual_name(first):
            raise InputError(
                f"The arrays {first} and {name} may both be {_usual_name(name)}. Rename one."
            )
    return {usual: arrays[name] for usual, name in names.items()}


def _usual_name(name: str) -> str:
    """`x_val` for `validation_images`, or "" if it names neither images nor targets."""
    own = [word for word in words.words(name) if not words.split_word(word)]
    kind = "x" if own in (["x"], ["images"], ["image"], ["imgs"], ["data"]) else ""
    kind = "y" if own in (["y"], ["labels"], ["label"], ["targets"], ["target"]) else kind
    split = {"validation": "val", "": "train"}.get(words.split_of(name), words.split_of(name))
    return kind and f"{kind}_{split}"


def read_numpy(tree: Tree, settings: DataSettings) -> Dataset | None:
    """One `.npz` file, one for each split, or an `.npy` file for each array."""
    files = [
        x for x in tree.find(r"\.np[yz]$", depth=1) if x[-1] in "zZ" or _usual_name(Path(x).stem)
    ]
    archives = [name for name in files if name[-1] in "zZ"]
    if len(archives) > 1 and not all(map(words.split_word, archives)):
        raise Unlabelled(
            f"{tree.root} has several .npz files: {some(archives)}. Pass one as --data."
        )
    if not files:
        return None
    arrays: dict[str, np.ndarray] = {}
    for name in archives or files:
        try:
            with tree.volume.open(tree.path(name)) as raw:
                if name in archives:
                    with np.lib.npyio.NpzFile(raw) as file:
                        split = f"_{words.split_word(Path(name).name)}" * (len(archives) > 1)
                        arrays |= {key + split: file[key] for key in file}
                else:
                    arrays[Path(name).stem] = np.lib.format.read_array(raw)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            retry.raise_if_disk_fault(error)
            raise InputError(f"{tree.path(name)} is not a readable NumPy file: {error}.") from None
    dataset = from_arrays(arrays, settings.task, tree.wants_test)
    return dataset.described(
        layout=f"The arrays {some(list(arrays), 6)}, from {some(archives or files)}."
    )


def read_idx(tree: Tree, settings: DataSettings) -> Dataset | None:
    # torchvision keeps them in `raw`, both gzipped and not.
    folder = "raw/" if "raw" in tree.entries().folders else ""
    names = tree.entries(folder.rstrip("/")).files
    unique = [name for name in names if name.removesuffix(".gz") not in set(names) - {name}]
    files = [name for name in unique if _IDX_NAME.search(name)]
    if not files:
        return None
    arrays = {}
    for split, found in zip(("train", "val"), tree.by_split(files).values(), strict=True):
        if len(found) > 1:
            raise InputError(f"{tree.root} has several sets of IDX files: {', '.join(found)}.")
        for name in found:
            start = name[: name.lower().rindex("images")] + "labels"
            labels = next((other for other in unique if other.startswith(start)), None)
            if not labels:
                raise InputError(f"{name} needs a file {start}-idx1-ubyte in the folder of --data.")
            arrays[f"x_{split}"] = _load_idx(tree, folder + name)
            arrays[f"y_{split}"] = _load_idx(tree, folder + labels)
    return from_arrays(arrays, settings.task).described(layout="IDX files, as MNIST has them.")


def _load_idx(tree: Tree, name: str) -> np.ndarray:
    path, data = tree.path(name), tree.read(name)
    try:
        # By content: browsers unpack a download and keep its name.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        return np.frombuffer(data, _IDX_TYPES[data[2]], offset=4 + shape.nbytes).reshape(shape)
    except (OSError, ValueError, LookupError, EOFError, zlib.error) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{path} is damaged, or is not an IDX file: {error}.") from None


def _images(value: ArrayLike, name: str) -> np.ndarray:
    """uint8 or float32 [n, height, width, channels]."""
    try:
        x = value if isinstance(value, np.memmap) else np.asarray(value)
    except ValueError:
        raise InputError(f"The images of {name} differ in size. Use class folders.") from None
    if x.ndim not in (3, 4) or x.dtype.kind not in "buif" or not x.size:
        raise InputError(
            f"{name} must be numbers of shape [images, height, width] or [images, height, width, "
            f"channels], not {x.dtype} {list(x.shape)}."
        )
    x = x if x.ndim == 4 else x[..., None]
    if x.shape[3] > MAX_CHANNELS or x.shape[1] <= 4 < x.shape[3]:
        raise InputError(
            f"{name} has the shape {list(x.shape)}, but channels come last, and are at most "
            f"{MAX_CHANNELS}. If they come first, pass {name}.transpose(0, 2, 3, 1)."
        )
    if x.dtype.kind != "f" and x.min() >= 0 and x.max() <= 255:
        return x.astype(np.uint8, copy=False)
    x = x.astype(np.float32, copy=False)
    if not np.isfinite([x.min(), x.max()]).all():
        first = np.isfinite(x).all(axis=(1, 2, 3)).argmin()
        raise InputError(f"Image {first} of {name} holds NaN or infinity.")
    return x
