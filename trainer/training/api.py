"""The Python entry points. They leave TensorFlow unloaded until it is needed."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime import command, interruption, lazy, schema
from trainer.config import networks
from trainer.config.settings import GROUPS, Config

# Importing `trainer` stays quick, for `--help` and for the supervisor.
startup, request = lazy.Module("trainer.training.startup"), lazy.Module("trainer.training.request")
dry_run, extras = lazy.Module("trainer.training.dry_run"), lazy.Module("trainer.training.extras")
loaded, given_data = lazy.Module("trainer.inference.loaded"), lazy.Module("pipeline.sources.given")


def train(
    config: Config,
    data: Any = None,
    validation_data: Any = None,
    *,
    model: Callable | None = None,
    loss: Callable | None = None,
    augment: Callable | None = None,
    callbacks: Sequence[Any] = (),
) -> dict[str, Any]:
    """Trains, or resumes the run in `config.model_dir`, and returns what `result.json` holds.

    In place of `config.data`, `data` may be `(x, y)`, `((x, y), (x_val, y_val))` as
    `keras.datasets` returns it, a mapping with the keys of an `.npz` file, or a `tf.data.Dataset`.
    docs/python.md describes the rest. Raises the exceptions of `pipeline.errors` where the command
    would exit with their status.
    """
    command.show_messages()
    if not isinstance(config, Config):
        raise InputError(f"The first argument must be a trainer.Config, not {config!r}.")
    own, values = given_data.of(data, validation_data), schema.plain(config)
    values |= {} if own is None else {"data": None}
    values |= {} if model is None else {"model": networks.GIVEN}
    more = extras.Extras.of(model, loss, augment, callbacks)
    with interruption.allowed():
        return startup.start(request.Request(schema.check(GROUPS, values), own, more))


def load(weights: str | os.PathLike, **settings: Any) -> Any:
    """The model of `--weights`, with `predict`, `evaluate`, `classes` and `keras_model`.

    `settings` are flags that `trainer.predict` and `trainer.evaluate` share. For custom layers,
    `model` is the function that makes the model.
    """
    command.show_messages()
    return loaded.Loaded.of(weights, **settings)


def plan(config: Config) -> str:
    """What `--dry_run` prints."""
    return dry_run.plan(request.Request(schema.check(GROUPS, schema.plain(config))))
