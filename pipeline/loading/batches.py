"""A batch as arrays in one block of memory, and the work that fills some of its rows."""

import functools
import math
import pickle
from typing import NamedTuple

import numpy as np

from pipeline.images import mixing, sizes
from pipeline.images.sizes import Size
from pipeline.loading import shared
from pipeline.loading.render import Renderer
from pipeline.runtime import randomness

# "images": uint8 or float32 [n, height, width, channels]; "targets" as the split has them; for
# scoring, also "weights": float32 [n], which is 0 for padding and for unreadable images; with
# mixup or CutMix, also "mix" from `mixing.draw`; if asked for, "draws": float32 [n, count] in
# [0, 1), which are the model's own random numbers.
Batch = dict[str, np.ndarray]

ALIGNMENT = 64  # TensorFlow takes an array without a copy if it starts at a multiple of this.
# What a block holds before it is filled. For "copies", see `supply.Wave`.
INPUTS = ("samples", "examples", "copies")


class Form(NamedTuple):
    """Each array's name, shape and type."""

    arrays: tuple[tuple[str, tuple[int, ...], str], ...]

    @classmethod
    def of(
        cls, renderer: Renderer, rows: int, size: Size, draws: int = 0, scoring: bool = False
    ) -> Form:
        targets, channels = renderer.split.targets, renderer.preprocessing.channels
        arrays = [
            *((name, (rows,), "int64") for name in ("samples", "examples")),
            ("copies", (rows, 2), "int64"),
            ("images", (rows, *sizes.sides(size), channels), renderer.dtype.name),
            ("targets", (rows, *targets.shape[1:]), targets.dtype.name),
        ]
        extra = {"weights": (rows,) if scoring else (0,), "draws": (rows, draws)}
        extra["mix"] = rows, 5 * (renderer.augmentation.mixes and not scoring)
        return cls((*arrays, *((name, x, "float32") for name, x in extra.items() if all(x))))

    @property
    def rows(self) -> int:
        return self.arrays[0][1][0]

    @property
    def bytes(self) -> int:
        return _offsets(self)[-1]

    def views(self, block: np.ndarray) -> Batch:
        return {
            name: np.ndarray(shape, dtype, block, offset)
            for (name, shape, dtype), offset in zip(self.arrays, _offsets(self), strict=False)
        }


@functools.lru_cache(maxsize=64)
def _offsets(form: Form) -> list[int]:
    offsets = [0]
    for _, shape, dtype in form.arrays:
        length = math.prod(shape) * np.dtype(dtype).itemsize
        offsets.append(offsets[-1] + -(-length // ALIGNMENT) * ALIGNMENT)
    return offsets


def private_block(length: int) -> np.ndarray:
    raw = np.empty(length + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:length]


def fill(renderer: Renderer, form: Form, block: np.ndarray, rows: slice) -> None:
    """The result does not depend on how the rows are divided, so long as pairs stay together."""
    batch = {name: array[rows] for name, array in form.views(block).items()}
    samples, images, split = batch["samples"], batch["images"], renderer.split
    examples, copies = (
        batch["examples"].copy(),
        batch["copies"],
    )  # The work may have to be done again.
    if "weights" in batch:
        real = np.count_nonzero(samples < len(split))
        images[real:], batch["weights"][:] = 0, samples < len(split)
        if real:
            renderer.scoring(examples[:real], images[:real], batch["weights"][:real], copies[:real])
    else:
        renderer.training(samples, examples, images, copies)  # It replaces unreadable examples.
    batch["targets"][:] = split.targets[examples]
    if "mix" in batch:
        settings, size = renderer.augmentation, sizes.of(*images.shape[1:3])
        batch["mix"][:] = mixing.draw(samples, examples, renderer.seed, settings, size)
    if "draws" in batch:
        purpose, count = randomness.Purpose.BRANCHES, batch["draws"].shape[1]
        batch["draws"][:] = randomness.uniform(renderer.seed, purpose, samples, count)


class _Reporting(Renderer):
    """Only the trainer sees all unreadable images, so it does the counting."""

    found: list[tuple[str, str]]

    def skip(self, name: str, reason: str) -> None:
        self.found.append((name, reason))


@functools.cache
def _job(memory: int, job: bytes) -> tuple[_Reporting, Form]:
    parcel, form = pickle.loads(job)
    split, settings, copies_in = shared.unpack(memory, parcel)
    return _Reporting(split, settings, [], copies_in), form


def fill_shared(memory: int, job: bytes, offset: int, rows: slice) -> list[tuple[str, str]]:
    """`fill`, in a worker. It returns the names of unreadable images, with the reasons."""
    renderer, form = _job(memory, job)
    renderer.found = []
    fill(renderer, form, shared.block_at(memory, shared.Place(offset, form.bytes)), rows)
    return renderer.found
