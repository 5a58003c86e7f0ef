import io
import os
import shutil
import tarfile
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf

from pipeline.errors import InputError
from pipeline.sources import cached, datasets, imagenet, records, tar_format, tfds
from pipeline.sources.settings import DataSettings
from pipeline.storage import volume
from pipeline.storage.windows import FileWindow
from tests import layouts, support

ALL = layouts.NAMED | layouts.NUMBERED


def opened(path, **settings):
    return datasets.open_dataset(DataSettings(data=str(path), **settings))


def expected(examples):
    return sorted((layouts.SYNSETS.index(label), data) for _, label, data in examples)


@pytest.mark.parametrize("layout", ALL)
def test_every_layout_gives_the_same_images_and_labels(layout, tmp_path):
    data = layouts.splits()
    path = ALL[layout](tmp_path, data)
    before = support.snapshot(tmp_path)
    for dataset in (opened(path), opened(path)):  # The second comes from the cache.
        assert support.content(dataset.train) == expected(data["train"])
        assert support.content(dataset.validation) == expected(data["val"])
        assert dataset.classes == layouts.SYNSETS or layout in layouts.NUMBERED
        assert (dataset.outputs, dataset.skipped) == (3, {"train": [], "validation": []})
    assert support.snapshot(tmp_path) == before


@pytest.mark.parametrize("layout", ALL)
def test_a_validation_split_may_lack_a_class(layout, tmp_path):
    data = layouts.splits()
    data["val"] = [row for row in data["val"] if row[1] == layouts.SYNSETS[2]]
    assert support.content(opened(ALL[layout](tmp_path, data)).validation) == expected(data["val"])


@pytest.mark.parametrize("layout", sorted(ALL.keys() - {"TFDS", "Parquet", "official tars"}))
def test_a_validation_class_that_training_lacks_is_an_error(layout, tmp_path):
    data = layouts.splits()
    data["train"] = [row for row in data["train"] if row[1] != layouts.SYNSETS[1]]
    with pytest.raises(InputError, match=r"validation split .* has the class '(n02105855|1|2)'"):
        opened(ALL[layout](tmp_path, data))


@pytest.mark.parametrize(
    "layout", ["folders", "official tars", "WebDataset", "TFRecords", "Parquet", "CSV"]
)
def test_broken_images_are_named_up_to_one_percent(layout, tmp_path):
    data = layouts.splits(70)
    good, (first, second, third, *rest) = list(data["train"]), data["train"]
    data["train"] = [(*first[:2], first[2][:-300]), (*second[:2], b""), third, *rest]
    dataset = opened(ALL[layout](tmp_path / "two", data))
    assert support.content(dataset.train) == expected(good[2:])
    assert [("train_0000" in a, "train_0001" in b) for a, b in [dataset.skipped["train"]]] == [
        (True, True)
    ]
    data["train"][2] = (*third[:2], b"<html>Not found</html>")
    with pytest.raises(InputError, match=r"More than 1 % .*3 of 210"):
        opened(ALL[layout](tmp_path / "three", data))


def test_clutter_is_passed_over_and_odd_names_work(tmp_path):
    (_, _, jpeg), png = (
        support.examples(1)[0],
        support.encode(support.Image.new("P", (5, 5)), "PNG"),
    )
    names = [
        "a b.JPG",
        "猫.jpeg",
        "png.JPEG",
        "no extension",
        "download.php",
        "deeper/x.jpg",
        os.fsdecode(b"\xff.jpg"),
    ]
    for name in names:
        support.write(tmp_path / "train/café" / name, png if "png" in name else jpeg)
    for name in (
        ".DS_Store",
        "._a.jpg",
        "Thumbs.db",
        "notes.txt",
        ".hidden/x.jpg",
        "../.git/x.jpg",
        "../__MACOSX/x/y.jpg",
        "../../labels.csv",
    ):
        support.write(tmp_path / "train/café" / name, b"BMW, a text")
    support.write(tmp_path / "train/train/x.jpg", jpeg)
    support.write(tmp_path / unicodedata.normalize("NFD", "val/café/x.jpg"), jpeg)
    dataset = opened(tmp_path)
    assert (dataset.classes, dataset.validation.targets.tolist()) == (("café", "train"), [0])
    assert {dataset.train.name(n) for n in range(7)} == {f"train/café/{name}" for name in names}
    assert (len(dataset.train), dataset.skipped["train"]) == (8, [])


