"""Every kind of Store keeps the same promises."""

from pathlib import Path

import pytest

from pipeline.errors import InputError
from pipeline.storage import store


@pytest.mark.parametrize("url", ["some/folder", "gs://bucket/some/folder/"])
def test_a_store_lists_reads_and_writes(url, bucket):
    folder, source = store.open_store(url), Path("source")
    assert (folder.names(), folder.find("a"), store.read_whole(folder, "a")) == (set(), None, None)
    source.write_bytes(b"0123456789")
    folder.write("a", b"")
    folder.upload(source, "inner/b")
    for start, stop in ((0, 4), (4, 10)):
        folder.append(source, "c", start, stop)
    whole = [(name, 10, store.crc32c(source)) for name in ("c", "inner/b")]
    assert sorted(folder.objects())[1:] == whole and folder.names() == {"a", "c", "inner"}
    assert (folder.read("c", 3, 4), store.read_whole(folder, "a")) == (b"3456", b"")
    for _ in range(2):
        folder.delete("a")
    assert folder.find("a") is None and folder.find("inner") is None


def test_an_unknown_scheme_is_named():
    with pytest.raises(InputError, match="only gs:// is known"):
        store.open_store("ftp://host/folder")
