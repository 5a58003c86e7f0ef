"""The Python entry point. It leaves TensorFlow unloaded until it is needed."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.errors import InputError
from pipeline.runtime import command, lazy, schema
from trainer.config.settings import GROUPS, Config

# Importing `trainer` stays quick, for `--help` and for the supervisor.
startup, request = lazy.Module("trainer.training.startup"), lazy.Module("trainer.training.request")
dry_run = lazy.Module("trainer.training.dry_run")


def train(
    config: Config,
    data: Sequence[Any] | Mapping[str, Any] | None = None,
    validation_data: Sequence[Any] | None = None,
) -> dict[str, Any]:
    """Trains, or resumes the run in `config.model_dir`, and returns what `result.json` holds.

    In place of `config.data`, `data` may be `(x, y)`, `((x, y), (x_val, y_val))` as
    `keras.datasets` returns it, or a mapping with the keys of an `.npz` file. Raises the
    exceptions of `pipeline.errors` where the command would exit with their status.
    """
    command.show_messages()
    arrays = _named_arrays(data, validation_data)
    given = schema.plain(config) | ({} if arrays is None else {"data": None})
    return startup.start(request.Request(schema.check(GROUPS, given), arrays))


def plan(config: Config) -> str:
    """What `--dry_run` prints."""
    return dry_run.plan(request.Request(schema.check(GROUPS, schema.plain(config))))


def _named_arrays(data: Any, validation: Any) -> dict[str, Any] | None:
    if data is None and validation is None:
        return None
    if validation is None and _is_pair(data) and all(isinstance(part, tuple) for part in data):
        data, validation = data
    if not (isinstance(data, Mapping) or _is_pair(data)) or not (
        validation is None or _is_pair(validation)
    ):
        raise InputError("Pass arrays as data=(x, y), and validation_data=(x, y) if there are any.")
    arrays = dict(data) if isinstance(data, Mapping) else {"x_train": data[0], "y_train": data[1]}
    return arrays | ({"x_val": validation[0], "y_val": validation[1]} if validation else {})


def _is_pair(value: object) -> bool:
    return isinstance(value, tuple | list) and len(value) == 2
