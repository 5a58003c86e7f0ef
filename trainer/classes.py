"""Class names: how they are shown, and which of a model's outputs a data set's classes mean."""

import collections
from collections.abc import Sequence

import numpy as np

from pipeline.labels import canonical
from pipeline.sources import imagenet


def readable(classes: Sequence[str]) -> list[str]:
    """ImageNet's synsets as words, and any other name as it is."""
    return [imagenet.words().get(name, name) for name in classes]


def match(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """For each of `theirs`, its index among `ours`: by name, else by readable name."""
    exact = {canonical(name): index for index, name in enumerate(ours)}
    found = [exact.get(canonical(name)) for name in theirs]
    if None not in found:
        return found
    their_keys, our_keys = _keys(theirs), _keys(ours)
    if len(theirs) == len(ours):
        # Lists of ImageNet's words differ in a few that two classes share, such as "crane".
        agreeing = sum(a == b for a, b in zip(their_keys, our_keys, strict=True))
        if agreeing >= 0.99 * len(ours):
            return list(range(len(ours)))
    counts = collections.Counter(our_keys)
    loose = {key: index for index, key in enumerate(our_keys) if counts[key] == 1}
    return [loose.get(k) if i is None else i for i, k in zip(found, their_keys, strict=True)]


def match_by_number(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """The same, by convention, where only one of the two has names. Check it with `reordered`."""
    if len(theirs) == len(ours):
        return list(range(len(ours)))
    if numbered(theirs):
        return positions(theirs, len(ours))
    synsets = list(imagenet.words())
    return match(theirs, synsets) if len(ours) == len(synsets) else [None] * len(theirs)


def positions(numbers: Sequence[str], count: int) -> list[int | None]:
    """Class numbers as indices among `count`. They start from 1 if they run up to `count`."""
    values = list(map(int, numbers))
    first = int(max(values) == count and min(values) > 0)
    return [value - first if value - first < count else None for value in values]


def reordered(truths: np.ndarray, guesses: np.ndarray) -> bool:
    """Whether a model's guesses would be clearly better if its classes were in another order."""
    if len(truths) >= 20 and np.mean(truths == guesses) < 0.05:
        return True
    cells = collections.Counter(zip(truths.tolist(), guesses.tolist(), strict=True))
    # Pairs each class with one output, the fullest cells of the confusion matrix first.
    pairs: dict[int, int] = {}
    taken = set()
    for truth, guess in sorted(cells, key=lambda cell: (-cells[cell], cell[0] != cell[1])):
        if truth not in pairs and guess not in taken:
            pairs[truth] = guess
            taken.add(guess)
    # A cell of one image shows nothing, and a single class that moves may just be a weak one.
    gains = [cells[t, g] - 1 - cells[t, t] for t, g in pairs.items() if t != g and cells[t, g] > 1]
    is_good = sum(cells[pair] for pair in pairs.items()) >= len(truths) / 2
    return is_good and len(gains) > 1 and sum(gains) >= max(2, len(truths) / 20)


def _keys(classes: Sequence[str]) -> list[str]:
    """Without case, underscores or leading zeros, and ImageNet's words without their synonyms."""
    known = {word.casefold() for word in imagenet.words().values()}
    names = [str(int(name)) for name in classes] if numbered(classes) else readable(classes)
    keys = (canonical(name).casefold().replace("_", " ") for name in names)
    return [first if (first := key.partition(",")[0]) in known else key for key in keys]


def numbered(classes: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in classes)
