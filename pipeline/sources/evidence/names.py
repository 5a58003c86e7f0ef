"""Labels in the names of the files."""

import re
from collections.abc import Sequence

import numpy as np

from pipeline.sources import imagenet, words
from pipeline.sources.evidence.inventory import objects, stem_of

_NUMBERED = re.compile(r"([^\W\d_](?:\D*[^\W\d_])?)[\W_]*\d[\W\d_]*")
# What cameras and tools call files, whatever they show.
_PREFIXES = (
    words.FILLERS
    | words.GROUPS
    | {
        *"dsc dscn dscf dji gopr pxl mvimg vid pic picture photo frame scan screenshot capture "
        "sample file untitled download tile patch crop cam camera id p".split()
    }
)


def by_pattern(paths: Sequence[str], pattern: str) -> np.ndarray:
    """The first group of `pattern` in each path, or "" where it is not found."""
    search = re.compile(pattern).search
    return objects([((found := search(path)) and found[1]) or "" for path in paths])


def before_the_number(paths: Sequence[str]) -> np.ndarray:
    """`cat` for `cat.12.jpg`, and "" for a name of another form."""
    matches = (_NUMBERED.fullmatch(stem_of(path)) for path in paths)
    return objects([found[1] if found else "" for found in matches])


def may_be_classes(labels: np.ndarray) -> bool:
    """Of what `before_the_number` found."""
    distinct = set(labels)
    is_generic = (
        len(x.encode()) < 2 or set(words.words(x)) & _PREFIXES or words.split_of(x)
        for x in distinct
    )
    return 1 < len(distinct) <= len(labels) / 2 and not any(is_generic)


def by_imagenet_number(paths: Sequence[str]) -> np.ndarray:
    return objects([imagenet.validation_synset(path) or "" for path in paths])
