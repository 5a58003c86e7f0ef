"""The Store protocol: a folder of files, on a disk or in a bucket. `STORES` lists its kinds."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import google_crc32c

from pipeline.errors import InputError
from pipeline.runtime import lazy

# By the start of a URL, the module whose class `Folder` serves it. Clients are slow to import.
STORES = {"": lazy.Module("pipeline.storage.local"), "gs://": lazy.Module("pipeline.storage.gcs")}


class Object(NamedTuple):
    """A file in a store. `name` is relative to the store's folder, and `crc32c` is in base 64."""

    name: str
    size: int
    crc32c: str


class Store(Protocol):
    """Methods are thread-safe, retry what may pass, and raise only `pipeline.errors`."""

    url: str

    def names(self) -> set[str]:
        """The files and folders directly in this one."""

    def objects(self) -> Iterator[Object]:
        """Every file below it."""

    def find(self, name: str) -> Object | None: ...

    def read(self, name: str, start: int, length: int) -> bytes: ...

    def write(self, name: str, data: bytes) -> None:
        """The file appears whole or not at all, as it does with `upload`."""

    def upload(self, path: Path, name: str) -> None: ...

    def append(self, path: Path, name: str, start: int, stop: int) -> None:
        """Makes a file that holds the first `start` bytes of `path` hold its first `stop`."""

    def delete(self, name: str) -> None: ...


def open_store(url: str) -> Store:
    return STORES[_scheme(url)].Folder(locate(url))


def is_remote(url: str) -> bool:
    return bool(_scheme(url))


def locate(url: str) -> str:
    """A path or URL in a form that means the same from any working folder."""
    if scheme := _scheme(url):
        return scheme + url.removeprefix(scheme).rstrip("/")
    return os.path.abspath(os.path.expanduser(url))


def parent_and_name(url: str) -> tuple[str, str]:
    """A bucket is its own parent, and has no name in it."""
    url = locate(url)
    parent, _, name = url.rpartition("/")
    return (url, "") if is_remote(url) and url.count("/") == 2 else (parent or "/", name)


def read_whole(store: Store, name: str, limit: int = 2**28) -> bytes | None:
    """Up to `limit` bytes of a file, or None if there is none."""
    found = store.find(name)
    return store.read(name, 0, min(found.size, limit)) if found else None


def crc32c(path: Path) -> str:
    """A file's checksum as `Object` has it."""
    checksum = google_crc32c.Checksum()
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()


def _scheme(url: str) -> str:
    scheme = url.partition("://")[0] + "://" if "://" in url else ""
    if scheme not in STORES:
        known = ", ".join(filter(None, STORES))
        raise InputError(f"Cannot reach {url}: only {known} is known. Mount it as a folder.")
    return scheme
