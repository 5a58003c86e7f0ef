"""Zip files and compressed tars, which are unpacked once into the cache and then detected anew."""

import gzip
import itertools
import lzma
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from pipeline.errors import InputError
from pipeline.sources import cached
from pipeline.sources.evidence.inventory import TABLE_SUFFIXES, suffix_of
from pipeline.sources.settings import DataSettings
from pipeline.sources.tree import Tree
from pipeline.storage import files
from pipeline.storage.segments import Segments

_SUFFIX = r"\.(zip|tgz|tar\.(gz|bz2|xz))$"
_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    lzma.LZMAError,
    zlib.error,
    EOFError,
)


def unpack(tree: Tree, settings: DataSettings, tars: Sequence[str] = ()) -> Path | None:
    """The tables beside the archives come too. `tars` are plain ones that must be unpacked."""
    sources = list(tars) or tree.find(_SUFFIX, depth=1)
    if not sources:
        return None
    tables = [name for name in tree.entries().files if suffix_of(name) in TABLE_SUFFIXES]

    def convert(folder: Path) -> None:
        take = _Allowance(Segments(settings))
        for name in tables:
            take(tree.size(name))
            shutil.copyfile(tree.path(name), folder / name)
        for name in sources:
            stem = re.sub(rf"{_SUFFIX}|\.tar$", "", name, flags=re.IGNORECASE)
            try:
                _unpack(
                    tree.path(name),
                    folder,
                    stem,
                    take,
                    alone=len(sources) == 1 or stem.endswith(".csv"),
                )
            except (*_DAMAGE, RuntimeError) as error:  # The last is for a password.
                raise InputError(f"Cannot unpack {tree.path(name)}: {error}.") from None

    return cached.converted(tree, settings, sources + tables, convert)


class _Allowance:
    """Counts the bytes that are about to be written, and has the cache make room for them."""

    STEP = 2**26

    def __init__(self, segments: Segments) -> None:
        self._segments, self._taken, self._freed = segments, 0, 0

    def __call__(self, size: int) -> None:
        self._taken += size
        if self._taken > self._freed:
            self._freed = max(min(self._taken + self.STEP, self._segments.room), self._taken)
            self._segments.require(self._freed)


def _unpack(path: str, folder: Path, stem: str, take: _Allowance, alone: bool) -> None:
    """Several archives, such as `train.zip` and `val.zip`, get a folder each."""
    target = folder if alone else folder / stem
    if path.lower().endswith(".zip"):
        with zipfile.ZipFile(path) as archive:
            take(sum(member.file_size for member in archive.infolist()))
            archive.extractall(target)  # It drops any part of a name that would lead outside.
        return

    def admit(member: tarfile.TarInfo, into: str) -> tarfile.TarInfo | None:
        take(member.size)
        return tarfile.data_filter(member, into)

    with tarfile.open(path) as tar:
        names = [member.name for member in itertools.islice(tar, 16)]
        if path.endswith(".tar") or not any(
            re.search(r"\.(cls|tar)$|ILSVRC2012_val_", name) for name in names
        ):
            tar.extractall(target, filter=admit)
            return
        # WebDataset's and ImageNet's labels depend on the tar, so it stays one.
        assert tar.fileobj
        tar.fileobj.seek(0)
        (folder / stem).parent.mkdir(exist_ok=True)
        with files.atomic(folder / f"{stem}.tar") as file:
            while block := tar.fileobj.read(2**20):
                take(len(block))
                file.write(block)
