"""Writes a data set as resized, shuffled TFRecord shards that TFDS can load."""

import io
import logging
import math
import os
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from pipeline.errors import InputError
from pipeline.images import crops, decode, jpeg
from pipeline.images.crops import PHOTO_SIDE
from pipeline.images.settings import LARGEST_DEFAULT_SIZE, MIN_CROP_AREA, Levels
from pipeline.index.dataset import NO_LABEL, ArraySplit, Dataset, FileSplit, Split, refuse_if_many
from pipeline.index.stored import store_index
from pipeline.runtime import machine, randomness, schema
from pipeline.runtime.schema import optional, setting
from pipeline.runtime.threads import in_threads
from pipeline.sources import datasets, pixels, records, tfds
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import store
from pipeline.storage.output import Output

log = logging.getLogger(__name__)

FORMAT = 2
NAME = "images"
FULL_DETAIL = crops.short_side_for(LARGEST_DEFAULT_SIZE, MIN_CROP_AREA)
_NOTE_SECONDS = 2.0  # A bucket takes only one write a second to the note of what is done.


@dataclass(frozen=True, kw_only=True)
class PrepareSettings(Levels, DataSettings):
    """The data, and how it is prepared."""

    output: str = optional("", "The folder to write to, which may be in a bucket.", resumable=True)
    short_side: int = optional(
        0,
        f"Larger images shrink to this short side. By default {FULL_DETAIL}, which keeps enough "
        "for the smallest default crop, and smaller JPEGs stay as they are.",
        at_least=1,
    )
    quality: int = setting(90, "JPEG quality.", at_least=1, at_most=100)
    shard_size: int = setting(4096, "Images in a shard.", at_least=1)

    def __post_init__(self) -> None:
        Levels.__post_init__(self)
        DataSettings.__post_init__(self)


def prepare(settings: PrepareSettings) -> None:
    """Writes the shards that are still missing, then the index and TFDS's metadata."""
    if not settings.output:
        raise InputError("Say where to write, with --output=DIR.")
    dataset = datasets.open_whole(settings)
    train = dataset.train
    some = pixels.some_images(train)
    is_deep = isinstance(train, ArraySplit) and train.images.dtype != np.uint8
    if is_deep or pixels.usual_channels(train, some) not in (1, 3):
        raise InputError(
            "Only grey or colour images can be prepared, and arrays only if they are of 8 bits. "
            "Train on these as they are."
        )
    if settings.data and Path(store.locate(settings.output)).is_relative_to(
        datasets.locate(settings.data)
    ):
        raise InputError(f"{settings.output} lies inside the data. Choose a folder beside it.")
    with Output(settings.output, settings) as output:
        dataset, state = _take_up(output, dataset, settings)
        if state is None:
            log.info("%s is already prepared.", settings.output)
            return
        plan = state["plan"]
        settings = replace(
            settings,
            pixel_range=tuple(plan.get("pixel_range") or ()),
            short_side=plan["short_side"],
        )
        plan["has_shrunk"] = any(side > settings.short_side for side in pixels.short_sides(train))
        output.write_json(tfds.UNFINISHED, state)
        skipped = {}
        for name, split in dataset.splits.items():
            skipped[name] = dataset.skipped[name] + _write_split(
                name, split, settings, output, state
            )
            refuse_if_many(skipped[name], len(split) + len(dataset.skipped[name]))
        _write_metadata(output, replace(dataset, skipped=skipped), state["shards"])
        output.write_json(tfds.RECORD, state["plan"])
        output.store.delete(tfds.UNFINISHED)
    log.info("Prepared. Train with --data=%s.", settings.output)


def _take_up(
    output: Output, whole: Dataset, settings: PrepareSettings
) -> tuple[Dataset, dict[str, Any] | None]:
    """The data with its hold-out, and what has been written so far, or None if all has."""
    state = output.read_json(tfds.UNFINISHED)
    earlier = state["plan"] if state else output.read_json(tfds.RECORD)
    if earlier is None and output.names():
        raise InputError(f"{output.url} is not empty. Choose a new --output.")
    version = min(earlier["format"], FORMAT) if earlier else FORMAT
    dataset = datasets.with_validation(whole, settings.holdout, by_name=version == 1)
    fixed = schema.fixed(schema.plain(settings), PrepareSettings)
    if not settings.pixel_range:
        found = earlier.get("pixel_range") if earlier else list(pixels.pixel_range(dataset))
        fixed["pixel_range"] = found or None
    fixed["short_side"] = settings.short_side or (earlier or {}).get("short_side", FULL_DETAIL)
    plan = {"format": version, **fixed, **dataset.fingerprint()}
    if changes := schema.differences(earlier or {}, plan):
        raise InputError(
            f"{output.url} was prepared otherwise: {'; '.join(changes)}. Choose a new --output."
        )
    return dataset, state or (None if earlier else {"plan": plan, "shards": {}})


