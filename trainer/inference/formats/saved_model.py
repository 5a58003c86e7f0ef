"""TensorFlow's SavedModel, and the signature that the converted formats share with it."""

from pathlib import Path

import keras
import tensorflow as tf


def write(model: keras.Model, path: Path, pads: bool = True) -> None:
    """TensorFlow's oneDNN can take hundreds of times longer over one image, so it `pads` to two."""

    def serve_padded(images: tf.Tensor) -> dict[str, tf.Tensor]:
        count = tf.shape(images)[0]
        padded = tf.concat([images, images[: tf.maximum(2 - count, 0)]], 0)
        return {name: output[:count] for name, output in serve(model, padded).items()}

    archive = keras.export.ExportArchive()
    archive.track(model)
    endpoint = serve_padded if pads else lambda images: serve(model, images)
    archive.add_endpoint("serving_default", endpoint, signature(model))
    archive.write_out(str(path), verbose=False)


def signature(model: keras.Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(model.input_shape, tf.uint8, "images")]


def serve(model: keras.Model, images: tf.Tensor) -> dict[str, tf.Tensor]:
    return {model.output_names[0]: model(images, training=False)}
