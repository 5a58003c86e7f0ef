"""TFRecord shards, read in place: the classic ImageNet ones, and any with usual key names."""

import logging
import re
from collections.abc import Mapping, Sequence

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.sources import labels, records
from pipeline.sources.listing import Listing, Window, gather
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree

log = logging.getLogger(__name__)

IMAGE_KEYS = ("image/encoded", "image", "image_raw")
LABEL_KEYS = ("image/class/label", "label", "class", "target")
_NAME_KEYS = ("image/class/synset", "image/class/text")
_FILE_KEYS = ("image/filename", "file_name")


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = tree.find(r"-\d+-of-\d+$|\.tfrec(ords?)?$")
    return read_shards(tree, tree.by_split(files), settings.task) if files else None


def read_shards(
    tree: Tree,
    splits: Mapping[str, list[str]],
    task: str,
    classes: Sequence[str] = (),
    keys: tuple[Sequence[str], Sequence[str]] = (IMAGE_KEYS, LABEL_KEYS),
) -> Dataset:
    """`classes` are those that the data declares; `keys` are an image's and a label's."""
    listings = {}
    for split, files in splits.items():
        if files and (of := re.search(r"-of-(\d+)", files[0])) and len(files) < int(of[1]):
            log.warning("Only %d of the %d %s shards are there.", len(files), int(of[1]), split)
        listings[split] = gather(lambda file: _scan(tree, file, task, *keys), files)
    if list(listings["validation"].labels) == ["number:-1:"]:  # A test split without labels.
        listings["validation"] = Listing()
    parts = {x: x.split(":", 2) for listing in listings.values() for x in listing.spellings()}
    kinds, named = {kind for kind, _, _ in parts.values()}, all(name for *_, name in parts.values())

    def relabelled(part: int) -> dict[str, Listing]:
        new = {label: found[part] for label, found in parts.items()}
        return {split: listing.relabel(new) for split, listing in listings.items()}

    if "values" in kinds:
        return labels.join_values(tree.root, relabelled(1), task)
    if classes or not named:
        return labels.join_numbered(tree.root, relabelled(1), classes)
    for split, listing in listings.items():
        _check_numbers(split, [parts[label] for label in listing.labels], tree.root)
    return labels.join(tree.root, relabelled(2))


def _scan(
    tree: Tree, file: str, task: str, image_keys: Sequence[str], label_keys: Sequence[str]
) -> Listing:
    """Labels are `kind:number:name`, since a record may have a number, a name or both."""
    listing, keys = Listing(), None
    with Window(tree.watch(file)) as window:
        for number, features in enumerate(records.scan(window)):
            keys = keys or [
                next((key.encode() for key in wanted if key.encode() in features), b"")
                for wanted in (image_keys, label_keys, _NAME_KEYS, _FILE_KEYS)
            ]
            span = records.first_bytes(window, features.get(keys[0]))
            try:
                target, name, member = (records.values(window, features.get(k)) for k in keys[1:])
            except IndexError:
                raise window.damaged(min(features.values())[0]) from None
            if not (span and target):
                raise InputError(
                    f"Record {number} of {window.path} needs an image ({', '.join(image_keys)}) "
                    f"and a label ({', '.join(label_keys)}), but has: "
                    f"{b', '.join(features).decode(errors='replace')}."
                )
            first = target[0]
            if isinstance(first, float) or (task == "regression" and isinstance(first, int)):
                label = f"values:{labels.spell_values(target)}:"
            elif len(target) > 1:
                raise labels.several_labels(f"Record {number} of {window.path}")
            elif isinstance(first, str):
                label = f"text::{first}"
            else:
                label = f"number:{first}:{name[0] if name else ''}"
            listing.add(
                window, file, label, "".join(map(str, member[:1])) or f"record {number}", span
            )
    return listing


def _check_numbers(split: str, found: list[list[str]], root: str) -> None:
    """Names decide, but numbers that contradict them mean that the records were written wrongly."""
    numbers: dict[str, str] = {}
    for _, number, name in found:
        if number.startswith("-") or numbers.setdefault(name, number) != number:
            raise InputError(
                f"The {split} split of {root} has the label {number} for the class {name!r}, which "
                "is out of range or not that of its other records."
            )
