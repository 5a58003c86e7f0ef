"""LiteRT, which was TensorFlow Lite."""

import tempfile
from pathlib import Path

import keras
import tensorflow as tf

from pipeline.runtime import machine
from trainer.inference.formats import saved_model


def write(model: keras.Model, path: Path) -> None:
    with tempfile.TemporaryDirectory() as saved, machine.muted_stderr():
        saved_model.write(model, Path(saved), pads=False)
        path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(saved).convert())
