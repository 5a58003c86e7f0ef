"""The Store protocol: a folder of files, on a disk or in a bucket. `STORES` lists its kinds."""

import gzip
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

from pipeline.errors import InputError
from pipeline.runtime import lazy

# By the start of a URL, the module whose class `Folder` serves it. Clients are slow to import.
STORES = {
    "": lazy.Module("pipeline.storage.local"),
    "gs://": lazy.Module("pipeline.storage.gcs"),
    "s3://": lazy.Module("pipeline.storage.s3"),
}
CONNECTIONS = 64  # That a client keeps open to its bucket.


class Object(NamedTuple):
    """A file in a store. `name` is relative to the store's folder, and `tag` follows its bytes.

    One that `is_gzipped` stands for what its bytes unpack to, and can only be read whole.
    """

    name: str
    size: int
    tag: str
    is_gzipped: bool = False


class Digest(Protocol):
    def update(self, data: bytes, /) -> None: ...

    def digest(self) -> bytes: ...


class Store(Protocol):
    """Methods are thread-safe, retry what may pass, and raise only `pipeline.errors`."""

    url: str

    def names(self) -> set[str]:
        """The files and folders directly in this one."""

    def objects(self) -> Iterator[Object]:
        """Every file below it."""

    def find(self, name: str) -> Object | None: ...

    def read(self, name: str, start: int, length: int) -> bytes:
        """The bytes as they are stored, which are fewer where the file ends sooner."""

    def new_digest(self) -> Digest: ...

    def confirms(self, found: Object, digest: Digest) -> bool:
        """Whether the bytes that went into `digest` are the file's, as far as the store knows."""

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
    if found and found.is_gzipped:
        return gzip.decompress(store.read(name, 0, found.size))[:limit]
    return store.read(name, 0, min(found.size, limit)) if found else None


def bucket_and_prefix(url: str) -> tuple[str, str]:
    """The prefix is empty, or ends in a slash."""
    scheme, _, rest = url.partition("://")
    bucket, _, path = rest.partition("/")
    if not bucket[:1].isalnum() or not bucket[-1].isalnum():
        raise InputError(f"{url} names no bucket. Write {scheme}://BUCKET/PATH.")
    return bucket, path.strip("/") and path.strip("/") + "/"


def _scheme(url: str) -> str:
    scheme = url.partition("://")[0] + "://" if "://" in url else ""
    if scheme not in STORES:
        known = " and ".join(filter(None, STORES))
        raise InputError(f"Cannot reach {url}: only {known} are known. Mount it as a folder.")
    return scheme
