"""The cache folder, which holds indexes, conversions and local copies of what is in buckets."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import InputError
from pipeline.runtime.schema import optional
from pipeline.storage import files

SEGMENTS = "segments"  # The kind that makes way for the others: see `segments.py`.
SMALLEST_LIMIT = 10**8
MARGIN = 20 * 10**9  # Of a large disk, what is left free.
_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmgt])(i?)b?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class CacheSettings:
    """The cache."""

    cache_dir: str = optional(
        "",
        "Where indexes, conversions and downloads are kept. By default ~/.cache/resnet-trainer.",
        resumable=True,
    )
    cache_limit: str = optional(
        "",
        "The most that the cache may hold, as in 20GB. By default what its disk has free, less a "
        "margin.",
        resumable=True,
    )

    def __post_init__(self) -> None:
        if self.cache_limit:
            limit_in_bytes(self.cache_limit)


def limit_in_bytes(text: str) -> int:
    if not (size := _SIZE.fullmatch(text.strip())):
        raise InputError(
            f"cache_limit needs a number and a unit, as in 500MB or 20GiB, not {text!r}."
        )
    limit = int(float(size[1]) * (1024 if size[3] else 1000) ** ("kmgt".index(size[2].lower()) + 1))
    if limit < SMALLEST_LIMIT:
        raise InputError(f"cache_limit must be at least 100MB, not {text}.")
    return limit


def root(settings: CacheSettings) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(settings.cache_dir or f"{home}/resnet-trainer").expanduser().absolute()


def place(settings: CacheSettings, kind: str, *key: object) -> Path:
    """The path in the cache that belongs to `key`."""
    return root(settings) / kind / digest(key)


def room(settings: CacheSettings) -> int:
    """The bytes that may be added to the cache if all its segments make way."""
    folder = root(settings)
    disk = shutil.disk_usage(next(filter(Path.exists, (folder, *folder.parents))))
    segments = _bytes_below(folder / SEGMENTS)
    free = disk.free + segments
    free -= min(MARGIN, disk.total // 10, free // 2)
    if not settings.cache_limit:
        return free
    # A twentieth is left for what grows beside the data, such as a run's logs.
    limit = limit_in_bytes(settings.cache_limit) * 19 // 20
    return max(min(free, limit - _bytes_below(folder) + segments), 0)


def _bytes_below(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


@contextlib.contextmanager
def held(path: Path) -> Iterator[None]:
    """Waits until no other process works on `path`: workers on one node share the cache."""
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.locked(path.with_suffix(".lock")):
            yield


def digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]
