"""Text for terminals, spreadsheets and pages, in which users' names stay text."""

import csv
import io
import shlex
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def printable(text: str) -> str:
    """A file's name may hold control codes, or bytes that are not text."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def some(names: Sequence[str], most: int = 3) -> str:
    """As in "a, b, c and 12 more"."""
    shown = [*names] if len(names) <= most + 1 else [*names[:most], f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def flag(name: str, value: object) -> str:
    """A flag as it can be pasted into a shell."""
    return f"--{name}={shlex.quote(str(value))}"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    """Lines of CSV. Text that a spreadsheet would run as a formula gets an apostrophe first."""
    file = io.StringIO()
    # Text is always quoted, or a spreadsheet that splits at semicolons would start a cell in it.
    writer = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_cell, row) for row in rows)
    return file.getvalue()


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """For figures and the project's own words. It escapes nothing, so it takes no user's text."""
    lines = (header, ["---"] * len(header), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
