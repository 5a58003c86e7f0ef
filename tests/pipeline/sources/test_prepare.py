import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.sources import datasets, prepared, tfds
from pipeline.sources.settings import DataSettings
from tests import support


def prepare(data, output="out", **settings):
    prepared.prepare(
        prepared.PrepareSettings(data=str(data), output=output, shard_size=16, **settings)
    )
    return datasets.read(DataSettings(data=output))


def test_tfds_loads_resized_shuffled_shards(photos):
    dataset = prepare(photos, short_side=80)
    library = tfds.library()
    builder = library.builder_from_directory("out")
    assert builder.info.features["label"].names == list(support.CLASSES) == list(dataset.classes)
    assert builder.info.splits["train"].shard_lengths == [15] * 4
    rows = list(library.as_numpy(builder.as_dataset(split="train+validation")))
    assert len({row["file_name"] for row in rows}) == len(rows) == 81
    for row in rows:
        name, (height, width, _) = row["file_name"].decode(), row["image"].shape
        expected = np.asarray(Image.open(photos / name).resize((width, height)), float)
        assert min(height, width) == 80 and np.abs(row["image"] - expected).mean() < 5
        assert name.split("/")[1] == support.CLASSES[row["label"]]
    assert all(len(set(part)) == 3 for part in np.split(dataset.train.targets, 4))


def test_the_index_travels_with_the_shards_but_is_not_needed(photos, monkeypatch):
    dataset = prepare(photos)
    shutil.copytree("out", "copy")
    with monkeypatch.context() as patch:
        patch.delattr(tfds, "read_folder")
        assert support.content(datasets.read(DataSettings(data="copy")).train) == support.content(
            dataset.train
        )
    Path("copy", tfds.INDEX).unlink()
    assert datasets.read(DataSettings(data="copy")).fingerprint() == dataset.fingerprint()


def test_small_arrays_and_their_values_lose_nothing():
    x, y = support.fashion(10)
    np.savez("d.npz", x_train=x, y_train=np.c_[np.arange(30), y + 0.5])
    dataset = prepare("d.npz")
    assert (len(dataset.train), len(dataset.validation)) == (27, 3)
    for (number, value), data in support.content(dataset.train) + support.content(
        dataset.validation
    ):
        assert (
            value == y[int(number)] + 0.5 and (decode.decode(data)[..., 0] == x[int(number)]).all()
        )


def test_other_contents_are_never_overwritten(photos):
    prepare(photos)
    before = support.snapshot("out")
    prepare(photos)
    with pytest.raises(InputError, match="quality was 90, and is now 50"):
        prepare(photos, quality=50)
    assert support.snapshot("out") == before
    support.write(Path("mine/notes.txt"), b"")
    with pytest.raises(InputError, match="not empty"):
        prepare(photos, "mine")
    with pytest.raises(InputError, match="inside the data"):
        prepare(photos, str(photos / "out"))


def test_it_goes_on_after_a_kill(photos):
    flags = [f"--data={photos}", "--shard_size=1"]
    process = support.start("pipeline.prepare", *flags, "--output=out")
    support.wait_for(lambda: len(list(Path("out").glob("images-*"))) > 2, process)
    process.kill()
    support.finish(process)
    first = min(Path("out").glob("images-*"))
    written = first.stat().st_mtime_ns
    with pytest.raises(InputError, match="partly prepared"):
        datasets.read(DataSettings(data="out"))
    assert support.command("pipeline.prepare", *flags, "--output=out").returncode == 0
    assert first.stat().st_mtime_ns == written
    assert (
        datasets.read(DataSettings(data="out")).fingerprint()
        == prepare(photos, "whole").fingerprint()
    )


def test_a_bucket_is_written_across_nodes_and_trained_from(photos, bucket):
    bucket.fault = lambda method, path: (
        403 if method == "POST" and len(bucket.requests) > 8 else None
    )
    with pytest.raises(InputError, match="refused"):
        prepare(photos, "gs://bucket/out", cache_dir="first")
    bucket.fault = lambda method, path: 503 if len(bucket.requests) % 5 == 0 else None
    assert (
        prepare(photos, "gs://bucket/out", cache_dir="second").fingerprint()
        == prepare(photos).fingerprint()
    )
    assert trainer.train(support.config(data="gs://bucket/out"))["examples"] == 21


def test_an_image_that_only_decoding_exposes_is_named_everywhere(tmp_path):
    support.write_folders(tmp_path / "train", support.examples(40))
    support.write_folders(tmp_path / "val", support.examples(40, "test"))
    names = ["train/Bag/train_0003.jpg", "val/Bag/test_0003.jpg"]
    for path in (tmp_path / name for name in names):
        path.write_bytes(path.read_bytes().replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\xff"))
    result = trainer.train(support.config(data=tmp_path, steps=15))
    assert (result["skipped"], result["examples"]) == (names, 119)
    assert prepare(tmp_path).skipped == {"train": names[:1], "validation": names[1:]}
    assert (
        json.loads(support.command("pipeline.inspect", f"--data={tmp_path}", "--json").stdout)[
            "skipped"
        ]
        == names
    )
