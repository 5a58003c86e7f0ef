"""Results that are made in a scratch folder, and reach a folder or a bucket only once whole."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline.errors import InputError
from pipeline.storage import checksums, files, store

_CHECKSUMS = ".written.json"


@contextlib.contextmanager
def into(url: str) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace those of the same names in `url`.

    A place that cannot be written is refused before the work begins.
    """
    target = store.open_store(url)
    if not store.is_remote(url):
        files.check_writable(Path(target.url))
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
        # The outermost go last: a server takes `saved_model.pb` to mean that the rest is there.
        made = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        for path in sorted(made, key=lambda path: -len(path.parts)):
            target.upload(path, str(path.relative_to(folder)))


@contextlib.contextmanager
def replacing_own(url: str, names: Iterable[str]) -> Iterator[Path]:
    """`into` for the files `names`, which replace only what it wrote before and nobody changed."""
    target, written = store.open_store(url), read_json(f"{url}/{_CHECKSUMS}").get("crc32c", {})
    for name in sorted(names):
        digest, content = checksums.new(), store.read_whole(target, name)
        digest.update(content or b"")
        if content is not None and checksums.as_text(digest) != written.get(name):
            raise InputError(
                f"{target.url}/{name} exists, and is not as this command left it. Move it away, or "
                "choose another --output."
            )
    with into(url) as folder:
        yield folder
        sums = {path.name: checksums.of_file(path) for path in folder.iterdir()}
        files.write_text(folder / _CHECKSUMS, json.dumps({"format": 1, "crc32c": sums}))


def read_json(url: str) -> dict[str, Any]:
    """The object in a JSON file. It is empty if there is no file, or it holds anything else."""
    parent, name = store.parent_and_name(url)
    with contextlib.suppress(json.JSONDecodeError, UnicodeDecodeError):
        content = json.loads(store.read_whole(store.open_store(parent), name) or b"")
        if isinstance(content, dict):
            return content
    return {}


def exists(url: str) -> bool:
    """Whether there is a file, or a folder that is not empty."""
    parent, name = store.parent_and_name(url)
    if name and store.open_store(parent).find(name):
        return True
    return not all(map(files.is_clutter, store.open_store(url).names()))
