"""CIFAR's binary batches: for each image one or two bytes of label, then three planes."""

import os
import re

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.runtime.text import some
from pipeline.sources import arrays, spreadsheet
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree, Unlabelled

_SHAPE = (3, 32, 32)
_PIXELS = 3 * 32 * 32


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = tree.find(r"(batch|train|test|val)[^.]*\.bin$", depth=2)
    sizes = [tree.size(name) for name in files]
    lengths = [n for n in (_PIXELS + 1, _PIXELS + 2) if any(x and x % n == 0 for x in sizes)]
    if not lengths:
        _refuse_pickles(tree)
        return None
    if len({os.path.dirname(name) for name in files}) > 1:
        raise InputError(f"{tree.root} has several sets of batches. Pass one's folder as --data.")
    length = min(lengths, key=lambda n: sum(size % n > 0 for size in sizes))
    is_coarse = length == _PIXELS + 2 and any("coarse" in x for x in settings.target_columns)
    found = {}
    for split, names in tree.by_split([os.path.basename(name) for name in files]).items():
        paths = [os.path.join(os.path.dirname(files[0]), name) for name in names]
        if cut := [path for path in paths if tree.size(path) % length]:
            raise InputError(f"{tree.path(cut[0])} is damaged or cut short. Copy it again.")
        if paths:
            rows = np.frombuffer(b"".join(map(tree.read, paths)), np.uint8).reshape(-1, length)
            planes = rows[:, -_PIXELS:].reshape(-1, *_SHAPE)
            found[f"x_{split}"] = np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
            found[f"y_{split}"] = rows[:, 0 if is_coarse else -_PIXELS - 1]
    dataset = arrays.from_arrays(found, settings.task)
    kind = "meta" if length == _PIXELS + 1 else "coarse" if is_coarse else "fine"
    for name in tree.find(rf"{kind}.*\.txt$", os.path.dirname(files[0]), 0)[:1]:
        dataset = arrays.with_names(dataset, spreadsheet.decoded(tree.read(name))[0].split())
    return dataset.described(layout=f"Binary batches, as CIFAR has them: {some(files)}.")


def _refuse_pickles(tree: Tree) -> None:
    for name in tree.find(r"^(data_batch_\d+|train)$|\.(p|pkl|pickle)$", depth=2)[:8]:
        if re.match(rb"\x80[\x02-\x05]|\(dp", tree.head(name, 3)):
            raise Unlabelled(
                f"{tree.path(name)} is a pickle, which can run code when it is opened, and so is "
                "never read. Use the binary version of the data set, as CIFAR has one, or save the "
                "arrays with numpy.savez."
            )