def _write_split(
    name: str, split: Split, settings: PrepareSettings, output: Output, state: dict[str, Any]
) -> list[str]:
    """Returns the images that turned out to be unreadable."""

    def record(example: int) -> dict[str, records.Value] | str:
        try:
            image = encode(split, example, settings)
        except decode.Unreadable:
            return split.name(example)
        label = split.targets[example].tolist()
        if split.targets.ndim == 2 and split.targets.dtype.kind == "i":
            label = [number for number in label if number != NO_LABEL]
        return {"image": image, "label": label, "file_name": os.fsencode(split.name(example))}

    if not len(split):
        return []
    count, skipped = math.ceil(len(split) / settings.shard_size), []
    present, noted = output.names(), time.monotonic()
    with tqdm(
        desc=name, total=len(split), unit=" images", mininterval=0.1 if os.isatty(2) else 30
    ) as bar:
        for number, examples in enumerate(np.array_split(_shuffled(split), count)):
            shard = f"{NAME}-{name}.tfrecord-{number:05}-of-{count:05}"
            if shard in state["shards"] and shard in present:
                bar.update(len(examples))
            else:
                unreadable = []
                with output.writing(shard) as file:
                    for found in in_threads(record, examples.tolist(), 2 * machine.cores() + 4):
                        if isinstance(found, str):
                            unreadable.append(found)
                        else:
                            records.write(file, found)
                        bar.update()
                written = len(examples) - len(unreadable)
                state["shards"][shard] = {"split": name, "examples": written, "skipped": unreadable}
                if not output.is_remote or time.monotonic() - noted > _NOTE_SECONDS:
                    output.write_json(tfds.UNFINISHED, state)
                    noted = time.monotonic()
            skipped += state["shards"][shard]["skipped"]
    return skipped


def _shuffled(split: Split) -> np.ndarray:
    return randomness.permutation(0, 0, len(split))


def _written(source: Split, skipped: list[str], count: int) -> np.ndarray:
    """The `count` examples that the shards hold, in their order."""
    examples, gone = _shuffled(source), set(skipped)
    if count == len(source):
        return examples
    return examples[[source.name(example) not in gone for example in examples.tolist()]]


def _with_hashes_of(source: Split, written: Split, skipped: list[str]) -> Split:
    """Prepared images keep their originals' hashes, so that a model knows them in either form."""
    assert isinstance(written, FileSplit)
    rows = written.rows.copy()
    rows["content"] = source.hashes()[_written(source, skipped, len(written))]
    return replace(written, rows=rows)


def encode(split: Split, example: int, settings: PrepareSettings) -> bytes:
    """One image, upright and no larger than asked. Small ones lose nothing, as PNG."""
    if isinstance(split, ArraySplit):
        values = split.images[split.rows[example]]
    else:
        data = split.read(example)
        values = decode.decode(data, 2 * settings.short_side, settings.pixel_range)
        frame = settings.short_side == FULL_DETAIL and jpeg.plain_frame(data)
        if frame and min(frame.height, frame.width) <= FULL_DETAIL:
            return data
    image = decode.to_pillow(values)
    small, scale = min(image.size) < PHOTO_SIDE, settings.short_side / min(image.size)
    if scale < 1:
        size = round(image.width * scale), round(image.height * scale)
        image = image.resize(size, Image.Resampling.BICUBIC)
    file = io.BytesIO()
    if small or max(image.size) > 65_000:  # JPEG's sides end there.
        image.save(file, "PNG")
    else:
        image.save(file, "JPEG", quality=settings.quality)
    return file.getvalue()


def _write_metadata(output: Output, source: Dataset, shards: dict[str, Any]) -> None:
    library, volume = tfds.library(), output.volume()
    kinds = library.features
    label = kinds.Tensor(shape=(source.outputs,), dtype=np.float32)
    if source.classes:
        label = kinds.ClassLabel(names=source.classes)
        label = kinds.Sequence(label) if source.task == "multilabel" else label
    features = kinds.FeaturesDict(
        {"image": kinds.Image(), "label": label, "file_name": kinds.Text()}
    )
    sizes = {name: volume.size(f"{output.url}/{name}") for name in sorted(shards)}
    splits = [
        library.core.SplitInfo(
            split, [shards[name]["examples"] for name in own], sum(sizes[name] for name in own)
        )
        for split in source.splits
        if (own := [name for name in sizes if shards[name]["split"] == split])
    ]
    with tempfile.TemporaryDirectory() as scratch:
        # TFDS takes the version from the folder's name, and the rest from those of the shards.
        (folder := Path(scratch, output.url.rpartition("/")[2])).mkdir()
        for name in sizes:
            (folder / name).touch()
        library.folder_dataset.write_metadata(
            data_dir=folder,
            features=features,
            split_infos=splits,
            supervised_keys=("image", "label"),
            check_data=False,
        )
        for name in set(os.listdir(folder)) - sizes.keys():
            output.store.upload(folder / name, name)
    written = tfds.read_prepared(Tree(output.url, volume=output.volume()), "", source)
    train, validation = (
        _with_hashes_of(split, written.splits[name], source.skipped[name])
        for name, split in source.splits.items()
    )
    whole = replace(written, train=train, validation=validation)
    if source.groups is not None:  # There is no hold-out yet, and a later one must not part them.
        whole = replace(
            whole, groups=source.groups[_written(source.train, source.skipped["train"], len(train))]
        )
    with output.writing(tfds.INDEX) as file:
        store_index(file, whole.described(grouped_by=source.reading.grouped_by), sizes)
