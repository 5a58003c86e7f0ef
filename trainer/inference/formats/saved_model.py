"""TensorFlow's SavedModel, and the signature that the converted formats share with it."""

from collections.abc import Callable
from pathlib import Path

import keras
import tensorflow as tf

from trainer.inference import folding, graph_decoding
from trainer.weights.trained import TrainedModel

Outputs = dict[str, tf.Tensor]


def write(trained: TrainedModel, path: Path, described: dict) -> None:
    model, own = folding.stock_model(trained), trained.preprocessing
    labels = [label.encode(errors="backslashreplace") for label in described["labels"]]

    def serve_images(images: tf.Tensor) -> Outputs:
        """oneDNN can take hundreds of times longer over one image than over two."""
        count = tf.shape(images)[0]
        padded = tf.concat([images, images[: tf.maximum(2 - count, 0)]], 0)
        return {name: output[:count] for name, output in serve(model, padded).items()}

    def serve_files(files: tf.Tensor) -> Outputs:
        """Each image's classes come from the likeliest on."""
        spec = tf.TensorSpec(own.shape, tf.uint8)
        images = tf.map_fn(
            lambda file: graph_decoding.fitted(file, own), files, fn_output_signature=spec
        )
        if not labels:
            return serve_images(images)
        probabilities, indices = tf.math.top_k(serve_images(images)["probabilities"], len(labels))
        return {
            "labels": tf.gather(labels, indices),
            "probabilities": probabilities,
            "indices": indices,
        }

    archive = archive_of(model, serve_images)
    if own.channels in (1, 3):
        archive.add_endpoint(
            "serve_files", serve_files, [tf.TensorSpec([None], tf.string, "files")]
        )
    archive.write_out(str(path), verbose=False)


def archive_of(
    model: keras.Model, endpoint: Callable[[tf.Tensor], Outputs]
) -> keras.export.ExportArchive:
    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serving_default", endpoint, signature(model))
    return archive


def signature(model: keras.Model) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(model.input_shape, tf.uint8, "images")]


def serve(model: keras.Model, images: tf.Tensor) -> Outputs:
    """With inner functions inlined: Keras hands grouped convolutions to XLA, which clients lack."""
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        return {model.output_names[0]: model(images, training=False)}
    finally:
        tf.config.run_functions_eagerly(before)
