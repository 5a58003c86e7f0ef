"""Writes a model that serves without this package: uint8 pixels in, probabilities out.

python -m trainer.export --weights=runs/default --format=saved_model --output=serving/resnet/1
python -m trainer.export --weights=runs/default --format=onnx --output=resnet.onnx
"""

import importlib.util
import json
import logging
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pipeline import command, datasets, delivery, files, machine, schema
from pipeline.errors import InputError
from pipeline.schema import setting
from trainer import classes
from trainer.weights import Trained, WeightsSettings, open_weights

log = logging.getLogger("trainer.export")

FORMAT = 1
SUFFIXES = {"keras": ".keras", "onnx": ".onnx", "litert": ".tflite"}


@dataclass(frozen=True, kw_only=True)
class ExportSettings(WeightsSettings):
    """The model, and what to make of it."""

    format: Literal["saved_model", "keras", "onnx", "litert"] | None = setting(
        None, "What to write. By default by the end of --output, else saved_model."
    )
    output: str | None = setting(None, "The file, or for saved_model the folder. May be gs://.")


def main(given: dict[str, Any]) -> None:
    settings = schema.parse(ExportSettings, given)
    if not settings.output:
        raise InputError("No place to write was given. Pass --output=PATH.")
    output = datasets.locate_path(settings.output)
    named = next((kind for kind, suffix in SUFFIXES.items() if output.endswith(suffix)), None)
    kind = settings.format or named or "saved_model"
    suffix = Path(output).suffix
    # `model.v2` and `resnet-1.0` are folders' names, but `model.pt` asks for another format.
    if not named and kind == "saved_model" and re.fullmatch(r"\.([a-z]+|h5|hdf5)", suffix, re.I):
        raise InputError(
            f"There is no export format for {suffix}. End --output with "
            f"{', '.join(SUFFIXES.values())}, or for a SavedModel name a folder without an ending."
        )
    if (named and named != kind) or (kind == "keras" and not named):
        wanted = f"a name that ends in {SUFFIXES[kind]}" if kind in SUFFIXES else "a folder's name"
        raise InputError(f"For the format {kind}, --output needs {wanted}.")
    if kind == "onnx" and not importlib.util.find_spec("tf2onnx"):
        raise InputError(
            "ONNX needs its converter: pip install tf2onnx (this package's onnx extra)."
        )
    parent, _, name = output.rpartition("/")
    if kind == "saved_model":
        parent, name, facts = output, "", "assets.extra/model.json"
    else:
        facts = f"{name}.json"
    is_earlier = {"format", "input", "resize"} <= delivery.read_json(f"{parent}/{facts}").keys()
    for path in (output, f"{parent}/{facts}"):
        if not is_earlier and delivery.exists(path):
            raise InputError(
                f"{path} exists, and is not an earlier export. Choose another --output."
            )
    trained = open_weights(settings).for_pixels(255.0)
    with delivery.into(parent) as folder, files.writing(Path(output)):
        write(trained, kind, folder / name)
        (folder / facts).parent.mkdir(exist_ok=True)
        (folder / facts).write_text(json.dumps(describe(trained), indent=2) + "\n")
    log.info("Wrote %s. Its class names and resize rule are in %s/%s.", output, parent, facts)


def write(trained: Trained, kind: str, path: Path) -> None:
    machine.import_tensorflow()
    import tensorflow as tf

    from trainer import folded

    model = folded.stock_model(trained)
    if kind == "keras":
        model.save(path)
        return
    signature = [tf.TensorSpec(model.input_shape, tf.uint8, "images")]

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        if kind != "saved_model":
            return {model.output_names[0]: model(images, training=False)}
        # TensorFlow's oneDNN can take hundreds of times longer over one image than over two.
        count = tf.shape(images)[0]
        padded = tf.concat([images, images[: tf.maximum(2 - count, 0)]], 0)
        return {model.output_names[0]: model(padded, training=False)[:count]}

    if kind == "onnx":
        import tf2onnx

        function = tf.function(serve, autograph=False)
        tf2onnx.convert.from_function(function, signature, output_path=str(path))
        return
    import keras

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", serve, signature)
    if kind == "saved_model":
        archive.write_out(str(path), verbose=False)
        return
    with tempfile.TemporaryDirectory() as saved, machine.muted_stderr():
        archive.write_out(saved, verbose=False)
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(saved).convert())


def describe(trained: Trained) -> dict[str, Any]:
    """What a client needs to know, beside the model."""
    view, size = trained.view, trained.view.image_size
    short_side = int(size / view.center_crop) if view.center_crop else None
    rule = (
        f"Resize the short side to {short_side}, rounding the long side down, and cut out the "
        f"middle {size} x {size}"
        if short_side
        else f"Stretch the whole image to {size} x {size}"
    )
    output = "probabilities" if trained.classes else "values"
    return {
        "format": FORMAT,
        "input": {
            "name": "images",
            "dtype": "uint8",
            "shape": [None, size, size, view.channels],
            "channels": {1: "grey", 3: "RGB"}.get(view.channels, "as in training"),
        },
        "resize": {
            "short_side": short_side,
            "size": size,
            "interpolation": view.interpolation,
            "rule": "Turn the image upright by its EXIF orientation, scale it to 8 bits, put white "
            f"behind transparent parts, and convert it to the input's channels. {rule}. Use an "
            f"antialiased {view.interpolation} filter, such as Pillow's. The model normalises the "
            "pixels.",
        },
        "output": {"name": output, "shape": [None, trained.outputs]},
        "classes": list(trained.classes),
        "labels": classes.readable(trained.classes),
    }


if __name__ == "__main__":
    command.run(main, __doc__, command.define_flags(ExportSettings))
