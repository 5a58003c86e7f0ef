"""TFRecord shards, read in place: the classic ImageNet ones, and any with usual key names."""

import logging
import re
from collections.abc import Mapping, Sequence

from pipeline.errors import InputError
from pipeline.index.dataset import Dataset
from pipeline.sources import fields, records
from pipeline.sources.listing import Listing, gather
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree

log = logging.getLogger(__name__)

IMAGE_KEYS = ("image/encoded", "image", "image_raw")
LABEL_KEYS = ("image/class/label", "label", "labels", "class", "target", "tags")
_NAME_KEYS = ("image/class/synset", "image/class/text")
_FILE_KEYS = ("image/filename", "file_name")


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    files = tree.find(r"-\d+-of-\d+$|\.tfrec(ords?)?$")
    keys = IMAGE_KEYS, settings.target_columns[:1] or LABEL_KEYS
    if files and len(settings.target_columns) > 1:
        raise InputError("For TFRecords, --target_columns takes one feature, which may be a list.")
    return read_shards(tree, tree.by_split(files), settings, keys=keys) if files else None


def read_shards(
    tree: Tree,
    splits: Mapping[str, list[str]],
    settings: DataSettings,
    classes: Sequence[str] = (),
    keys: tuple[Sequence[str], Sequence[str]] = (IMAGE_KEYS, LABEL_KEYS),
) -> Dataset:
    """`classes` are those that the data declares; `keys` are an image's and a label's."""
    listings = {}
    for split, files in splits.items():
        if files and (of := re.search(r"-of-(\d+)", files[0])) and len(files) < int(of[1]):
            log.warning("Only %d of the %d %s shards are there.", len(files), int(of[1]), split)
        listings[split] = gather(tree, lambda x: _scan(tree, x, keys, settings.group_by), files)
    used = listings["validation"].notes | listings["train"].notes
    found = [label for listing in listings.values() for label in listing.spellings()]

    def relabelled(part: int) -> dict[str, Listing]:
        return {s: x.rename({label: label[part] for label in found}) for s, x in listings.items()}

    is_named = all(len(target) == len(names) for target, names in found) and any(
        x[1] for x in found
    )
    if is_named and not classes and settings.task != "regression":
        for split, listing in listings.items():
            _check_numbers(split, list(listing.labels), tree.root)
        dataset = fields.join(tree.root, relabelled(1), settings.task)
    else:
        dataset = fields.join(tree.root, relabelled(0), settings.task, classes)
    return dataset.described(
        layout=f"TFRecords, with labels from the feature {used.get('label')}.",
        grouped_by=(used.get("group") and f"the field {used['group']}") or "",
    )


def _scan(
    tree: Tree,
    file: str,
    wanted: tuple[Sequence[str], Sequence[str]],
    group_by: str,
) -> Listing:
    """Labels are (numbers, names), since a record may have either. It notes the keys in use."""
    listing, keys = Listing(), None
    with tree.volume.scan(tree.watch(file)) as window:
        for number, features in enumerate(records.scan(window)):
            if not keys:
                present = [key.decode(errors="replace") for key in features]
                names = [
                    next((x for x in own if x in present), "")
                    for own in (*wanted, _NAME_KEYS, _FILE_KEYS)
                ]
                names.append(fields.group_field(set(present) - set(names), group_by))
                listing.notes = {"label": names[1], "group": names[4]}
                keys = [name.encode() for name in names]
            span = records.first_bytes(window, features.get(keys[0]))
            try:
                target, name, member, group = (
                    records.values(window, features.get(k)) for k in keys[1:]
                )
            except IndexError:
                raise window.damaged(min(features.values())[0]) from None
            if not (span and keys[1]):
                raise InputError(
                    f"Record {number} of {window.path} needs an image ({', '.join(wanted[0])}) "
                    f"and a label ({', '.join(wanted[1])}), but has: "
                    f"{b', '.join(features).decode(errors='replace')}. Name the label's feature "
                    "with --target_columns."
                )
            own_name = str(member[0]) if member else f"record {number}"
            label = tuple(target), tuple(name)
            listing.add(window, file, label, own_name, span, str(group[0]) if group else "")
    return listing


def _check_numbers(split: str, found: list[tuple[tuple, tuple]], root: str) -> None:
    """Names decide, but numbers that contradict them mean that the records were written wrongly."""
    numbers: dict[str, object] = {}
    for number, name in (pair for label in found for pair in zip(*label, strict=True)):
        if str(number).startswith("-") or numbers.setdefault(name, number) != number:
            raise InputError(
                f"The {split} split of {root} has the label {number} for the class {name!r}, which "
                "is out of range or not that of its other records."
            )
