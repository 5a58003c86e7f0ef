"""Data in memory: NumPy arrays as Keras's `fit` takes them, `.npz` files and IDX files."""

import gzip
import re
import zipfile
import zlib
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError
from pipeline.index.dataset import ArraySplit, Dataset
from pipeline.sources import targets
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import retry

MAX_CHANNELS = 64
_IDX_NAME = re.compile(r"images[-.]idx\d-ubyte(\.gz)?$", re.IGNORECASE)
_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def from_arrays(arrays: Mapping[str, ArrayLike], task: str, wants_test: bool = False) -> Dataset:
    """From `x_train` and `y_train`, with `x_val` or `x_test` and its targets if present."""
    scored = ("test",) if wants_test else ("val", "valid", "test")
    other = next((s for s in scored if {f"x_{s}", f"y_{s}"} & set(arrays)), None)
    splits = ["train", other] if other else ["train"]
    if missing := [f"{v}_{s}" for s in splits for v in "xy" if f"{v}_{s}" not in arrays]:
        raise InputError(f"The data has no array {missing[0]}, only: {', '.join(arrays)}.")
    images = [_images(arrays[f"x_{split}"], f"x_{split}") for split in splits]
    classes, labels = targets.interpret({f"y_{s}": arrays[f"y_{s}"] for s in splits}, task)
    for split, x, y in zip(splits, images, labels, strict=True):
        if len(x) != len(y):
            raise InputError(f"x_{split} has {len(x):,} images, but y_{split} {len(y):,} targets.")
    if (images[0].dtype, images[0].shape[3]) != (images[-1].dtype, images[-1].shape[3]):
        found = [f"{x.dtype} with {x.shape[3]} channels" for x in images]
        raise InputError(f"x_train is {found[0]}, but x_{other} is {found[1]}. Make them alike.")
    train, *rest = map(ArraySplit.of, images, labels)
    validation = rest[0] if rest else train.take(np.arange(0))
    return Dataset(classes, train, validation, {"train": [], "validation": []})


def read_npz(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = [name for name in tree.entries().files if name.lower().endswith(".npz")]
    if len(files) != 1 or tree.entries().folders:
        return None
    try:
        with open(tree.path(files[0]), "rb") as raw, np.lib.npyio.NpzFile(raw) as file:
            arrays = {key.lower(): file[key] for key in file}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        retry.raise_if_disk_fault(error)
        raise InputError(f"{tree.path(files[0])} is not a readable .npz file: {error}.") from None
    return from_arrays(arrays, settings.task, tree.wants_test)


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
            arrays[f"x_{split}"] = _load_idx(tree.path(folder + name))
            arrays[f"y_{split}"] = _load_idx(tree.path(folder + labels))
    return from_arrays(arrays, settings.task)


def _load_idx(path: str) -> np.ndarray:
    try:
        with open(path, "rb") as file:
            data = file.read()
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
        x = np.asarray(value)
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
