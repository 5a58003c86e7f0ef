"""Finds the files in a tar by their headers alone."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from pipeline.storage.files import is_clutter
from pipeline.storage.windows import Window

BLOCK = 512
MAX_TEXT = 2**20  # For long names and labels.
_PAX_FIELD = re.compile(rb"^\d+ (path|size)=(.*)$", re.MULTILINE)


class Member(NamedTuple):
    name: str
    offset: int
    length: int


def members(window: Window, start: int, end: int) -> Iterator[Member]:
    """The files of the tar in a byte range. `tarfile` takes minutes over a million of them."""
    extended: dict[bytes, bytes] = {}
    while True:
        header = window.read(start, BLOCK)
        if start + BLOCK > end:
            raise window.damaged(start)
        if not any(header):
            return
        try:
            size = header[124:136]
            # Sizes from 8 GiB on are in base 256.
            length = int.from_bytes(size[1:]) if size[0] == 0x80 else _octal(size)
            length = int(extended.get(b"size", length))
            whole = _octal(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * ord(" ")
        except ValueError:
            whole = False
        if not whole or length < 0 or start + BLOCK + length > end:
            raise window.damaged(start)
        kind, start = header[156:157], start + BLOCK
        if kind == b"x":
            extended = dict(_PAX_FIELD.findall(window.read(start, min(length, MAX_TEXT))))
        elif kind == b"L":
            extended = {b"path": window.read(start, min(length, MAX_TEXT)).rstrip(b"\0")}
        elif kind != b"K":
            if kind in b"\x000127":  # A link has no bytes, and so is reported as unreadable.
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:263] == b"ustar\0":
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                yield Member(os.fsdecode(extended.get(b"path", name)), start, length)
            extended = {}
        start += -(-length // BLOCK) * BLOCK


def _octal(field: bytes) -> int:
    return int(field.strip(b"\0 ") or b"0", 8)


def visible(window: Window, tar: Member) -> Iterator[Member]:
    for member in members(window, tar.offset, tar.offset + tar.length):
        if not any(is_clutter(part) and part != "." for part in member.name.split("/")):
            yield member
