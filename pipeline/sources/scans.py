"""The index of data in a bucket. Its shards are scanned once, by all workers together."""

import io
import os
from collections.abc import Callable
from pathlib import Path

from pipeline.errors import Stopped
from pipeline.index.dataset import Dataset, FileSplit
from pipeline.index.stored import FORMAT, StoredIndex, load_index, store_index
from pipeline.sources import cached
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import cache, checksums, store
from pipeline.storage.bucket import Bucket

FOLDER = "indexes"  # In the cache, and on a crew's shelf.


def indexed(
    tree: Tree, bucket: Bucket, settings: DataSettings, build: Callable[[], Dataset]
) -> Dataset:
    """From this node's cache, the shelf or another worker, or else from `build`."""
    crew, labels = tree.crew, settings.labels
    # A table on the disk may lie elsewhere on each node, so it goes by its content.
    hints = [
        checksums.of_file(Path(x)) if x == labels and os.path.isabs(x) else x
        for x in settings.hints
    ]
    reading = FORMAT, cached.RULES, tree.root, tree.only, tree.wants_test, hints
    path, key = cache.place(settings, FOLDER, reading), cache.digest((reading, bucket.tag))
    name = f"{FOLDER}/{key}.npz"

    def opened(content: bytes) -> StoredIndex | None:
        found = load_index(lambda: io.BytesIO(content), tree.root)
        return found if found and found.stamps["key"] == key else None

    content = path.read_bytes() if os.access(path, os.R_OK) else b""
    is_cached = bool(stored := opened(content))
    if not stored and crew.shelf:
        stored = opened(content := store.read_whole(crew.shelf, name, 2**40) or b"")
    answers = crew.exchange(key.encode() + b"+" * bool(stored))
    if any(answer.rstrip(b"+") != key.encode() for answer in answers):
        raise Stopped(f"{tree.root} changed while the workers were listing it.")
    holders = [worker for worker, answer in enumerate(answers) if answer.endswith(b"+")]
    if 0 < len(holders) < crew.size:
        content = crew.exchange(content * (crew.index == holders[0]))[holders[0]]
        stored = opened(content)
    if not stored:
        bucket.keeps = crew.size == 1  # Of several, each trains on other bytes than it scans.
        dataset, file = build(), io.BytesIO()
        bucket.flush()
        if not isinstance(dataset.train, FileSplit):
            return dataset
        stamps = {"key": key, "root": dataset.train.root, "was_scanned": tree.was_scanned}
        store_index(file, dataset, stamps)
        stored, content = StoredIndex(dataset, stamps, FORMAT), file.getvalue()
    # Prepared data brings an index of its own, and needs no scan.
    if crew.shelf and crew.writes and stored.stamps["was_scanned"] and not crew.shelf.find(name):
        crew.shelf.write(name, content)
    if not is_cached:
        cached.keep(path, content, settings)
    return stored.dataset.with_files(root=stored.stamps["root"], ranges=bucket.ranges)
