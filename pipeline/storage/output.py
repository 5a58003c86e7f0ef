"""Where `pipeline.prepare` writes: a folder or a bucket."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

from pipeline.storage import bucket, files, store
from pipeline.storage.bucket import Bucket
from pipeline.storage.cache import CacheSettings
from pipeline.storage.volume import Disk


class Output:
    """As a context, it keeps other writers out of a folder."""

    def __init__(self, url: str, settings: CacheSettings) -> None:
        self.url, self.store, self._settings = store.locate(url), store.open_store(url), settings
        self.is_remote, self._stack = store.is_remote(url), contextlib.ExitStack()

    def __enter__(self) -> Self:
        if not self.is_remote:
            self._stack.enter_context(
                files.claim(Path(self.url), f"preparing {self.url}", "--output")
            )
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def names(self) -> set[str]:
        return {name for name in self.store.names() if not name.startswith(".")}

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        """Yields a file that appears only once it is whole."""
        if not self.is_remote:
            with files.atomic(Path(self.url, name)) as file:
                yield file
            return
        with tempfile.TemporaryDirectory() as folder:
            with files.atomic(path := Path(folder, name)) as file:
                yield file
            self.store.upload(path, name)

    def volume(self) -> Disk:
        """For reading back what has been written, with its checksums."""
        if not self.is_remote:
            return Disk(wants_sums=True)
        written = Bucket(*bucket.find(self.url), self._settings)
        written.keeps = False
        return written

    def read_json(self, name: str) -> dict[str, Any] | None:
        content = store.read_whole(self.store, name)
        return None if content is None else json.loads(content)

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.store.write(name, json.dumps(content).encode())
