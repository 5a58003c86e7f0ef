"""Reads target arrays: class indices or names, one-hot rows, several labels, or values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pipeline.errors import InputError
from pipeline.index.dataset import label_rows
from pipeline.sources import cells, labels

MAX_CLASSES = 1_000_000


def interpret(
    arrays: Mapping[str, ArrayLike], task: str
) -> tuple[tuple[str, ...], list[np.ndarray]]:
    """Returns the class names, if any, and each array as a split's targets.

    The first array is the training split's.
    """
    if lists := _as_lists(arrays, task):
        return _by_tags(lists)
    columns = {name: _columns(value, name) for name, value in arrays.items()}
    name, train = next(iter(columns.items()))
    if train.dtype.kind == "U" and task != "regression":
        return _by_name(columns)
    for key, y in columns.items():
        if y.dtype.kind == "U" or not np.isfinite(y).all():
            raise InputError(f"{key} must hold finite numbers, without text, NaN or infinity.")
    task = task or _guess_task(train, name)
    if task != "classification" and len({y.shape[1] for y in columns.values()}) > 1:
        raise InputError(f"{' and '.join(columns)} differ in their number of columns.")
    if task == "regression":
        return (), [y.astype(np.float32) for y in columns.values()]
    if task == "multilabel":
        if not all(np.isin(y, (0, 1)).all() for y in columns.values()):
            return _by_tags({key: y.astype(int).astype(str).tolist() for key, y in columns.items()})
        rows = [label_rows([row.nonzero()[0].tolist() for row in y]) for y in columns.values()]
        return tuple(map(str, range(train.shape[1]))), rows
    indices = [_indices(y, key) for key, y in columns.items()]
    count = train.shape[1] if train.shape[1] > 1 else int(indices[0].max()) + 1
    for key, y in zip(columns, indices, strict=True):
        if y.max() >= count:
            raise InputError(f"{key} has the label {y.max()}, but {name} only 0 to {count - 1}.")
    return tuple(map(str, range(count))), indices


def _as_lists(arrays: Mapping[str, Any], task: str) -> dict[str, list[list[str]]]:
    """Each image's labels, if they come as lists of any length or as joined names."""
    first = next(iter(arrays.values()))
    if (isinstance(first, np.ndarray) and first.dtype.kind not in "OUS") or not np.iterable(first):
        return {}
    rows = list(first)
    if all(isinstance(row, str) for row in rows):
        texts = list({str(cell) for y in arrays.values() for cell in y})
        if not (tags := cells.as_tags(texts, "", next(iter(arrays)), task, are_whole=False)):
            return {}
        return {
            name: [list(labels.names_in(tags[str(x)])) for x in y] for name, y in arrays.items()
        }
    if not all(isinstance(row, list | tuple | set | np.ndarray) for row in rows):
        return {}
    has_names = any(len(row) > 1 and isinstance(next(iter(row)), str) for row in rows)
    if len(set(map(len, rows))) > 1 or has_names:
        return {name: [list(map(str, row)) for row in y] for name, y in arrays.items()}
    return {}


def _by_tags(lists: Mapping[str, list[list[str]]]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    classes = labels.in_order(tag for row in next(iter(lists.values())) for tag in row)
    cells.check_names(classes, next(iter(lists)))
    found = []
    for name, rows in lists.items():
        tags = list({tag for row in rows for tag in row})
        numbers = dict(zip(tags, labels.numbers_among(classes, tags, name), strict=True))
        found.append(label_rows([[numbers[tag] for tag in row] for row in rows]))
    return tuple(classes), found


def _columns(value: ArrayLike, name: str) -> np.ndarray:
    y = np.asarray(value)
    if y.ndim not in (1, 2) or not y.size:
        raise InputError(f"{name} must have a value or a row for each image, not {list(y.shape)}.")
    if y.dtype.kind == "O":  # From pandas.
        y = np.array(y.tolist())
    return (y if y.dtype.kind in "buif" else y.astype(str)).reshape(len(y), -1)


def _by_name(columns: Mapping[str, np.ndarray]) -> tuple[tuple[str, ...], list[np.ndarray]]:
    classes = np.unique(next(iter(columns.values())))
    cells.check_names(classes.tolist(), next(iter(columns)))
    for name, y in columns.items():
        if y.shape[1] > 1:
            raise InputError(f"{name} has {y.shape[1]} labels for each image, but may have one.")
        if unknown := np.setdiff1d(y.astype(str), classes).tolist():
            raise InputError(f"{name} has the class {unknown[0]!r}, which training lacks.")
    found = [np.searchsorted(classes, y[:, 0].astype(str)) for y in columns.values()]
    return tuple(classes.tolist()), [y.astype(np.int32) for y in found]


def _is_one_hot(y: np.ndarray) -> bool:
    return y.shape[1] > 1 and bool(((y == 0) | (y == 1)).all() and (y.sum(1) == 1).all())


def _guess_task(y: np.ndarray, name: str) -> str:
    if _is_one_hot(y) or (y.shape[1] == 1 and y.dtype.kind != "f"):
        return "classification"
    if y.shape[1] == 1 and y.min() >= 0 and y.max() < len(y) and (y == y.round()).all():
        raise InputError(
            f"{name} holds whole numbers as floats, which may be classes or amounts. "
            "Set --task=classification or --task=regression."
        )
    if y.shape[1] > 1 and np.isin(y, (0, 1)).all():
        return "multilabel"
    if y.shape[1] > 1 and y.min() >= 0 and np.allclose(y.sum(1), 1):
        raise InputError(
            f"{name} looks like soft labels. Pass class indices, or set --task=regression to fit "
            "the rows as they are."
        )
    return "regression"


def _indices(y: np.ndarray, name: str) -> np.ndarray:
    if _is_one_hot(y):
        return y.argmax(1).astype(np.int32)
    if y.shape[1] > 1:
        raise InputError(
            f"The rows of {name} are not one-hot. Set --task=multilabel or regression."
        )
    if (bad := (y < 0) | (y >= MAX_CLASSES) | (y % 1 != 0)).any():
        raise InputError(
            f"{name} has the label {y[bad][0]}, but classes are whole numbers from 0 to "
            f"{MAX_CLASSES - 1:,}. For values, set --task=regression."
        )
    return y[:, 0].astype(np.int32)
