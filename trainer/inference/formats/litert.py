"""LiteRT, which was TensorFlow Lite."""

import json
import tempfile
import zipfile
from pathlib import Path

import tensorflow as tf
from tensorflow.lite.python.convert_phase import ConverterError

from pipeline.errors import InputError
from pipeline.runtime import machine
from trainer.inference import folding
from trainer.inference.formats import saved_model
from trainer.weights.trained import TrainedModel


def write(trained: TrainedModel, path: Path, described: dict) -> None:
    """LiteRT's way to carry files is a zip archive after the model."""
    model = folding.stock_model(trained)
    with tempfile.TemporaryDirectory() as saved, machine.muted_stderr():
        archive = saved_model.archive_of(model, lambda images: saved_model.serve(model, images))
        archive.write_out(saved, verbose=False)
        try:
            path.write_bytes(tf.lite.TFLiteConverter.from_saved_model(saved).convert())
        except ConverterError as error:
            raise InputError(
                f"LiteRT cannot hold this model: {str(error).strip()[-400:]}"
            ) from None
    lines = "".join(f"{' '.join(label.splitlines())}\n" for label in described["labels"])
    with zipfile.ZipFile(path, "a") as files:
        files.writestr("labels.txt", lines.encode(errors="backslashreplace"))
        files.writestr("model.json", json.dumps(described))
