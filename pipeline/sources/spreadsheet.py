"""The cells and numbers of a CSV file, as spreadsheets save them and people type them."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from pipeline.errors import InputError

_DELIMITERS = ",;\t|"
_SPACES = re.compile(r"[\s'\u2019]")
_FORMS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d+)?"),
}


def read_rows(path: str) -> Iterator[tuple[int, list[str]]]:
    """(line number, trimmed cells) for each row that is neither empty nor a comment."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        try:
            mark = _delimiter(list(itertools.islice(file, 50)))
            file.seek(0)
            rows = csv.reader(file, delimiter=mark, skipinitialspace=True)
            for row in rows:
                cells = [cell.strip().strip("\0\x1a\u200b\ufeff") for cell in row]
                lines = (line for cell in cells if "\n" in cell for line in cell.splitlines()[1:])
                if any(line.count(mark) >= len(row) - 1 for line in lines):  # Swallowed rows.
                    raise InputError(
                        f"{path}, before line {rows.line_num}: a quote is never closed."
                    )
                if any(cells) and not row[0].startswith(("# ", "sep=")):
                    yield rows.line_num, cells
        except UnicodeDecodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
        except csv.Error as error:
            raise InputError(f"{path}, line {rows.line_num}: {error}.") from None


def _delimiter(lines: list[str]) -> str:
    """The mark that most lines have. Commas lose a tie: they also stand in numbers and names."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    return max(reversed(_DELIMITERS), key=lambda mark: sum(mark in line for line in unquoted))


def decimal_marks(text: str) -> set[str]:
    """The decimal marks under which `text` is a number: none, one or both."""
    text = _plain(text)
    if not re.match(r"[-+]?[.,]?\d", text):
        return set()
    return {mark for mark, form in _FORMS.items() if form.fullmatch(text)}


def read_numbers(texts: Iterable[str], where: str) -> dict[str, float]:
    """The value of each text, by the one decimal mark that fits them all."""
    texts, marks = list(texts), {".", ","}
    for text in texts:
        marks &= decimal_marks(text)
        if not marks:
            raise InputError(f"{where}: {text!r} is not a number, or not written like the others.")
    if len(marks) == 2 and (unclear := next((text for text in texts if "," in text), None)):
        raise InputError(
            f"{where}: the comma in {unclear!r} may mark decimals or thousands. "
            "Write numbers with a decimal point and no separators."
        )
    mark, grouping = (".", ",") if "." in marks else (",", ".")
    return {text: float(_plain(text).replace(grouping, "").replace(mark, ".")) for text in texts}


def _plain(text: str) -> str:
    return _SPACES.sub("", text).replace("\u2212", "-").lower()
