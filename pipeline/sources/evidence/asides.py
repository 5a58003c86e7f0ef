"""Images that are no examples: masks, second copies, and what other tools have left."""

import collections
import re
import statistics

import numpy as np

from pipeline.sources import words
from pipeline.sources.evidence.inventory import Folder, Inventory, spread, stem_of, texts

_MASK_WORDS = frozenset(
    "mask masks trimap trimaps segmentation segmentations seg gt truth label labels annotation "
    "annotations".split()
)
_MASK_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|gt|label)([-_ ]?\d+)?$", re.IGNORECASE)
_PREVIEWS = frozenset("thumbs thumbnails thumbnail previews".split())
_OUTPUTS = frozenset(
    "runs wandb mlruns lightninglogs logs output outputs results plots figures checkpoints "
    "tensorboard docs assets samples examples models notebooks venv nodemodules".split()
)
_UNLABELLED = frozenset(
    "unlabeled unlabelled unsorted predict pred prediction predictions topredict inference".split()
)
_COPY_WORDS = frozenset({"copy", "backup", "bak", "old"})


def set_aside(top: Folder, inventory: Inventory) -> tuple[np.ndarray, np.ndarray]:
    """Takes them out of `top`. Returns for each image the reason and the folder's path, or ""."""
    reasons, folders = texts(len(inventory.images)), texts(len(inventory.images))
    judge = _Judge(inventory)
    for parent in top.folders():
        for name, folder in list(parent.children.items()):
            rules = judge.nested_copy, judge.named_copy, judge.masks, judge.output
            if reason := next(filter(None, (rule(folder, parent) for rule in rules)), ""):
                images = parent.children.pop(name).below()
                reasons[images], folders[images] = reason, folder.path
        if masks := judge.masks_among(parent.images):
            reasons[masks], folders[masks] = "they are masks", "/"
            parent.images = sorted(set(parent.images) - set(masks))
    for parent in reversed(list(top.folders())):
        parent.children = {k: x for k, x in parent.children.items() if x.images or x.children}
    return reasons, folders


class _Judge:
    def __init__(self, inventory: Inventory) -> None:
        self.inventory, self.paths = inventory, inventory.images
        self._stems: dict[str, int] = {}  # How many images have each stem, once that is needed.

    def nested_copy(self, folder: Folder, parent: Folder) -> str:
        """As in `photos/photos/`, which unpacking twice leaves."""
        alike = folder.children.keys() & parent.children.keys() - {folder.name}
        may_be = alike or (folder.images and len(folder.images) == len(parent.images))
        if may_be and not words.split_of(folder.name) and self._repeats(folder, parent):
            return "it is a second copy of the folder around it"
        return ""

    def named_copy(self, folder: Folder, parent: Folder) -> str:
        """As in `photos - Copy` or `photos (1)`, beside `photos`."""
        name = re.sub(
            rf"[\W_]*(\(\d+\)|{'|'.join(_COPY_WORDS)})[\W_\d]*", "", folder.name, flags=re.I
        )
        original = parent.children.get(
            name or next(iter(parent.children.keys() - {folder.name}), "")
        )
        is_copy = original and name != folder.name and self._repeats(folder, original)
        return f"it is a second copy of {original.path}" if original and is_copy else ""

    def masks(self, folder: Folder, parent: Folder) -> str:
        """Classes may be called `mask` too, and may number their files alike."""
        named = set(words.words(folder.name))
        if not named & (_MASK_WORDS | _PREVIEWS):
            return ""
        if not self._stems:
            self._stems = collections.Counter(map(stem_of, self.paths))
        images = folder.below()
        stems = [stem_of(self.paths[image]) for image in spread(images, 20)]
        paired = sum(self._stems[x] > (x == y) for y in stems for x in [_MASK_ENDING.sub("", y)])
        if named <= _PREVIEWS:
            return "they are previews of other images" * (2 * paired > len(stems))
        beside_images = parent.images or any(words.key(x) in words.FILLERS for x in parent.children)
        if beside_images and named <= _MASK_WORDS and 2 * paired > len(stems):
            return "they are masks"
        if 2 * paired <= len(stems) and not set(words.other_words(folder.name)) <= _MASK_WORDS - {
            "seg"
        }:
            return ""
        others = [image for x in parent.children.values() if x is not folder for image in x.below()]
        are_masks = self._are_flat(images) and not self._are_flat(others or parent.images)
        return "they are masks" if are_masks else ""

    def masks_among(self, images: list[int]) -> list[int]:
        """As in `12_mask.png`, beside `12.png`."""
        stems = {image: stem_of(self.paths[image]) for image in images}
        named = {
            image: _MASK_ENDING.sub("", x) for image, x in stems.items() if _MASK_ENDING.search(x)
        }
        known = set(stems.values()) if named else set()
        return [image for image, stem in named.items() if stem in known]

    def output(self, folder: Folder, parent: Folder) -> str:
        """`logs` may be a class too, if it looks like the classes beside it."""
        name = words.key(folder.name)
        if name not in _OUTPUTS | _UNLABELLED:
            return ""
        others = [x for x in parent.children.values() if x is not folder]
        if not (others or parent.images):
            return ""
        if name in _UNLABELLED:
            return "it has no labels"
        if name == "output" and not others:
            return "it looks like another tool's output"
        usual = statistics.median([x.count() for x in others] or [len(parent.images)])
        is_deeper = bool(folder.children) and not any(x.children for x in others)
        return "it looks like another tool's output" * (is_deeper or folder.count() < usual / 4)

    def _repeats(self, copy: Folder, original: Folder) -> bool:
        """Whether every image of `copy` is in `original` too, by its name and by some sizes."""
        own = {self.paths[x][len(copy.path) :].lstrip("/"): x for x in copy.below()}
        theirs = {self.paths[x][len(original.path) :].lstrip("/"): x for x in original.below()}
        if not own.keys() <= theirs.keys():
            return False
        names, size = list(own), self.inventory.size
        return all(
            size(own[names[n]]) == size(theirs[names[n]]) for n in spread(range(len(own)), 8)
        )

    def _are_flat(self, images: list[int]) -> bool:
        """Whether the images hold only a few levels, as masks do even after a lossy save."""
        found = [x for x in self.inventory.sample(images) if x is not None]
        shares = [np.sort(np.bincount(x.ravel()))[-8:].sum() / x.size for x in found]
        return bool(found and min(shares) > 0.9)
