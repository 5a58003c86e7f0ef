"""A distributed ResNet trainer. docs/python.md describes these names."""

from pipeline.runtime import lazy
from trainer.config.recipes import load_config
from trainer.config.settings import Config
from trainer.training.api import load, train

__all__ = ["Callback", "Config", "load", "load_config", "train"]


def __getattr__(name: str) -> object:
    """`Callback` needs NumPy and Pillow, which would slow `--help`."""
    if name != "Callback":
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return lazy.Module("trainer.callbacks.callback").Callback
