"""Keras's own format."""

from pathlib import Path

from trainer.inference import folding
from trainer.weights.trained import TrainedModel


def write(trained: TrainedModel, path: Path, described: dict) -> None:
    folding.stock_model(trained).save(path)
