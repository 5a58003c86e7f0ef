"""TFRecord files of `tf.train.Example`: writes them, and finds their fields without the images.

TensorFlow's reader reads every byte, and its writer would add its import to `inspect`.
"""

import struct
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import google_crc32c

from pipeline.storage.windows import Window

Span = tuple[int, int]  # offset, length
Value = bytes | int | float | list

BYTES, FLOATS, INTS = 0x0A, 0x12, 0x1A  # The tags of a Feature's three kinds of list.


def write(file: BinaryIO, features: Mapping[str, Value]) -> None:
    """Appends one record."""
    entries = (
        _field(0x0A, _field(0x0A, k.encode()) + _field(0x12, _feature(v)))
        for k, v in features.items()
    )
    example = _field(0x0A, b"".join(entries))
    length = struct.pack("<Q", len(example))
    file.writelines((length, _checksum(length), example, _checksum(example)))


def scan(window: Window) -> Iterator[dict[bytes, Span]]:
    """For each record, where the Feature of each key lies."""
    at, read = 0, window.read
    while at < window.size:
        header = read(at, 12)
        end = at + 12 + int.from_bytes(header[:8], "little")
        if header[8:] != _checksum(header[:8]) or end + 4 > window.size:
            raise window.damaged(at)
        features = {}
        try:
            at += 12 + _varint(read(at + 12, 6), 1)[1]
            while at < end:
                # 0A size, then 0A size key, then 12 size Feature. Keys are short.
                entry = read(at, min(144, end - at))
                size, key = (entry[1], 2) if entry[1] < 0x80 else _varint(entry, 1)
                value = key + 2 + entry[key + 1]
                if entry[key + 1] < 0x80 and value < key + size:
                    length, start = _varint(entry, value + 1)
                    features[entry[key + 2 : value]] = at + start, length
                at += key + size
        except IndexError:
            raise window.damaged(at) from None
        yield features
        at = end + 4


def first_bytes(window: Window, feature: Span | None) -> Span | None:
    """Where the first value of a Feature of bytes lies. None for any other kind."""
    if not feature or feature[1] < 4:
        return None
    head = window.read(feature[0], min(feature[1], 24))
    if head[0] != BYTES:
        return None
    length, start = _varint(head, _varint(head, 1)[1] + 1)
    return feature[0] + start, length


def values(window: Window, feature: Span | None) -> list[str] | list[int] | list[float]:
    """All the texts, integers or floats of a small Feature."""
    if not feature or feature[1] < 4:
        return []
    data, found = window.read(*feature), []
    kind, at = data[0], _varint(data, 1)[1]
    while at < len(data):
        if data[at] == 0x0A:  # A text, or packed numbers.
            length, start = _varint(data, at + 1)
            at = start + length
        else:  # Some writers do not pack: each number follows a tag of its own.
            start = at + 1
            at = start + 4 if kind == FLOATS else _varint(data, start)[1]
        found += _unpack(kind, data[start:at])
    return found


def _unpack(kind: int, data: bytes) -> list:
    if kind == BYTES:
        return [data.decode(errors="surrogateescape")]
    if kind == FLOATS:
        return list(struct.unpack_from(f"<{len(data) // 4}f", data))
    numbers, at = [], 0
    while at < len(data):
        number, at = _varint(data, at)
        numbers.append((number ^ 2**63) - 2**63)
    return numbers


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """The number at `at`, and where it ends."""
    number = shift = 0
    while data[at] >= 0x80:
        number |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return number | data[at] << shift, at + 1


def _pack_varint(number: int) -> bytes:
    return (
        bytes([number])
        if number < 0x80
        else bytes([number & 0x7F | 0x80]) + _pack_varint(number >> 7)
    )


def _field(tag: int, content: bytes) -> bytes:
    return bytes([tag]) + _pack_varint(len(content)) + content


def _feature(content: Value) -> bytes:
    items: list = content if isinstance(content, list) else [content]
    if items and isinstance(items[0], bytes):
        return _field(BYTES, b"".join(_field(0x0A, item) for item in items))
    if any(isinstance(item, float) for item in items):
        return _field(FLOATS, _field(0x0A, struct.pack(f"<{len(items)}f", *items)))
    return _field(INTS, _field(0x0A, b"".join(_pack_varint(item % 2**64) for item in items)))
