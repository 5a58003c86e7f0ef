"""Settings as typed groups, and the checking of flags and YAML values against them.

A group is a frozen dataclass whose fields come from `setting`, `optional` or `derived`. Flags,
recipes and stored runs hold flat `Values`, from which `build` makes a group that holds no None.

pydantic could do the conversions, but rewording its errors for users takes more code than this.
"""

import dataclasses
import difflib
import math
import operator
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

from pipeline.errors import InputError

Field = dataclasses.Field[Any]
Values = dict[str, Any]  # By the settings' names. A setting that is left open is absent.

_BOUNDS = {
    "at_least": operator.ge,
    "above": operator.gt,
    "at_most": operator.le,
    "below": operator.lt,
}
_WANTED = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_OPEN = ("", "~", "null", "auto")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def setting(default: object, doc: str, *, resumable: bool = False, **bounds: float) -> Any:
    """A field with a default, a help text and `_BOUNDS`. A resume may change a `resumable` one."""
    return _field(default, False, doc, resumable, bounds)


def optional(empty: object, doc: str, *, resumable: bool = False, **bounds: float) -> Any:
    """A field that may be left open. The group then holds `empty`, which is stored as null."""
    return _field(empty, True, doc, resumable, bounds)


def repeated(doc: str) -> Any:
    """A field of texts, whose flag may be given several times."""
    field = optional((), f"{doc} It may be given several times.")
    return dataclasses.field(default=(), metadata=field.metadata | {"repeats": True})


def parsed_by(parse: Callable[[object, str], object], field: Any) -> Any:
    """The same field, whose values `parse` checks and converts. It also gets the field's name."""
    return dataclasses.field(default=field.default, metadata=field.metadata | {"parse": parse})


def derived(doc: str, *, resumable: bool = False, **bounds: float) -> Any:
    """A field that may be left open, and is then worked out before its group is built."""
    return _field(dataclasses.MISSING, True, doc, resumable, bounds)


def _field(
    default: object, may_be_open: bool, doc: str, resumable: bool, bounds: dict[str, float]
) -> Any:
    metadata = {"may_be_open": may_be_open, "doc": doc, "resumable": resumable, "bounds": bounds}
    return dataclasses.field(default=default, metadata=metadata)


def fields(*groups: type) -> dict[str, Field]:
    return {field.name: field for group in groups for field in dataclasses.fields(group)}


def flat_class(*groups: type) -> type:
    """One dataclass with the fields of all groups, in which those left open are None."""
    specifications = []
    for name, field in fields(*groups).items():
        kind: Any = field.type
        is_open = field.metadata["may_be_open"]
        specifications.append((name, kind | None, None) if is_open else (name, kind, field.default))
    return dataclasses.make_dataclass("Flat", specifications, frozen=True, kw_only=True)


def check(groups: Sequence[type], given: Mapping[str, object], prefix: str = "") -> Values:
    """Converts text and plain values to the settings' types, or raises InputError naming one."""
    known, values = fields(*groups), {}
    for key, value in given.items():
        if key not in known:
            raise InputError(f"There is no setting '{prefix}{key}'. {suggest(key, known)}")
        metadata = known[key].metadata
        if metadata["may_be_open"] and _is_open(value):
            continue
        if "parse" in metadata:
            values[key] = metadata["parse"](value, prefix + key)
        else:
            values[key] = _convert(value, known[key].type, prefix + key)
            _check_bounds(values[key], metadata["bounds"], prefix + key)
    return values


def build[T](group: type[T], values: Mapping[str, object]) -> T:
    """The group, from those of the checked `values` that belong to it."""
    return group(**{name: values[name] for name in fields(group) if name in values})


def parse[T](group: type[T], given: Mapping[str, object], prefix: str = "") -> T:
    return build(group, check([group], given, prefix))


def plain(value: Any) -> Any:
    """The inverse of `parse`: dicts, lists and scalars, as YAML and JSON hold them."""
    if not dataclasses.is_dataclass(value):
        return [plain(item) for item in value] if isinstance(value, tuple) else value
    found = {}
    for name, field in fields(type(value)).items():
        is_open = field.metadata.get("may_be_open") and getattr(value, name) == field.default
        found[name] = None if is_open else plain(getattr(value, name))
    return found


def fixed[T](values: Mapping[str, T], *groups: type) -> dict[str, T]:
    """The values that a resume may not change."""
    known = fields(*groups)
    return {name: x for name, x in values.items() if not known[name].metadata["resumable"]}


def differences(before: Values, now: Values, form: str = "was {}, and is now {}") -> list[str]:
    """A phrase for each key that both have, with different values."""
    phrases = []
    for name, new in now.items():
        old: Any = before.get(name, new)
        if name == "classes" and set(old) != set(new):
            gone, added = sorted(set(old) - set(new)), sorted(set(new) - set(old))
            phrases.append(f"classes removed: {gone[:5]}, added: {added[:5]}")
        elif old != new:
            phrases.append(f"{name} {form.format(str(old)[:200], str(new)[:200])}")
    return phrases


def suggest(word: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of `known`, or all of them if they are few and far."""
    word, known = str(word).replace("-", "_"), list(known)
    close = difflib.get_close_matches(word, known, n=3)
    close += [name for name in known if len(word) > 2 and word in name and name not in close]
    close += [name for name in known if word == "".join(part[:1] for part in name.split("_"))]
    if not close and len(known) <= 16:
        return f"Choose from: {', '.join(known)}."
    first, *others = close[:3] or difflib.get_close_matches(word, known, n=3, cutoff=0)
    return f"Did you mean {first}?" + (f" Or {' or '.join(others)}?" if others else "")


def describe(field: Field) -> str:
    """A setting's help: its text, then its choices and its fixed default."""
    sentences = [field.metadata["doc"]]
    if choices := _choices(field.type):
        sentences.append(f"One of: {', '.join(choices)}.")
    if not field.metadata["may_be_open"]:
        sentences.append(f"Default: {str(plain(field.default)).lower()}.")
    return " ".join(sentences)


def _choices(kind: object) -> list[str]:
    return list(filter(None, typing.get_args(kind))) if typing.get_origin(kind) is Literal else []


def _is_open(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.lower() in _OPEN)


def _check_bounds(value: Any, bounds: Mapping[str, float], name: str) -> None:
    for number in value if isinstance(value, tuple) else (value,):
        for bound, limit in bounds.items():
            if not _BOUNDS[bound](number, limit):
                raise InputError(f"{name} must be {bound.replace('_', ' ')} {limit}, not {number}.")


def _convert(value: Any, kind: Any, name: str) -> object:
    nested = dataclasses.is_dataclass(value) or isinstance(value, Mapping)
    if isinstance(kind, types.UnionType):  # A name or a description, or a part that may be absent.
        first, second = typing.get_args(kind)
        if second is types.NoneType and _is_open(value):
            return None
        kind = second if nested and second is not types.NoneType else first
    if value is None or (isinstance(value, str) and not value):
        raise InputError(f"{name} needs a value.")
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        if isinstance(value, list | tuple):
            keys = list(fields(kind))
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
    if choices := _choices(kind):
        if (value := str(value).lower()) not in choices:
            raise InputError(f"{name} cannot be {value!r}. {suggest(value, choices)}")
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
