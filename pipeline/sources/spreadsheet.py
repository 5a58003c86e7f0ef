"""The cells and numbers of tables and lists, as spreadsheets save them and people type them."""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator

from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.runtime import lazy

bs4, calamine = lazy.Module("bs4"), lazy.Module("python_calamine")

Row = tuple[int, list[str]]  # The line's number, and its trimmed cells.

_IMAGE_END = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, decode.SUFFIXES))}))(?:\s+|$)(.*)", re.I)
_UNSEEN = "\0\x1a\u200b\ufeff"
_DELIMITERS = ",;\t|"
_SPACES = re.compile(r"[\s'\u2019]")
_FORMS = {
    ".": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(,\d{3})+)(\.\d*)?(e[-+]?\d+)?"),
    ",": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?(e[-+]?\d+)?"),
}


def decoded(content: bytes) -> tuple[str, str]:
    """The text of a file, and the name of its encoding."""
    found = bs4.UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    return found.unicode_markup, found.original_encoding


def rows_of_text(text: str, path: str) -> Iterator[Row]:
    """Each row that is neither empty nor a comment. Spaces separate cells only in a .txt file."""
    head = list(itertools.islice(_lines(text[: 2**20]), 50))
    if 4 * text[:1000].count("\0") > len(text[:1000]):
        raise InputError(f"{path} is UTF-16 without its mark, or no text. Save it as 'CSV UTF-8'.")
    mark, is_list = delimiter(head), path.lower().endswith(".txt")
    if is_list and 2 * sum(
        bool(re.match(rf"[^ ]*[{mark}]|.*\.\w+[{mark}]", x)) for x in head
    ) <= len(head):
        return _spaced_rows(text)
    return _delimited_rows(text, mark, path)


def rows_of_workbook(content: bytes, path: str) -> Iterator[tuple[str, Iterator[Row]]]:
    """Each sheet's name and rows."""
    try:
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        for name in book.sheet_names:
            rows = enumerate(
                book.get_sheet_by_name(name, load_merged_cells=False).to_python(
                    skip_empty_area=False
                ),
                1,
            )
            texts = ((line, list(map(as_text, row))) for line, row in rows)
            yield name, (row for row in texts if any(row[1]))
    except calamine.CalamineError as error:
        raise InputError(f"{path} is not a readable workbook: {error}.") from None


def as_text(value: object) -> str:
    """A typed cell as a CSV file would hold it. The items of a list are joined by |."""
    if isinstance(value, list):
        return "|".join(map(as_text, value))
    if isinstance(value, float):
        return f"{value:.15g}"
    return "" if value is None else str(value).strip().strip(_UNSEEN)


def delimiter(lines: list[str]) -> str:
    """The mark that most lines have. Commas also stand in numbers, so they lose to ; and tabs."""
    unquoted = [re.sub(r'"[^"]*"', "", line) for line in lines]
    having = {mark: [mark in line for line in unquoted] for mark in _DELIMITERS}
    even = {mark: len({line.count(mark) for line in unquoted}) == 1 for mark in _DELIMITERS}
    return max("|,;\t", key=lambda mark: (sum(having[mark]), even[mark]))


def _lines(text: str) -> Iterator[str]:
    # A file-like object would hold four bytes for each letter.
    return (found[0] for found in re.finditer(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", text))


def _delimited_rows(text: str, mark: str, path: str) -> Iterator[Row]:
    rows = csv.reader(_lines(text), delimiter=mark, skipinitialspace=True)
    line = 0
    try:
        for row in rows:
            if rows.line_num > line + 1 or (row and "\n" in row[-1]):
                inner = (part for cell in row for part in cell.splitlines()[1:])
                if any(part.count(mark) >= len(row) - 1 for part in inner):  # Swallowed rows.
                    raise InputError(
                        f"{path}, before line {rows.line_num}: a quote is never closed."
                    )
            line, cells = rows.line_num, [cell.strip().strip(_UNSEEN) for cell in row]
            if any(cells) and not row[0].startswith(("# ", "sep=")):
                yield line, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {rows.line_num}: {error}.") from None


def _spaced_rows(text: str) -> Iterator[Row]:
    """Names and labels may hold spaces. If rows then differ in length, each has only two cells."""

    def lines() -> Iterator[tuple[int, str]]:
        stripped = enumerate((line.strip() for line in _lines(text)), 1)
        return ((number, line) for number, line in stripped if line and line[0] != "#")

    head = [line for _, line in itertools.islice(lines(), 2, 50)]
    has_ids = all(re.match(r"\d+\s|[\w-]*\d[\w-]* \S+/\S+$", line) for line in head)

    def cells(line: str, most: int) -> list[str]:
        *first, rest = line.split(None, 1) if has_ids else [line]
        if found := _IMAGE_END.fullmatch(rest):
            return [*first, found[1], *found[2].split(None, most)]
        return line.split(None, -1 if most else 1)

    # The first two lines may be a count and a header.
    lengths = collections.Counter(
        len(cells(line, -1)) for _, line in itertools.islice(lines(), 2, None)
    )
    return ((number, cells(line, -1 if len(lengths) <= 1 else 0)) for number, line in lines())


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
