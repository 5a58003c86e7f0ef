"""absl flags, and their help, made from groups of settings."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from absl import flags

from pipeline.errors import InputError
from pipeline.runtime import schema
from pipeline.runtime.schema import Values


def parse(groups: Sequence[type], words: list[str], takes_arguments: bool = False) -> Values:
    """The flags that were given, still as text, and any other words under "arguments"."""
    values = flags.FlagValues()
    values.set_gnu_getopt()
    flags.DEFINE_bool("help", None, "Show the help.", values, short_name="h")
    for name, field in schema.fields(*groups).items():
        define: Any = flags.DEFINE_bool if field.type is bool else flags.DEFINE_string
        define = flags.DEFINE_multi_string if field.metadata.get("repeats") else define
        define(name, None, field.metadata["doc"], values)
    try:
        extra = values(["", *words])[1:]
    except flags.UnrecognizedFlagError as error:
        nearest = schema.suggest(error.flagname, schema.fields(*groups))
        raise InputError(f"There is no flag --{error.flagname}. {nearest}") from None
    except flags.Error as error:
        raise InputError(f"{error}. See --help.") from None
    if extra and not takes_arguments:
        raise InputError(f"Unexpected argument {extra[0]!r}. Write flags as --name=value.")
    given = {name: values[name].value for name in values if values[name].present}
    for name, value in given.items():
        if value == "":
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
    return given | ({"arguments": extra} if takes_arguments else {})


def title(group: type) -> str:
    """The first line of a group's docstring heads its flags."""
    return (inspect.getdoc(group) or "").splitlines()[0].rstrip(".")


def help_lines(groups: Sequence[type], common: Sequence[str] = ()) -> Iterator[str]:
    """The `common` flags first, and then the rest by group."""
    fields = schema.fields(*groups)
    sections = {"The flags that most runs need": list(common)} | {
        title(group): [name for name in schema.fields(group) if name not in common]
        for group in groups
    }
    for heading, names in sections.items():
        yield from [f"\n{heading}:"] if names else []
        for name in names:
            yield f"  --{name}\n{flags.text_wrap(schema.describe(fields[name]), indent=' ' * 6)}"
