"""What the words in the names of files, folders and columns usually mean."""

import functools
import re

# Each split's words, in order of preference. The test split stands in for a missing validation.
SPLIT_WORDS = {
    "train": ("train", "training", "trainset", "trainval"),
    "validation": ("val", "valid", "validation", "valset", "eval", "evaluation", "dev"),
    "test": ("test", "testing", "testset", "t10k", "holdout"),
}
_SPLIT_OF = {word: split for split, words in SPLIT_WORDS.items() for word in words}
# What folders of images are called when their names say nothing about them.
CONTAINERS = frozenset("image images img imgs jpegimages data dataset".split())
FILLERS = CONTAINERS | {
    *"photos pictures pics files set jpg jpeg png tif tiff raw all final".split()
}
# Images that share one of these are too alike to lie on both sides of a hold-out.
GROUPS = frozenset(
    "patient lesion subject participant person individual donor specimen slide case study video "
    "session group".split()
)


@functools.lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """The runs of letters in lower case, so `trainLabels_2.csv` has train, labels and csv."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return tuple(re.findall(r"t10k|[^\W\d_]+", spaced.casefold()))


def key(name: str) -> str:
    """A name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_group_name(name: str) -> bool:
    """Of a column, as `patient_id` is."""
    return re.sub(r"(u?id|no|nr|num|number|name|code|key)$", "", key(name)) in GROUPS


def split_word(name: str) -> str | None:
    """The last word of a path that names a split, as in `imagenet1k-train-0000.tar`."""
    return next((word for word in reversed(words(name)) if word in _SPLIT_OF), None)


def splits_in(name: str) -> list[str]:
    """The splits that a name's words stand for, in their order."""
    return list(dict.fromkeys(_SPLIT_OF[word] for word in words(name) if word in _SPLIT_OF))


def split_of(name: str) -> str:
    """train, validation, test or "". `train_val` is for training, and `train_test` for neither."""
    found = splits_in(name)
    return found[0] if len(found) == 1 or found == ["train", "validation"] else ""


def other_words(name: str) -> tuple[str, ...]:
    """The words that name no split, and are no fillers."""
    return tuple(word for word in words(name) if word not in _SPLIT_OF and word not in FILLERS)


def without_split(path: str) -> str:
    """What `lists/train1.txt` and `lists/val1.txt` share."""
    parts = re.findall(r"t10k|[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path).casefold())
    return " ".join(part for part in parts if part not in _SPLIT_OF)