@pytest.mark.parametrize(
    "classes",
    [("car", "train", "truck"), ("freight train", "test tube"), tuple(map(str, range(12)))],
)
def test_classes_without_splits_get_a_holdout(classes, tmp_path, caplog):
    images = support.examples(4)[:10]
    support.write_folders(tmp_path, [(n, name, x) for name in classes for n, _, x in images])
    dataset = opened(tmp_path)
    assert dataset.classes == classes
    assert sorted(dataset.validation.targets) == list(range(len(classes)))
    assert opened(shutil.copytree(tmp_path, "copy")).fingerprint() == dataset.fingerprint()


def test_images_without_labels_are_an_error(tmp_path):
    layouts.folders(tmp_path, {"train": layouts.splits()["train"], "val": []})
    support.write(tmp_path / "test/1.jpg", support.examples(1)[0][2])
    assert len(opened(tmp_path).validation) == 2  # A competition's `test` is left alone.
    (tmp_path / "test").rename(tmp_path / "val")
    for folder in (tmp_path, tmp_path / "val"):
        with pytest.raises(InputError, match=r"1\.jpg has no label"):
            opened(folder)


def test_labels_out_of_range_are_errors(tmp_path):
    data, image = layouts.splits(), support.examples(1)[0][2]
    support.write(tmp_path / "a/train-0.tar", layouts.tar([("x.jpg", image), ("x.cls", b"-1")]))
    shard = next(layouts.tfds_folder(tmp_path / "b", data).rglob("*train*00000*"))
    with shard.open("ab") as file:
        records.write(file, {"image": image, "label": 3})
    with next(layouts.tfrecords(tmp_path / "c", data).glob("train*")).open("ab") as file:
        records.write(
            file,
            {"image/encoded": image, "image/class/label": 1001, "image/class/synset": b"n01751748"},
        )
    path = next(layouts.parquet(tmp_path / "d", data).rglob("train*"))
    table = pyarrow.parquet.read_table(path)
    pyarrow.parquet.write_table(table.set_column(1, "label", [[7] * 15]), path)
    for folder, label in zip("abcd", (-1, 3, 1001, 7), strict=True):
        with pytest.raises(InputError, match=f"label '?{label}.* out of range"):
            opened(tmp_path / folder)


