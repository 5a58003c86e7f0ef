"""What speaks against taking some folders for the classes."""

import collections
import re
from collections.abc import Iterable

import numpy as np

from pipeline.errors import InputError
from pipeline.images import likeness
from pipeline.runtime.text import flag, some
from pipeline.sources import words
from pipeline.sources.evidence.inventory import Folder, Inventory, stem_of
from pipeline.sources.tree import Unlabelled

_PART_WORDS = frozenset(
    "part batch shard chunk fold folder dir disk vol volume day week month run upload export "
    "download archive camera cam site seq sequence".split()
).union(words.FILLERS, words.GROUPS)
_DATE = re.compile(r"(199|20[0-3])\d([-_.]?[01]\d([-_.]?[0-3]\d)?([-_ T].*)?)?")
_CAMERA = re.compile(r"\d{3}[A-Z_]{5}")  # As in DCIM/100CANON.
# Words that say what was done with images, and not what they show.
_STAGES = frozenset(
    "misc extra more new old other others original originals processed resized cropped augmented "
    "cleaned".split()
)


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


def class_names(folder: Folder) -> set[str]:
    """The names of the folders in it, if they could be classes."""
    names = folder.unwrapped().children.keys()
    return set(names) if len(names) > 1 and not are_parts(names) else set()


def about_children(top: Folder, inventory: Inventory) -> InputError | None:
    """The error to raise if nothing but these folders gives labels."""
    names, children = list(top.children), list(top.children.values())
    has = f"{inventory.where(top)} has the folders {some(names)}"
    as_classes = f"If they are the classes, pass {level_pattern(top.depth)}."
    if are_parts(names) or _say_nothing(names) or _are_shards(children, inventory):
        return Unlabelled(
            f"{has}, which look like parts of one collection, so the images have no labels. "
            f"{as_classes}"
        )
    inner = [own for own in map(class_names, children) if own]
    uses = collections.Counter(name for own in inner for name in own)
    shared = sorted(name for name, count in uses.items() if count > 1)
    is_mostly_shared = len(shared) > 1 and 2 * sum(uses[x] for x in shared) > uses.total()
    if 2 * len(inner) > len(children) and is_mostly_shared:
        one = flag("data", inventory.where(children[0]))
        return InputError(
            f"{has}, with the same folders below each: {some(shared)}. For only one of them, such "
            f"as one rendering of the same pictures, pass {one}. To pool them, pass "
            f"{level_pattern(children[0].unwrapped().depth)}. {as_classes}"
        )
    largest = max(children, key=Folder.count)
    if len(inner) == 1 and class_names(largest) and largest.count() > 0.8 * top.count():
        return InputError(
            f"{has}. {as_classes} But nearly all images are in the folders below {largest.name}. "
            f"If those are, pass {flag('data', inventory.where(largest))}."
        )
    if _show_the_same(children[0], children[1], inventory):
        return InputError(
            f"{has}, which hold the same pictures under the same names, like renderings of one "
            f"collection. Name a table of labels with --labels. {as_classes}"
        )
    return None


def _say_nothing(names: list[str]) -> bool:
    """Of what the images show, as `images`, or `raw` and `processed`, do not."""
    are_stages = all(words.words(x) and set(words.other_words(x)) <= _STAGES for x in names)
    return are_stages or any(words.key(name) in words.CONTAINERS for name in names)


def _are_shards(folders: list[Folder], inventory: Inventory) -> bool:
    """As in `00012/000120345.jpg` or `ab/ab93f0c1.jpg`."""
    stems = ((x.name, stem_of(inventory.images[x.below()[-1]])) for x in folders)
    return all(
        len(name) > 1 and stem.startswith(name) and re.fullmatch(r"[\da-f]{8,}", stem)
        for name, stem in stems
    )


def _show_the_same(first: Folder, second: Folder, inventory: Inventory) -> bool:
    """Classes may number their files alike, so the pixels decide."""
    a, b = ({stem_of(inventory.images[x]): x for x in own.below()} for own in (first, second))
    if len(shared := sorted(a.keys() & b.keys())) < max(0.9 * len(a), 0.9 * len(b), 3):
        return False
    samples = (inventory.sample([own[x] for x in shared]) for own in (a, b))
    return all(
        x is not None
        and y is not None
        and not np.array_equal(x, y)
        and likeness.correlation(likeness.thumbnail(x), likeness.thumbnail(y)) > 0.8
        for x, y in zip(*samples, strict=True)
    )
