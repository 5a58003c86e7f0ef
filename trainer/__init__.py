"""A distributed ResNet trainer. docs/python.md describes these names."""

from trainer.callbacks.callback import Callback
from trainer.config.recipes import load_config
from trainer.config.settings import Config
from trainer.training.api import train

__all__ = ["Callback", "Config", "load_config", "train"]
