"""A distributed ResNet trainer. See docs/training.md for `train`, `Config` and `load_config`."""

from trainer.api import train
from trainer.config import Config
from trainer.recipes import load_config

__all__ = ["Config", "load_config", "train"]
