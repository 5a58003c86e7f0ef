"""ONNX, through tf2onnx."""

from pathlib import Path

import keras
import tensorflow as tf
import tf2onnx

from trainer.inference.formats.saved_model import serve, signature


def write(model: keras.Model, path: Path) -> None:
    function = tf.function(lambda images: serve(model, images), autograph=False)
    tf2onnx.convert.from_function(function, signature(model), output_path=str(path))
