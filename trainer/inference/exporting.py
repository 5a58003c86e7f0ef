"""Writes a model in one of `FORMATS`, with a JSON file that tells a client how to use it."""

import importlib
import importlib.util
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.runtime import machine, schema
from pipeline.runtime.schema import optional
from pipeline.storage import delivery, files, store
from trainer.tasks import class_names
from trainer.weights.opening import WeightsSettings, open_weights
from trainer.weights.trained import TrainedModel

FORMAT = 1  # Of the JSON file.


class Format(NamedTuple):
    """A module in `formats/`, its files' ending (none for a folder), and a package it needs.

    A folder has the JSON file `inside`.
    """

    module: str
    suffix: str = ""
    needs: str = "tensorflow"
    inside: str = "assets.extra/model.json"


FORMATS = {
    "saved_model": Format("saved_model"),
    "keras": Format("keras_file", ".keras"),
    "onnx": Format("onnx", ".onnx", needs="tf2onnx"),
    "litert": Format("litert", ".tflite"),
    "safetensors": Format("timm_folder", inside="model.json"),
}


@dataclass(frozen=True, kw_only=True)
class ExportSettings(WeightsSettings):
    """The model, and what to make of it."""

    format: str = optional(
        "", f"One of: {', '.join(FORMATS)}. By default by the end of --output, else saved_model."
    )
    output: str = optional(
        "", "The file, or for saved_model and safetensors the folder. It may be in a bucket."
    )


def export(settings: ExportSettings) -> tuple[str, str]:
    """Returns where the model and its JSON file are."""
    if not settings.output:
        raise InputError("No place to write was given. Pass --output=PATH.")
    output = store.locate(settings.output)
    chosen = _choose(settings.format.lower(), output)
    parent, name = store.parent_and_name(output) if chosen.suffix else (output, "")
    beside = f"{name}.json" if name else chosen.inside
    is_earlier = {"format", "input", "resize"} <= delivery.read_json(f"{parent}/{beside}").keys()
    for path in (output, f"{parent}/{beside}"):
        if not is_earlier and delivery.exists(path):
            raise InputError(
                f"{path} exists, and is not an earlier export. Choose another --output."
            )
    trained = open_weights(settings).for_pixels(255.0)
    with delivery.into(parent) as folder, files.writing(Path(output)):
        machine.import_tensorflow()
        writer = importlib.import_module(f"{__package__}.formats.{chosen.module}")
        writer.write(trained, folder / name, described := describe(trained))
        (folder / beside).parent.mkdir(exist_ok=True)
        (folder / beside).write_text(json.dumps(described, indent=2) + "\n")
    return output, f"{parent}/{beside}"


def _choose(given: str, output: str) -> Format:
    if given and given not in FORMATS:
        raise InputError(f"format cannot be {given!r}. {schema.suggest(given, FORMATS)}")
    by_suffix, suffix = (
        {x.suffix: name for name, x in FORMATS.items() if x.suffix},
        Path(output).suffix,
    )
    named = by_suffix.get(suffix)
    kind = given or named or "saved_model"
    chosen = FORMATS[kind]
    # `model.v2` and `resnet-1.0` are folders' names, but `model.pt` asks for another format.
    if not (named or chosen.suffix) and re.fullmatch(r"\.([a-z]+|h5|hdf5)", suffix, re.I):
        raise InputError(
            f"There is no export format for {suffix}. End --output with {', '.join(by_suffix)}, or "
            "for a SavedModel or --format=safetensors name a folder without an ending."
        )
    if named != kind and (named or kind == "keras"):  # Keras opens a file only under its ending.
        wanted = f"a name that ends in {chosen.suffix}" if chosen.suffix else "a folder's name"
        raise InputError(f"For the format {kind}, --output needs {wanted}.")
    if not importlib.util.find_spec(chosen.needs):
        raise InputError(f"The format {kind} needs its converter: pip install {chosen.needs}")
    return chosen


def describe(trained: TrainedModel) -> dict[str, Any]:
    """What a client needs to know, beside the model."""
    own = trained.preprocessing
    height, width, _ = own.shape
    cover = [int(side / own.center_crop) for side in (height, width)] if own.center_crop else None
    size = f"{height} pixels high and {width} wide"
    rule = (
        f"Resize it, keeping its shape and rounding down, until it is just {cover[0]} high and "
        f"{cover[1]} wide or more, and cut out the middle, {size}"
        if cover
        else f"Stretch the whole image until it is {size}"
    )
    scale = "to 8 bits"
    if own.pixel_range:
        scale += " (if it is not of 8 bits, linearly from pixel_range, clipping what lies outside)"
    return {
        "format": FORMAT,
        "input": {
            "name": "images",
            "dtype": "uint8",
            "shape": [None, *own.shape],
            "channels": {1: "grey", 3: "RGB"}.get(own.channels, "as in training"),
        },
        "resize": {
            "cover": cover,
            "short_side": cover and min(cover),
            "size": height if height == width else [height, width],
            "interpolation": own.interpolation,
            "pixel_range": list(own.pixel_range) or None,
            "rule": f"Turn the image upright by its EXIF orientation, scale it {scale}, put white "
            f"behind transparent parts, and convert it to the input's channels. {rule}. Use an "
            f"antialiased {own.interpolation} filter, such as Pillow's. The model normalises the "
            "pixels.",
        },
        "output": {"name": trained.task.output_name, "shape": [None, trained.task.outputs]},
        "classes": list(trained.task.classes),
        "labels": class_names.readable(trained.task.classes),
    }
