"""Every kind of Store keeps the same promises."""

import collections
import time
from pathlib import Path

import pytest

from pipeline.errors import InputError
from pipeline.storage import checksums, gcs, store


@pytest.mark.parametrize("kind", ["disk", "bucket", "s3"])
def test_a_store_lists_reads_and_writes(kind, request):
    top = "." if kind == "disk" else request.getfixturevalue(kind).url
    folder, source = store.open_store(f"{top}/some/folder/"), Path("source")
    assert (folder.names(), folder.find("a"), store.read_whole(folder, "a")) == (set(), None, None)
    source.write_bytes(b"0123456789")
    folder.write("a", b"")
    folder.upload(source, "inner/b")
    for start, stop in ((0, 4), (4, 10)):
        folder.append(source, "c", start, stop)
    whole = sorted(folder.objects())[1:]
    assert [found[:2] for found in whole] == [("c", 10), ("inner/b", 10)]
    assert folder.names() == {"a", "c", "inner"}
    assert (folder.read("c", 3, 4), store.read_whole(folder, "a")) == (b"3456", b"")
    assert (folder.read("c", 8, 4), folder.read("c", 12, 4)) == (b"89", b"")
    for found in whole:
        digest = checksums.feed(folder.new_digest(), source)
        assert folder.confirms(found, digest)
        digest.update(b"more")
        assert not folder.confirms(found, digest)
    for _ in range(2):
        folder.delete("a")
    assert folder.find("a") is None and folder.find("inner") is None


def test_an_unknown_scheme_is_named():
    with pytest.raises(InputError, match="only gs:// and s3:// are known"):
        store.open_store("ftp://host/folder")


def test_no_name_in_cloud_storage_is_written_twice_in_a_second(bucket, monkeypatch):
    monkeypatch.setattr(gcs, "WRITE_SECONDS", 0.4)
    folder, times = store.open_store("gs://bucket/run"), collections.defaultdict(dict)
    Path("log").write_bytes(b"0123456789")
    monkeypatch.setattr(
        "google.cloud.storage.Blob._set_properties",
        lambda blob, value, set=gcs.storage.Blob._set_properties: (
            # Each write has a time of its own, which a later read only repeats.
            times[value["name"]].setdefault(value["updated"], time.monotonic()),
            set(blob, value),
        ),
    )
    for name in ("a", "b"):
        for start, stop in ((0, 4), (4, 10)):
            folder.append(Path("log"), name, start, stop)
    assert sorted(map(len, times.values())) == [1, 1, 2, 2] and folder.names() == {"a", "b"}
    pairs = (times[name].values() for name in ("run/a", "run/b"))
    assert all(second - first >= 0.4 for first, second in pairs)


def test_s3_pages_takes_large_files_in_parts_and_names_its_refusals(s3, monkeypatch):
    folder = store.open_store(s3.url)
    Path("large").write_bytes(bytes(range(256)) * 2**16)
    folder.upload(Path("large"), "large")
    assert "-" in (found := folder.find("large")).tag
    assert folder.confirms(found, digest := checksums.feed(folder.new_digest(), Path("large")))
    folder.write("large", b"other")
    assert not folder.confirms(found, digest)
    folder._client.meta.events.register(
        "provide-client-params.s3.ListObjectsV2", lambda params, **_: params.update(MaxKeys=2)
    )
    for name in "abcd":
        folder.write(name, b"")
    assert folder.names() == {*"abcd", "large"}
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(InputError, match="is refused"):
        store.open_store(s3.url)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", "absent")
    for name in ("AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID"):
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match="No valid credentials"):
        store.open_store(s3.url)
