"""A client that knows only an export and its JSON file: python -I serve.py FORMAT PATH IMAGE..."""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

sys.modules |= {"trainer": None, "pipeline": None}  # Importing either now fails.


def decoded(file, channels, pixel_range):
    """Upright, in 8 bits, with white behind transparent parts, and grey or RGB."""
    image = ImageOps.exif_transpose(Image.open(file))
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these to white.
        levels = np.interp(np.asarray(image), pixel_range or (0, 65535), (0, 255))
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")


def resized(image, rule, height, width):
    h, w = height, width
    if rule["short_side"]:
        h, w = rule["cover"] if height != width else [rule["short_side"]] * 2
        h, w = max(h, image.height * w // image.width), max(w, image.width * h // image.height)
    left, top = round((w - width) / 2), round((h - height) / 2)
    image = image.resize((w, h), Image.Resampling[rule["interpolation"].upper()])
    return np.atleast_3d(image.crop((left, top, left + width, top + height)))


def saved_model(path, images, output):
    import tensorflow as tf

    model = tf.saved_model.load(path, tags=["serve"])
    serve = model.signatures["serving_default"]
    parts = np.array_split(images, min(len(images), 2))  # One image alone is padded inside.
    return np.concatenate([serve(images=part)[output] for part in parts])


def keras(path, images, output):
    import keras

    model = keras.saving.load_model(path)
    assert not any("Norm" in type(layer).__name__ for layer in model.layers)
    # oneDNN can take hundreds of times longer over one image than over two.
    return model(np.concatenate([images, images[:1]]))[:-1]


def onnx(path, images, output):
    import onnxruntime

    return onnxruntime.InferenceSession(path).run([output], {"images": images})[0]


def litert(path, images, output):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(path).get_signature_runner("serving_default")(images=images)[output]


if __name__ == "__main__":
    kind, path, *files = sys.argv[1:]
    beside = (
        Path(path, "assets.extra/model.json") if kind == "saved_model" else Path(f"{path}.json")
    )
    facts = json.loads(beside.read_text())
    (_, *size, channels), labels = facts["input"]["shape"], facts["labels"]
    rule = facts["resize"]
    images = np.stack(
        [resized(decoded(x, channels, rule["pixel_range"]), rule, *size) for x in files]
    )
    rows = np.asarray(globals()[kind](path, images, facts["output"]["name"])).tolist()
    print(json.dumps([dict(zip(labels, row, strict=True)) if labels else row for row in rows]))
