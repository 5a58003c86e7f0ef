"""Typed settings: declares dataclass fields, and checks YAML values and flag text against them."""

import dataclasses
import difflib
import math
import operator
import os
import types
import typing
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, TypeVar

from pipeline.errors import InputError

T = TypeVar("T")

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_UNSET = ("", "~", "null", "auto")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def setting(default: Any, doc: str, *, resumable: bool = False, **bounds: float) -> Any:
    """A dataclass field with its help text and `_BOUNDS`. A resume may change a `resumable` one."""
    metadata = {"doc": doc, "resumable": resumable, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def options(kind: Any) -> tuple[Any, ...]:
    """The members of a union, or the type alone."""
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    return typing.get_args(kind) if is_union else (kind,)


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(str(word), known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def parse(cls: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Builds the dataclass `cls` from plain values, or raises InputError naming the setting."""
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    parsed = {}
    for key, value in values.items():
        if key not in fields:
            raise InputError(f"There is no setting '{prefix}{key}'. {suggest(key, fields)}")
        parsed[key] = _convert(value, fields[key].type, prefix + key)
        _check_bounds(parsed[key], fields[key].metadata["bounds"], prefix + key)
    return cls(**parsed)


def plain(value: Any) -> Any:
    """The inverse of `parse`: dicts, lists and scalars, as YAML and JSON hold them."""
    if dataclasses.is_dataclass(value):
        return {name: plain(item) for name, item in vars(value).items()}
    return [plain(item) for item in value] if isinstance(value, tuple) else value


def _check_bounds(value: Any, bounds: Mapping[str, float], name: str) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        for bound, limit in bounds.items():
            if number is not None and not _BOUNDS[bound](number, limit):
                raise InputError(f"{name} must be {bound.replace('_', ' ')} {limit}, not {number}.")


def _convert(value: Any, kind: Any, name: str) -> Any:
    kinds = [option for option in options(kind) if option is not types.NoneType]
    if value is None or (isinstance(value, str) and value.lower() in _UNSET):
        if len(kinds) < len(options(kind)):
            return None
        if not value:
            raise InputError(f"{name} needs a value.")
    nested = dataclasses.is_dataclass(value) or isinstance(value, Mapping)
    kind = kinds[-1] if nested else kinds[0]
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        if isinstance(value, list | tuple):
            keys = [field.name for field in dataclasses.fields(kind)]
            if len(value) != len(keys):
                raise InputError(f"{name} must be [{', '.join(keys)}], not {value}.")
            value = dict(zip(keys, value, strict=True))
        elif not nested:
            raise InputError(f"{name} must be a mapping of settings, not {value!r}.")
        return parse(kind, plain(value), f"{name}.")
    if typing.get_origin(kind) is tuple:
        items = value.strip("[]() ").split(",") if isinstance(value, str) else value
        items = items if isinstance(items, list | tuple) else [items]
        if not items:
            raise InputError(f"{name} needs at least one value.")
        return tuple(_convert(item, typing.get_args(kind)[0], name) for item in items)
    if typing.get_origin(kind) is Literal:
        value = str(value).lower()
        if value not in typing.get_args(kind):
            raise InputError(f"{name} cannot be {value!r}. {suggest(value, typing.get_args(kind))}")
        return value
    return _scalar(value, kind, name)


def _scalar(value: Any, kind: Any, name: str) -> Any:
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and str(value).lower() in _TRUTHS:
        return _TRUTHS[str(value).lower()]
    if kind in (int, float) and not isinstance(value, bool):
        with suppress(TypeError, ValueError, OverflowError):
            number = float(value)
            if math.isfinite(number) and kind(number) == number:
                return kind(number)
    raise InputError(f"{name} must be {_WANTED[kind]}, not {value!r}.")


def describe(field: dataclasses.Field[Any]) -> str:
    """A setting's help: its text, then its choices and its default."""
    literals = [kind for kind in options(field.type) if typing.get_origin(kind) is Literal]
    choices = [f"One of: {', '.join(typing.get_args(kind))}." for kind in literals]
    default = [] if field.default is None else [f"Default: {str(plain(field.default)).lower()}."]
    return " ".join([field.metadata["doc"], *choices, *default])


def fixed(settings: Any) -> dict[str, Any]:
    """The plain values of the settings that a resume may not change."""
    fields = (field for field in dataclasses.fields(settings) if not field.metadata["resumable"])
    return {field.name: plain(getattr(settings, field.name)) for field in fields}


def differences(
    before: dict[str, Any], now: dict[str, Any], form: str = "was {}, and is now {}"
) -> list[str]:
    """A phrase for each key that both have, with different values."""
    phrases = []
    for name, new in now.items():
        old = before.get(name, new)
        if name == "classes" and set(old) != set(new):
            gone, added = sorted(set(old) - set(new)), sorted(set(new) - set(old))
            phrases.append(f"classes removed: {gone[:5]}, added: {added[:5]}")
        elif old != new:
            phrases.append(f"{name} {form.format(str(old)[:200], str(new)[:200])}")
    return phrases
