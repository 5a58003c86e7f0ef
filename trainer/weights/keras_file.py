"""Reads a `.keras` file in Keras's safe mode, as if it were a checkpoint."""

import logging
import zipfile
from pathlib import Path
from typing import Any

import keras

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.sources import imagenet
from pipeline.storage import delivery
from trainer.config import networks
from trainer.models import foreign, making
from trainer.models.blocks import by_name
from trainer.runs.checkpoint import Checkpoint
from trainer.tasks import known

log = logging.getLogger(__name__)


def read(path: Path) -> Checkpoint:
    """The model gets pixels from 0 to 255. An export's JSON file beside it gives the rest."""
    model, described = _load(path), delivery.read_json(f"{path}.json")
    shapes = getattr(model, "input_shape", None), getattr(model, "output_shape", None)
    if not all(isinstance(x, tuple) for x in shapes) or len(model.input_shape) != 4:
        raise InputError(f"{path} must take one batch of images, and give one tensor.")
    (_, height, width, channels), ending = model.input_shape, foreign.squashing(model)
    outputs = model.output_shape[-1]
    if len(model.output_shape) != 2 or not (ending or foreign.head_of(model, outputs)):
        log.info("%s has no head, so it can only be trained further.", path)
        model, ending, outputs = _with_head(model), "softmax", 1
    model = foreign.Foreign(
        foreign.without_squashing(model) if foreign.squashing(model) else model, outputs
    )
    names = described.get("classes") or (imagenet.words() if outputs == 1000 else range(outputs))
    is_values = described.get("classes") == [] or (outputs == 1 and not ending)
    task = "regression" if is_values else "multilabel" if ending == "sigmoid" else "classification"
    metadata = {
        "keras": {"source": networks.STORED, "config": model.config},
        "preprocessing": _preprocessing(sizes.of(height or 224, width or 224), channels, described),
        **known.untrained(task, list(map(str, names))),
        "white": 255.0,
    }
    return Checkpoint(
        metadata, {f"model/{k}": v.numpy() for k, v in by_name(model.weights).items()}
    )


def _load(path: Path) -> keras.Model:
    try:
        with zipfile.ZipFile(path) as file:
            making.from_config(
                file.read("config.json").decode(), "Import their module, and use Python."
            )
        return keras.saving.load_model(path, compile=False, safe_mode=True)
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, ValueError, OSError) as error:
        raise InputError(
            f"{path} is damaged, or is not a Keras 3 file: {str(error)[:300]}"
        ) from None


def _with_head(model: keras.Model) -> keras.Model:
    pool = [keras.layers.GlobalAveragePooling2D()] if len(model.output_shape) == 4 else []
    return keras.Sequential(
        [keras.Input(model.input_shape[1:]), model, *pool, keras.layers.Dense(1)]
    )


def _preprocessing(size: sizes.Size, channels: int, described: dict[str, Any]) -> dict[str, Any]:
    rule = described.get("resize", {})
    short = rule.get("short_side")
    return {
        "image_size": size,
        "channels": channels,
        "center_crop": min(sizes.sides(size)) / (short + 1e-6) if short else 0.0,
        "interpolation": rule.get("interpolation", "bilinear"),
        "pixel_range": rule.get("pixel_range"),
        "mean": [0.0],
        "std": [1.0],
    }
