"""Where `pipeline.prepare` writes: a folder, or a bucket by way of this node's copy of it."""

import contextlib
import json
from pathlib import Path
from typing import Any, Self

from pipeline.errors import InputError
from pipeline.storage import cache, files, staging, store
from pipeline.storage.cache import CacheSettings


class Output:
    """Files are written into `folder`, then published. As a context, it keeps other writers out."""

    def __init__(self, url: str, settings: CacheSettings) -> None:
        self.url = store.locate(url)
        self._remote = store.open_store(url) if store.is_remote(url) else None
        self.folder = staging.place(url, settings) if self._remote else Path(self.url)
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        if self._remote:
            self._stack.enter_context(cache.held(self.folder))
            objects = list(self._remote.objects())
            if objects and not any(found.name.startswith("prepare.") for found in objects):
                raise InputError(f"{self.url} is not empty. Choose a new --output.")
            staging.mirror(self._remote, objects, self.folder)
        else:
            self._stack.enter_context(files.claim(self.folder, f"preparing {self.url}", "--output"))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def is_empty(self) -> bool:
        return not any(self.folder.glob("[!.]*"))

    def publish(self, name: str) -> None:
        if self._remote:
            self._remote.upload(self.folder / name, name)
            staging.note_whole(self.folder, name)

    def remove(self, name: str) -> None:
        if self._remote:
            self._remote.delete(name)
        (self.folder / name).unlink()

    def read_json(self, name: str) -> dict[str, Any] | None:
        path = self.folder / name
        return json.loads(path.read_bytes()) if path.exists() else None

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        files.write_text(self.folder / name, json.dumps(content))
        self.publish(name)
