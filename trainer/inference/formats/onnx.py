"""ONNX, through tf2onnx."""

import json
from pathlib import Path

import onnx
import tensorflow as tf
import tf2onnx

from pipeline.errors import InputError
from trainer.inference import folding
from trainer.inference.formats.saved_model import serve, signature
from trainer.weights.trained import TrainedModel


def write(trained: TrainedModel, path: Path, described: dict) -> None:
    """Each entry of the JSON file becomes one of the model's metadata."""
    model = folding.stock_model(trained)
    function = tf.function(lambda images: serve(model, images), autograph=False)
    converted, _ = tf2onnx.convert.from_function(function, signature(model))
    # The converter passes on what it does not know, and the file would then fail in the client.
    if unknown := {
        x.op_type for x in converted.graph.node if not onnx.defs.has(x.op_type, x.domain)
    }:
        raise InputError(f"ONNX cannot hold this model, which uses {', '.join(sorted(unknown))}.")
    onnx.helper.set_model_props(converted, {k: json.dumps(v) for k, v in described.items()})
    path.write_bytes(converted.SerializeToString())
