"""Class names: how they are shown, and which of a model's outputs a data set's classes mean."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset, Split, renumber
from pipeline.sources import imagenet, spreadsheet
from pipeline.sources.labels import canonical

log = logging.getLogger(__name__)

NAMING = "--class_names=FILE, which lists the numbered classes' names in order, one a line"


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


def head_for(
    ours: Sequence[str],
    theirs: Sequence[str],
    head: tuple[np.ndarray, np.ndarray],
    same_images: bool,
) -> tuple[np.ndarray, np.ndarray] | None:
    """A head for the classes `ours`, from one for `theirs`, if that knows any of them."""
    columns = match(ours, theirs)
    known = len(columns) - columns.count(None)
    # Numbers may stand for anything, so they count only where the data is the weights' own.
    is_own = same_images or known == len(theirs)
    if not known or (numbered(ours) and not is_own):
        return None
    log.info("The head keeps the %d of %d classes that it knows.", known, len(columns))
    # A new class starts as the average one: at zero it might outscore all the others.
    picks = [-1 if column is None else column for column in columns]
    kernel, bias = (np.concatenate([x, x.mean(-1, keepdims=True)], -1) for x in head)
    return kernel[:, picks], bias[picks]


def align_split(
    dataset: Dataset, split: Split, ours: tuple[str, ...], names: str
) -> tuple[tuple[str, ...], Split, bool]:
    """`align`, with the split's targets in terms of the model's classes."""
    used = np.flatnonzero(dataset.counts(split)).tolist()
    ours, indices, by_number = align(dataset.classes, ours, used, names)
    return ours, replace(split, targets=renumber(split.targets, indices)), by_number


def align(
    theirs: tuple[str, ...], ours: tuple[str, ...], used: list[int], names: str
) -> tuple[tuple[str, ...], list[int], bool]:
    """The model's classes, the index among them of each of `theirs`, and whether it is by number.

    Only the classes that are `used` must be among the model's. `names` is `--class_names`.
    """
    ours = _named(ours, names, is_model=True) if names and numbered(ours) else ours
    theirs = _named(theirs, names, is_model=False) if names and numbered(theirs) else theirs
    indices = match(theirs, ours)
    by_number = numbered(theirs) != numbered(ours) and any(indices[n] is None for n in used)
    indices = match_by_number(theirs, ours) if by_number else indices
    if unknown := [theirs[number] for number in used if indices[number] is None]:
        fix = f"Pass {NAMING}" if by_number else "Rename or remove it"
        raise InputError(
            f"The data has the class {unknown[0]!r}, which is not among the model's {len(ours):,} "
            f"({', '.join(readable(ours[:3]))}, ...). {fix}, or fine-tune with "
            "trainer.main --weights."
        )
    found = [index or 0 for index in indices]
    if by_number:
        log.warning(
            "Only the %s classes have names, so they are matched by number: the data's %r is taken "
            "for the model's %r. If that is wrong, pass %s.",
            "model's" if numbered(theirs) else "data's",
            theirs[used[-1]],
            readable(ours)[found[used[-1]]],
            NAMING,
        )
    return ours, found, by_number


def match_by_number(theirs: Sequence[str], ours: Sequence[str]) -> list[int | None]:
    """`match` by convention, where only one of the two has names. Check it with `reordered`."""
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


def _named(numbers: tuple[str, ...], given: str, is_model: bool) -> tuple[str, ...]:
    """The names of numbered classes. The data may have only some of those that are listed."""
    try:
        is_list = "," in given and not Path(given[:255]).is_file()
        lines = (
            given.split(",")
            if is_list
            else spreadsheet.decoded(Path(given).read_bytes())[0].splitlines()
        )
    except OSError as error:
        raise InputError(f"Cannot read {given}: {error.strerror}.") from None
    names = tuple(filter(None, map(str.strip, lines)))
    if len(names) == len(numbers):
        return names
    places = positions(numbers, len(names))
    if is_model or None in places:
        raise InputError(
            f"--class_names has {len(names):,} names, but the {'model' if is_model else 'data'} "
            f"has the classes {numbers[0]} to {numbers[-1]}."
        )
    return tuple(names[place or 0] for place in places)


def _keys(classes: Sequence[str]) -> list[str]:
    """Without case, underscores or leading zeros, and ImageNet's words without their synonyms."""
    known = {word.casefold() for word in imagenet.words().values()}
    names = [str(int(name)) for name in classes] if numbered(classes) else readable(classes)
    keys = (canonical(name).casefold().replace("_", " ") for name in names)
    return [first if (first := key.partition(",")[0]) in known else key for key in keys]


def numbered(classes: Sequence[str]) -> bool:
    return all(name.isdecimal() for name in classes)
