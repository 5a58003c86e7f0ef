"""Copies data from a bucket into this node's cache: in parallel, checksummed, and resumably.

google-cloud-storage's transfer_manager cannot go on in the middle of a large object after a kill.
"""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from tqdm import tqdm

from pipeline.errors import Failure, InputError
from pipeline.runtime import machine
from pipeline.runtime.threads import in_threads
from pipeline.storage import cache, files, store
from pipeline.storage.cache import CacheSettings
from pipeline.storage.files import is_clutter
from pipeline.storage.store import Object, Store

log = logging.getLogger(__name__)

PIECE = 2**24
WHOLE = -1
_ATTEMPTS = 3
_TABLES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx")


def place(url: str, settings: CacheSettings) -> Path:
    return cache.place(settings, "staged", url.rstrip("/"))


def on_disk(url: str, settings: CacheSettings, with_folder: bool = True) -> Path:
    """A local path as it is, or a copy of what is in a bucket. A table may bring its folder."""
    if not store.is_remote(url):
        return Path(url)
    remote, name = store.open_store(url), ""
    objects = list(remote.objects())
    if not objects and (within := store.parent_and_name(url))[1]:
        remote, name = store.open_store(within[0]), within[1]
        objects = [found] if (found := remote.find(name)) else []
        if objects and with_folder and name.lower().endswith(_TABLES):
            objects = list(remote.objects())
    if not objects:
        raise InputError(f"There is nothing at {url}.")
    with cache.held(folder := place(url, settings)):
        mirror(remote, objects, folder)
    return folder / name


def mirror(remote: Store, objects: list[Object], folder: Path) -> None:
    """Makes `folder` hold `objects` and nothing else, fetching only what it lacks.

    A journal beside the folder has a line for each piece that has arrived, and for each object
    whose checksum has been checked.
    """
    # This also drops any name with `..`, which would lead out of the folder.
    objects = [o for o in objects if not any(not p or is_clutter(p) for p in o.name.split("/"))]
    folder.mkdir(parents=True, exist_ok=True)
    sizes = _prune(folder, {o.name for o in objects})
    done = {entry for entry in _journal(folder) if entry[0].name in sizes}
    missing = [o for o in objects if (o, WHOLE) not in done or sizes[o.name] != o.size]
    done -= {(o, start) for o in missing if (o, WHOLE) in done for start in _starts(o)}
    needed = sum(max(o.size - sizes.get(o.name, 0), 0) for o in missing)
    files.require_space(folder, needed)
    if missing:
        log.info("Staging %s: %s files, %.1f GB.", remote.url, f"{len(missing):,}", needed / 1e9)
    with folder.with_suffix(".journal").open("a", buffering=1) as journal:
        journal.write("\n" if missing else "")  # A crash may have cut the last line short.
        for _ in range(_ATTEMPTS):
            missing, done = _fetch(remote, missing, done, folder, journal), set()
    if missing:
        raise Failure(f"{remote.url}/{missing[0].name} keeps arriving with a wrong checksum.")


def note_whole(folder: Path, name: str) -> None:
    """Records a file that was uploaded from `folder`, so that it is not fetched again."""
    entry = [name, (folder / name).stat().st_size, store.crc32c(folder / name), WHOLE]
    with folder.with_suffix(".journal").open("a") as journal:
        journal.write(f"\n{json.dumps(entry)}\n")


def _fetch(
    remote: Store,
    objects: list[Object],
    done: set[tuple[Object, int]],
    folder: Path,
    journal: TextIO,
) -> list[Object]:
    """Returns the objects that arrived damaged."""

    def fetch(piece: tuple[Object, int]) -> tuple[Object, int]:
        (name, size, _), start = piece
        data = remote.read(name, start, min(PIECE, size - start))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(start)
            file.write(data)
            if start + PIECE >= size:
                file.truncate(size)
        return piece

    def check(found: Object) -> bool:
        return store.crc32c(folder / found.name) == found.crc32c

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
    return range(0, found.size or 1, PIECE)


def _journal(folder: Path) -> Iterator[tuple[Object, int]]:
    """Only the last version of each object counts: its file may have held others before."""
    latest: dict[str, tuple[Object, list[int]]] = {}
    with contextlib.suppress(FileNotFoundError), folder.with_suffix(".journal").open() as lines:
        for line in lines:
            with contextlib.suppress(ValueError):
                name, size, crc32c, start = json.loads(line)
                found = Object(name, size, crc32c)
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
