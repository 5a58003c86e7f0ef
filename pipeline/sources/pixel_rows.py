"""CSV files with a row of pixels for each image: in a column each, or all in one cell."""

import collections
import itertools
import math
import re
from collections.abc import Callable, Sequence

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset, Unused
from pipeline.runtime.text import some
from pipeline.sources import arrays, cells, labels, spreadsheet
from pipeline.sources.evidence import columns
from pipeline.sources.evidence.inventory import objects
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree

FEWEST = 64  # Pixels in an image.

Parts = tuple[np.ndarray, dict[str, np.ndarray]]  # [images, pixels], and the other columns.


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = [name for name in tree.find(r"\.[ct]sv$", depth=1) if _is_wide(tree.head(name, 2**20))]
    found: dict[str, list[tuple[np.ndarray, np.ndarray]]] = collections.defaultdict(list)
    column = ""
    for split, names in tree.by_split(files).items():
        if len(names) > 1:
            raise InputError(
                f"{tree.root} has several tables of pixels: {some(names)}. Pass one as --data."
            )
        if not (names and (parts := _parts(tree.read(names[0]), path := tree.path(names[0])))):
            continue
        pixels, others = parts
        splits = columns.take_splits(others, lambda row, path=path: f"{path}, row {row + 1}")  # type: ignore[misc]
        choice = columns.choose(others, settings.target_columns, has_header=True)
        if len(choice.targets) == 1:
            column, usual = (
                choice.targets[0],
                "test" if tree.wants_test and split != "train" else split,
            )
            for own in {usual} if splits is None else set(splits):
                rows = slice(None) if splits is None else splits == own
                found[own].append((pixels[rows], others[column][rows]))
        elif split == "train":
            raise InputError(
                f"{path} has rows of pixels, and the other columns "
                f"{some(list(others), 20) or '(none)'}. Name the label with --target_columns."
            )
        else:
            tree.unused.append(Unused(names[0], len(pixels), "it has no labels"))
    if not found:
        return None
    layout = f"Rows of pixels in {some(files)}, with labels from the column {column}."
    return _dataset(found, column, tree, settings.task).described(layout=layout)


def _dataset(
    found: dict[str, list[tuple[np.ndarray, np.ndarray]]], column: str, tree: Tree, task: str
) -> Dataset:
    texts = list({cell for parts in found.values() for _, own in parts for cell in own})
    meaning = cells.interpret(texts, column, f"{tree.root}, column {column}", task)
    if len(meaning) < len(texts):
        raise InputError(f"Some rows of pixels in {tree.root} have nothing in the column {column}.")
    given: dict = {}
    for split, parts in found.items():
        given[f"x_{split}"] = np.concatenate([pixels for pixels, _ in parts])
        given[f"y_{split}"] = [meaning[cell] for _, own in parts for cell in own]
    arrange = _arrangement(next(iter(given.values()))[:256])
    given |= {name: arrange(x) for name, x in given.items() if name[0] == "x"}
    classes: Sequence[str] = ()
    if all(isinstance(label, str) for label in meaning.values()):
        classes = labels.in_order(map(str, meaning.values()))
        given |= {k: labels.numbers_among(classes, y, k) for k, y in given.items() if k[0] == "y"}
    is_values = any(
        isinstance(x, tuple) and x and isinstance(x[0], float) for x in meaning.values()
    )
    dataset = arrays.from_arrays(given, "regression" if is_values else task, tree.wants_test)
    return arrays.with_names(dataset, classes)


def _is_wide(head: bytes) -> bool:
    lines = head.replace(b"\0", b"").splitlines()
    return len(lines) > 1 and len(re.findall(rb"\d+(?:\.\d+)?[\s,;]", lines[1])) >= FEWEST - 1


def _shape(count: int) -> tuple[int, int] | None:
    """The side and the channels of a square image with so many values."""
    shapes = ((math.isqrt(count // channels), channels) for channels in (1, 3))
    return next((x for x in shapes if count >= FEWEST and x[0] ** 2 * x[1] == count), None)


def _parts(content: bytes, path: str) -> Parts | None:
    text = spreadsheet.decoded(content)[0]
    rows = spreadsheet.rows_of_text(text, path)
    head = [row for _, row in itertools.islice(rows, 200)]
    head = head[
        next(n for n, row in enumerate(head) if sum(map(bool, row)) > 1) :
    ]  # After a title.
    counts_up = head[0][2:6] == ["1", "2", "3", "4"] or head[0][2:6] == ["2", "3", "4", "5"]
    has_header = counts_up or not all(map(spreadsheet.decimal_marks, head[0][1:-1] or ["x"]))
    header, head = (head[0], head[1:]) if has_header else ([""] * len(head[0]), head)
    packed = next((n for n, cell in enumerate(head[0]) if _shape(len(cell.split()))), None)
    span = slice(packed, packed + 1) if packed is not None else _pixel_columns(header, head)
    if not span:
        return None
    images: list[np.ndarray] = []
    rest = []
    for number, row in enumerate(itertools.chain(head, (row for _, row in rows)), 1):
        try:
            values = np.array(row[span] if packed is None else row[packed].split(), np.float32)
        except ValueError, IndexError:
            values = np.zeros(0, np.float32)
        if not values.size or (images and len(values) != len(images[0])):
            raise InputError(f"{path}, row {number}: some pixels are missing, or are not numbers.")
        small = values.astype(np.uint8)
        images.append(small if (small == values).all() else values)
        rest.append(
            (row + [""] * len(header))[: span.start]
            + (row + [""] * len(header))[span.stop : len(header)]
        )
    names = [
        x or ("" if has_header else "label") for x in header[: span.start] + header[span.stop :]
    ]
    return np.stack(images), dict(zip(names, map(objects, zip(*rest, strict=True)), strict=True))


def _pixel_columns(header: list[str], head: list[list[str]]) -> slice | None:
    """The run of columns that are named alike but for their numbers, or else all but one."""
    forms = [re.sub(r"\d+", "0", name) for name in header]
    usual, count = collections.Counter(forms).most_common(1)[0]
    if _shape(count) and count < len(header):
        return slice(forms.index(usual), forms.index(usual) + count)
    if _shape(len(header)):
        return slice(0, len(header))
    if not _shape(len(header) - 1):
        return None
    # A corner of the images may be as plain as a label, but does not vary as a label does.
    first, last = ({row[place] for row in head} for place in (0, -1))
    is_last = len(first) == 1 or (
        1 < len(last) < len(first) / 2 and max(map(len, first)) > max(map(len, last))
    )
    return slice(0, len(header) - 1) if is_last else slice(1, len(header))


def _arrangement(sample: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Colours come pixel by pixel or plane by plane. The right way gives smoother images."""
    side, channels = _shape(sample.shape[1]) or (0, 0)
    options = (
        lambda x: x.reshape(-1, side, side, channels),
        lambda x: np.ascontiguousarray(x.reshape(-1, channels, side, side).transpose(0, 2, 3, 1)),
    )

    def roughness(arrange: Callable[[np.ndarray], np.ndarray]) -> float:
        images = arrange(sample).astype(np.float32)
        return sum(float(np.abs(np.diff(images, axis=axis)).mean()) for axis in (1, 2))

    return min(options, key=roughness)
