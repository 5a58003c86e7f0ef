"""The cache folder, which holds indexes, conversions and local copies of what is in buckets."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.runtime.schema import optional
from pipeline.storage import files


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """The cache."""

    cache_dir: str = optional(
        "",
        "Where indexes, conversions and downloads are kept. By default ~/.cache/resnet-trainer.",
        resumable=True,
    )


def place(settings: CacheSettings, kind: str, *key: object) -> Path:
    """The path in the cache that belongs to `key`."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    root = Path(settings.cache_dir or f"{home}/resnet-trainer").expanduser().absolute()
    return root / kind / digest(key)


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Waits until no other process works on `path`: workers on one node share the cache."""
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(path.with_suffix(".lock")):
            yield


def digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
