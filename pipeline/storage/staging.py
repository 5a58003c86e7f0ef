"""Copies whole objects from a bucket to this node: in parallel, checksummed, and resumably.

google-cloud-storage's transfer_manager cannot go on in the middle of a large object after a kill.
"""

import contextlib
import gzip
import json
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from pipeline.errors import Failure
from pipeline.runtime import machine
from pipeline.runtime.threads import in_threads
from pipeline.storage import bucket, cache, checksums, files, store
from pipeline.storage.cache import CacheSettings
from pipeline.storage.segments import Segments
from pipeline.storage.store import Object, Store

log = logging.getLogger(__name__)

PIECE = 2**24
WHOLE = -1
_ATTEMPTS = 3


def on_disk(url: str, settings: CacheSettings, with_folder: bool = True) -> Path:
    """A local path as it is, or a copy of what is in a bucket. A table may bring its folder."""
    if not store.is_remote(url):
        return Path(url)
    remote, objects = bucket.find(url := store.locate(url), with_folder)
    with cache.held(folder := cache.place(settings, "staged", url)):
        mirror(remote, objects, folder, settings)
    return folder / url[len(remote.url) + 1 :]


def mirror(
    remote: Store, objects: list[Object], folder: Path, limit: CacheSettings | None = None
) -> None:
    """Makes `folder` hold `objects` and nothing else, fetching only what it lacks.

    A journal beside the folder has a line for each piece that has arrived, and for each object
    whose checksum has been checked.
    """
    objects = [found for found in objects if bucket.is_data(found.name)]
    folder.mkdir(parents=True, exist_ok=True)
    sizes = _prune(folder, {o.name for o in objects})
    done = {entry for entry in _journal(folder) if entry[0].name in sizes}
    missing = [o for o in objects if (o, WHOLE) not in done or not _fits(o, sizes[o.name])]
    done -= {(o, start) for o in missing if (o, WHOLE) in done for start in _starts(o)}
    needed = sum(max(o.size - sizes.get(o.name, 0), 0) for o in missing)
    if missing and limit:
        Segments(limit).require(needed)
    if missing:
        log.info("Staging %s: %s files, %.1f GB.", remote.url, f"{len(missing):,}", needed / 1e9)
    with folder.with_suffix(".journal").open("a", buffering=1) as journal:
        journal.write("\n" if missing else "")  # A crash may have cut the last line short.
        for _ in range(_ATTEMPTS):
            missing, done = _fetch(remote, missing, done, folder, journal), set()
    if missing:
        raise Failure(f"{remote.url}/{missing[0].name} keeps arriving with a wrong checksum.")


def _fits(found: Object, size: int) -> bool:
    return found.is_gzipped or found.size == size


def _fetch(
    remote: Store,
    objects: list[Object],
    done: set[tuple[Object, int]],
    folder: Path,
    journal: TextIO,
) -> list[Object]:
    """Returns the objects that arrived damaged."""

    def fetch(piece: tuple[Object, int]) -> tuple[Object, int]:
        (name, size, *_), start = piece
        step = _starts(piece[0]).step
        data = remote.read(name, start, min(step, size - start))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            file.write(data)
            if start + step >= size:
                file.truncate(size)
        return piece

    def check(found: Object) -> bool:
        path = folder / found.name
        is_whole = remote.confirms(found, checksums.feed(remote.new_digest(), path))
        if is_whole and found.is_gzipped:
            with gzip.open(path) as packed, files.atomic(path) as file:
                shutil.copyfileobj(packed, file)
        return is_whole

    pieces = ((o, start) for o in objects for start in _starts(o) if (o, start) not in done)
    total = sum(o.size for o in objects) - sum(PIECE for _, start in done if start != WHOLE)
    with tqdm(
        desc="Staging", total=max(total, 0), unit="B", unit_scale=True, disable=None, delay=1
    ) as bar:
        for found, start in in_threads(fetch, pieces):
            journal.write(json.dumps([*found, start]) + "\n")
            bar.update(min(PIECE, found.size - start))
    damaged = []
    for found, whole in zip(objects, in_threads(check, objects, machine.cores()), strict=True):
        if whole:
            journal.write(json.dumps([*found, WHOLE]) + "\n")
        else:
            damaged.append(found)
    return damaged


def _starts(found: Object) -> range:
    return range(0, found.size or 1, found.size if found.is_gzipped else PIECE)


def _journal(folder: Path) -> Iterator[tuple[Object, int]]:
    """Only the last version of each object counts: its file may have held others before."""
    latest: dict[str, tuple[Object, list[int]]] = {}
    with contextlib.suppress(FileNotFoundError), folder.with_suffix(".journal").open() as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                name, *described, start = json.loads(line)
                found = Object(name, *described)
                if name not in latest or latest[name][0] != found:
                    latest[name] = found, []
                latest[name][1].append(start)
    return ((found, start) for found, starts in latest.values() for start in starts)


def _prune(folder: Path, wanted: set[str]) -> dict[str, int]:
    """Removes what the bucket no longer has, and returns the sizes of the rest."""
    sizes = {}
    for parent, _, names in os.walk(folder, topdown=False):
        for path in (os.path.join(parent, name) for name in names):
            if (name := path[len(str(folder)) + 1 :]) in wanted:
                sizes[name] = os.path.getsize(path)
            else:
                os.unlink(path)
        if parent != str(folder) and not os.listdir(parent):
            os.rmdir(parent)
    return sizes