@pytest.mark.parametrize(
    "layout", ["official tars", "WebDataset", "TFRecords", "TFDS", "Parquet", "zip", "tar.gz"]
)
def test_a_shard_that_is_cut_short_is_an_error_even_after_indexing(layout, tmp_path):
    path = Path(ALL[layout](tmp_path, layouts.splits()))
    opened(path)
    victim = path if path.is_file() else min(path.rglob("*train*"))
    os.truncate(victim, victim.stat().st_size // 2)
    with pytest.raises(InputError, match=victim.name):
        opened(path)


def test_an_index_is_reused_until_the_data_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(cached, "MANY_FILES", 10)
    layouts.folders(tmp_path, layouts.splits())
    first = opened(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(volume, "FileWindow")
        assert opened(tmp_path).fingerprint() == first.fingerprint()
    (tmp_path / first.train.name(0)).unlink()
    assert len(opened(tmp_path).train) == 14
    next(Path(os.environ["XDG_CACHE_HOME"]).glob("*/indexes/*[!k]")).write_bytes(b"damaged")
    assert len(opened(tmp_path).train) == 14


def test_an_archive_cannot_write_outside_the_cache(tmp_path):
    with tarfile.open(tmp_path / "x.tar.gz", "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../outside.jpg"), io.BytesIO())
    with pytest.raises(InputError, match="Cannot unpack"):
        opened(tmp_path / "x.tar.gz")


def test_tfds_prepares_a_data_set_by_its_name(tmp_path, monkeypatch):
    library, data = tfds.library(), layouts.splits()
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(library.core.utils.gcs_utils, "_is_gcs_disabled", True)

    class TestPhotos(library.core.GeneratorBasedBuilder):
        VERSION = library.core.Version("1.0.0")
        code_path = None

        def _info(self):
            kinds = {
                "picture": library.features.Image(),
                "kind": library.features.ClassLabel(names=layouts.SYNSETS),
            }
            return library.core.DatasetInfo(
                builder=self, features=library.features.FeaturesDict(kinds)
            )

        def _split_generators(self, manager):
            return {
                "train": self._generate_examples("train"),
                "test": self._generate_examples("val"),
            }

        def _generate_examples(self, split):
            return ((n, {"picture": io.BytesIO(x), "kind": c}) for n, c, x in data[split])

    dataset = opened("tfds:test_photos")
    assert support.content(dataset.train) == expected(data["train"])
    assert support.content(dataset.validation) == expected(data["val"])


@pytest.mark.parametrize("seed", range(5))
def test_tar_members_are_those_that_tarfile_finds(seed, tmp_path):
    random = np.random.default_rng(seed)
    members = [
        (f"{'é' * random.integers(1, 150)}{n}", random.bytes(random.choice([0, 1, 511, 512, 9000])))
        for n in range(30)
    ]
    path = support.write(tmp_path / "x.tar", layouts.tar(members, 1 + seed % 2))
    with FileWindow(str(path)) as window, tarfile.open(path) as archive:
        assert list(tar_format.members(window, 0, window.size)) == [
            (m.name, m.offset_data, m.size) for m in archive
        ]


def test_records_agree_with_tensorflow(tmp_path):
    random, path = np.random.default_rng(0), tmp_path / "x"
    rows = [
        {
            "text": "a" * int(2 ** random.uniform(0, 17)),
            "int": int(random.integers(-(2**n), 2**n)),
            "floats": [0.5] * (n + 1),
        }
        for n in range(63)
    ]
    with path.open("wb") as file:
        for row in rows:
            records.write(file, row | {"text": row["text"].encode()})
    found = [
        tf.train.Example.FromString(x) for x in tf.data.TFRecordDataset(path).as_numpy_iterator()
    ]
    assert found == [tf.train.Example.FromString(layouts.example(**row)) for row in rows]
    with FileWindow(str(path)) as window:
        assert [
            {k.decode(): records.values(window, v) for k, v in f.items()}
            for f in records.scan(window)
        ] == [row | {"text": [row["text"]], "int": [row["int"]]} for row in rows]


def test_the_first_validation_images_have_their_published_classes():
    synsets = sorted(
        {imagenet.validation_synset(f"ILSVRC2012_val_{n}.JPEG") for n in range(1, 50_001)}
    )
    first = [imagenet.validation_synset(f"ILSVRC2012_val_{n:08}.JPEG") for n in range(1, 6)]
    assert [synsets.index(synset) for synset in first] == [65, 970, 230, 809, 516]


def test_shortened_official_tars_keep_imagenets_classes(caplog):
    dataset = opened(support.shared("imagenet-layout"))
    assert (len(dataset.train), dataset.outputs, set(dataset.train.targets)) == (
        100,
        1000,
        set(range(10)),
    )
    by_name = sorted(range(10), key=dataset.validation.name)
    assert dataset.validation.targets[by_name[:5]].tolist() == [65, 970, 230, 809, 516]
    assert "validation classes have no training images" in caplog.text
