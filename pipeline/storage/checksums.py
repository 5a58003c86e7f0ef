"""CRC-32C, which Cloud Storage keeps for each object, and an index for each image."""

import base64
from pathlib import Path

import google_crc32c

from pipeline.storage.store import Digest

new, of_bytes = google_crc32c.Checksum, google_crc32c.value


def as_text(digest: Digest) -> str:
    return base64.b64encode(digest.digest()).decode()


def feed(digest: Digest, path: Path) -> Digest:
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest


def of_file(path: Path) -> str:
    return as_text(feed(new(), path))
