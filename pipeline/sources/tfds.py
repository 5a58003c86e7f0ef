"""TFDS: `tfds:NAME`, which TFDS downloads and prepares, and its folders, read in place."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from pipeline.errors import Failure, InputError
from pipeline.index.dataset import Dataset
from pipeline.index.stored import load_index
from pipeline.runtime import machine
from pipeline.sources import tfrecords
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree

SCHEME = "tfds:"
INDEX = "index.npz"  # `pipeline.prepare` leaves one beside its shards,
UNFINISHED = "prepare.unfinished.json"  # and this until it has written them all,
RECORD = "prepare.json"  # and then this.


def library() -> ModuleType:
    """TFDS, imported only when it is needed, because that takes seconds."""
    machine.import_tensorflow()
    import tensorflow_datasets

    return tensorflow_datasets


def fetch(name: str) -> str:
    """The folder of a TFDS data set, under TFDS_DATA_DIR, prepared first if need be."""
    try:
        builder = library().builder(name.removeprefix(SCHEME))
        if not builder.is_prepared():
            builder.download_and_prepare(file_format="tfrecord")
    except Exception as error:  # Each data set's own code may raise anything.
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        reason = " ".join(line for line in lines if not line.startswith("- "))
        kind = Failure if isinstance(error, OSError) else InputError  # As a download that failed.
        raise kind(f"TFDS cannot provide {name}: {reason[:600]}") from None
    return str(builder.data_dir)


def read(tree: Tree, settings: DataSettings) -> Dataset | None:
    if UNFINISHED in tree.entries().files:
        raise InputError(f"{tree.root} is only partly prepared. Run pipeline.prepare again.")
    found = [os.path.dirname(path) for path in tree.find(r"^dataset_info\.json$")]
    found = [folder for folder in found if "features.json" in tree.entries(folder).files]
    if len(found) > 1:
        raise InputError(f"{tree.root} has several data sets. Pass one: {', '.join(found)}.")
    if not found:
        return None
    folder = tree.path(found[0]).rstrip("/")
    stored = load_index(lambda: tree.volume.open(f"{folder}/{INDEX}"), folder)
    if tree.wants_test or not (stored and _holds(stored.stamps, tree, found[0])):
        dataset = read_folder(tree, found[0], settings)
    elif stored.format == 1:  # Its rows lack content hashes, so the shards are scanned.
        dataset = read_prepared(tree, found[0], stored.dataset)
    else:
        dataset = stored.dataset
    tree.watch(record := os.path.join(found[0], RECORD))
    if not tree.is_file(record):
        return dataset
    try:
        plan = dict(json.loads(tree.read(record)))
    except ValueError, TypeError:
        raise InputError(f"{tree.path(record)} is damaged. Copy it again.") from None
    dataset = replace(dataset, pixel_range=tuple(plan.get("pixel_range") or ()))
    shrunk_to = plan.get("short_side", 0) * plan.get("has_shrunk", True)
    return dataset.described(layout="Shards that pipeline.prepare wrote.", shrunk_to=shrunk_to)


def read_prepared(tree: Tree, folder: str, known: Dataset) -> Dataset:
    """The shards of `pipeline.prepare`, with the class names and skipped files of `known`."""
    scanned = read_folder(tree, folder, DataSettings(task=known.task))
    return replace(scanned, classes=known.classes, skipped=known.skipped)


def _holds(sizes: dict[str, int], tree: Tree, folder: str) -> bool:
    """Goes by sizes alone, since the index travels with copies of its shards."""
    paths = {tree.watch(os.path.join(folder, name)): size for name, size in sizes.items()}
    return all((tree.volume.stamp(path) or [-1])[0] == size for path, size in paths.items())


def read_folder(tree: Tree, folder: str, settings: DataSettings) -> Dataset:
    tfds, path = library(), tree.path(folder)
    with tempfile.TemporaryDirectory() as copy:  # TFDS cannot read from our volumes.
        for name in tree.entries(folder).files:
            tree.watch(own := os.path.join(folder, name))
            if name.endswith((".json", ".txt")):
                Path(copy, name).write_bytes(tree.read(own))
        try:
            info = tfds.builder_from_directory(copy).info
        except Exception as error:  # From JSON, protobuf or a feature's own parser.
            reason = str(error).replace(copy, path)[:300]
            raise InputError(f"TFDS cannot open {path}: {reason}") from None
    if info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raise InputError(
            f"{path} is in {info.file_format.value}. Prepare it with file_format=tfrecord."
        )
    features, supervised = dict(info.features.items()), info.supervised_keys or ()
    ranked = [
        key
        for key in (*settings.target_columns, *supervised, "label", "labels")
        if isinstance(key, str) and key in features
    ]
    images = [key for key in (*ranked, *features) if isinstance(features[key], tfds.features.Image)]
    targets = [key for key in ranked if key not in images]
    targets += [key for key, kind in features.items() if isinstance(kind, tfds.features.ClassLabel)]
    if not images or not targets or not set(settings.target_columns) <= set(targets[:1]):
        raise InputError(f"{path} needs an image and a label, but has: {', '.join(features)}.")
    splits = {
        split: [
            os.path.join(folder, file) for name in names[:1] for file in info.splits[name].filenames
        ]
        for split, names in tree.by_split(sorted(info.splits, key=len)).items()
    }
    label = features[targets[0]]
    if isinstance(label, tfds.features.Sequence):
        label = label.feature
        settings = (
            replace(settings, task=settings.task or "multilabel")
            if isinstance(label, tfds.features.ClassLabel)
            else settings
        )
    classes = label.names if isinstance(label, tfds.features.ClassLabel) else ()
    dataset = tfrecords.read_shards(tree, splits, settings, classes, (images[:1], targets[:1]))
    return dataset.described(layout=f"A TFDS data set, with labels from the feature {targets[0]}.")
