"""Results that are made in a scratch folder, and reach a folder or a bucket only once whole."""

import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pipeline import datasets, files, storage
from pipeline.errors import InputError

_CHECKSUMS = ".written.json"
_MAX_JSON = 2**28


@contextlib.contextmanager
def into(url: str) -> Iterator[Path]:
    """Yields an empty folder, whose files then replace those of the same names in `url`.

    A place that cannot be written is refused before the work begins.
    """
    url = datasets.locate_path(url)
    remote = storage.Folder(url) if url.startswith(storage.SCHEME) else None
    try:
        if not remote:
            Path(url).mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(files.PARTIAL, ".", None if remote else url)
    except OSError as error:
        raise InputError(f"Cannot write to {url}: {error.strerror}.") from None
    with scratch as folder:
        yield Path(folder)
        # The outermost go last: a server takes `saved_model.pb` to mean that the rest is there.
        made = sorted(filter(Path.is_file, Path(folder).rglob("*")))
        for path in sorted(made, key=lambda path: -len(path.parts)):
            name = path.relative_to(folder)
            if remote:
                remote.upload(path, str(name))
                continue
            with files.writing(target := Path(url, name)):
                target.parent.mkdir(parents=True, exist_ok=True)
                path.replace(target)


@contextlib.contextmanager
def replacing_own(url: str, names: Iterable[str]) -> Iterator[Path]:
    """`into` for the files `names`, which replace only what it wrote before and nobody changed."""
    url = datasets.locate_path(url)
    remote = storage.Folder(url) if url.startswith(storage.SCHEME) else None
    written = read_json(f"{url}/{_CHECKSUMS}").get("crc32c", {})
    for name in sorted(names):
        if remote:
            checksum = found.crc32c if (found := remote.find(name)) else None
        else:
            checksum = storage.crc32c(Path(url, name)) if Path(url, name).is_file() else None
        if checksum not in (None, written.get(name)):
            raise InputError(
                f"{url}/{name} exists, and is not as this command left it. Move it away, or choose "
                "another --output."
            )
    with into(url) as folder:
        yield folder
        checksums = {path.name: storage.crc32c(path) for path in folder.iterdir()}
        files.write_text(folder / _CHECKSUMS, json.dumps({"format": 1, "crc32c": checksums}))


def read_json(url: str) -> dict[str, Any]:
    """The object in a JSON file. It is empty if there is no file, or it holds anything else."""
    url = datasets.locate_path(url)
    parent, _, name = url.rpartition("/")
    with contextlib.suppress(OSError, json.JSONDecodeError, UnicodeDecodeError):
        if url.startswith(storage.SCHEME):
            found = (remote := storage.Folder(parent)).find(name)
            data = remote.read(name, 0, min(found.size, _MAX_JSON)) if found else b""
        else:
            with open(url, "rb") as file:
                data = file.read(_MAX_JSON)
        if isinstance(content := json.loads(data), dict):
            return content
    return {}


def exists(url: str) -> bool:
    """Whether there is a file, or a folder that is not empty."""
    url = datasets.locate_path(url)
    if not url.startswith(storage.SCHEME):
        return Path(url).is_file() or any(Path(url).glob("[!.]*"))
    parent, _, name = url.rpartition("/")
    is_object = url.count("/") > 2 and storage.Folder(parent).find(name)
    return bool(is_object or next(storage.Folder(url).objects(), None))
