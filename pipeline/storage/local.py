"""A Store on a disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from pipeline.errors import InputError
from pipeline.storage import checksums, files
from pipeline.storage.retry import Retry
from pipeline.storage.store import Digest, Object


class Folder:
    def __init__(self, url: str) -> None:
        self.url, self._path = url, Path(url)

    def names(self) -> set[str]:
        return {path.name for path in self._path.glob("*")}

    def objects(self) -> Iterator[Object]:
        names = (str(path.relative_to(self._path)) for path in self._path.rglob("*"))
        return filter(None, map(self.find, names))

    def find(self, name: str) -> Object | None:
        def describe(path: Path) -> Object | None:
            try:
                if not path.is_file():
                    return None
                return Object(name, path.stat().st_size, checksums.of_file(path))
            except PermissionError as error:
                raise InputError(f"Cannot read {path}: {error.strerror}.") from None

        return Retry()(describe, self._path / name)

    def read(self, name: str, start: int, length: int) -> bytes:
        def read_range(path: Path) -> bytes:
            with path.open("rb") as file:
                return os.pread(file.fileno(), length, start)

        return Retry()(read_range, self._path / name)

    def new_digest(self) -> Digest:
        return checksums.new()

    def confirms(self, found: Object, digest: Digest) -> bool:
        return checksums.as_text(digest) == found.tag

    def write(self, name: str, data: bytes) -> None:
        with self._writing(name) as file:
            file.write(data)

    def upload(self, path: Path, name: str) -> None:
        with path.open("rb") as source, self._writing(name) as file:
            shutil.copyfileobj(source, file)

    def append(self, path: Path, name: str, start: int, stop: int) -> None:
        self.write(name, path.read_bytes()[:stop])

    def delete(self, name: str) -> None:
        (self._path / name).unlink(missing_ok=True)

    def _writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        with files.writing(path := self._path / name):
            path.parent.mkdir(parents=True, exist_ok=True)
        return files.atomic(path)
