"""Keras's own format."""

from pathlib import Path

import keras


def write(model: keras.Model, path: Path) -> None:
    model.save(path)
