"""Several labels an image, from every layout that can hold them."""

import json

import numpy as np
import pyarrow.parquet
import pytest
import tensorflow as tf

from pipeline.errors import InputError
from pipeline.sources import cells, datasets, prepared, tfds
from pipeline.sources.settings import DataSettings
from tests import layouts, support
from tests.collection import NAMES, Collection, picture

LISTS = [[0], [1, 2], [], [0, 1, 2], [2], [0, 1]]
NAMED = [[NAMES[k] for k in own] for own in LISTS]
MARKS = [[int(k in own) for k in range(3)] for own in LISTS]
IMAGES = [support.encode(picture(n)) for n in range(6)]


def read(path, **settings):
    return datasets.read(DataSettings(data=str(path), **settings))


def lists(dataset):
    assert dataset.task == "multilabel"
    return [[k for k in row if k >= 0] for row in dataset.train.targets.tolist()]


def table(header, cells, name="t.csv", rows=range(6)):
    d = Collection()
    d.add("{n}.jpg", (6,))
    d.text(
        name,
        header,
        (f"{n}.jpg{',' if header else ' '}{x}" for n, x in zip(rows, cells, strict=True)),
    )
    return d.root


def write_records(folder, labels):
    folder.mkdir()
    with tf.io.TFRecordWriter(str(folder / "train.tfrecord")) as writer:
        for image, label in zip(IMAGES, labels, strict=False):
            kind = {int: "int64_list", float: "float_list", str: "bytes_list"}[type(labels[0][0])]
            values = [x.encode() if isinstance(x, str) else x for x in label]
            features = {
                "image": {"bytes_list": {"value": [image]}},
                "label": {kind: {"value": values}},
            }
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())
    return folder


def write_parquet(folder, labels, metadata=None):
    folder.mkdir()
    columns = labels if isinstance(labels, dict) else {"labels": labels}
    images = IMAGES[: len(next(iter(columns.values())))]
    pyarrow.parquet.write_table(
        pyarrow.table({"image": images, **columns}, metadata=metadata), folder / "train.parquet"
    )
    return folder


def write_webdataset(folder, labels):
    members = []
    for n, (image, label) in enumerate(zip(IMAGES, labels, strict=False)):
        members += [(f"{n}.jpg", image), (f"{n}.json", json.dumps({"labels": label}).encode())]
    support.write(folder / "train-0.tar", layouts.tar(members))
    return folder


def write_json_lines(folder, labels):
    for n, image in enumerate(IMAGES):
        support.write(folder / f"{n}.jpg", image)
    lines = (json.dumps({"file_name": f"{n}.jpg", "labels": x}) for n, x in enumerate(labels))
    (folder / "metadata.jsonl").write_text("\n".join(lines))
    return folder


@pytest.mark.parametrize(
    ("header", "join"),
    [
        ("file,label", "|".join),
        ("file,finding", "; ".join),
        ("file,tags", " ".join),
        ("file,tags", lambda x: f'"{", ".join(x)}"'),
        ("file,label", lambda x: f'"{x}"'),
        ("file,target", lambda x: " ".join(str(NAMES.index(name)) for name in x)),
        ("file,elm,fir,oak", lambda x: ",".join(str(int(name in x)) for name in NAMES)),
        ("file,elm,fir,oak", lambda x: ",".join("x" * (name in x) for name in NAMES)),
        (
            "file,elm,fir,oak,width",
            lambda x: ",".join(str(name in x).upper() for name in NAMES) + ",24",
        ),
    ],
)
def test_tables_need_no_flag(header, join):
    dataset = read(table(header, map(join, NAMED)))
    assert lists(dataset) == LISTS and dataset.classes in (NAMES, ("0", "1", "2"))


def test_a_list_with_a_count_and_signs():
    rows = (" ".join(f"{2 * x - 1:2}" for x in row) for row in MARKS)
    root = table([], rows, "attributes.txt")
    (root / "attributes.txt").write_text("6\nelm fir oak\n" + (root / "attributes.txt").read_text())
    assert (lists(read(root)), read(root).classes) == (LISTS, NAMES)


def test_a_row_for_each_label_is_asked_about():
    root = table(
        "file,label", ["red elm", "oak", "oak", "oak", "oak", "oak", "fir"], rows=[*range(6), 0]
    )
    with pytest.raises(InputError, match=r"listed as both .* --task=multilabel"):
        read(root)
    dataset = read(root, task="multilabel")
    assert (dataset.classes, lists(dataset)) == (("fir", "oak", "red elm"), [[0, 2]] + [[1]] * 5)


@pytest.mark.parametrize(
    ("found", "verdict"),
    [
        (["red fox", "arctic fox", "red panda", "giant panda"], "classes"),
        (
            ["Apple scab", "Apple healthy", "Corn rust", "Corn healthy", "Grape black rot"],
            "classes",
        ),
        (["1 234,5", "2 000,25"], "values"),
        (["scab", "rust", "mildew", "scab rust", "rust mildew", "scab rust mildew"], "labels"),
        (["dog", "hot dog", "cat"], "ask"),
        (["cat dog", "dog bird", "bird cat"], "ask"),
    ],
)
def test_spaces_join_labels_only_by_evidence(found, verdict):
    def kind(task):
        first = cells.interpret(found, "kind", "here", task)[found[0]]
        return (
            "classes"
            if isinstance(first, str)
            else "labels"
            if isinstance(first[0], str)
            else "values"
        )

    if verdict != "ask":
        assert kind("") == verdict
        return
    with pytest.raises(InputError, match="--task=classification or --task=multilabel"):
        kind("")
    assert (kind("classification"), kind("multilabel")) == ("classes", "labels")


def test_unknown_marks_are_not_taken_for_zeros():
    with pytest.raises(InputError, match="a has -1 or empty cells beside 0"):
        read(
            table("file,a,b", ["1,0", "0,1", "-1,1", ",0", "1,1", "0,0"]), target_columns=("a", "b")
        )


@pytest.mark.parametrize(
    "write", [write_records, write_parquet, write_webdataset, write_json_lines]
)
@pytest.mark.parametrize("labels", [LISTS, NAMED, MARKS, np.array(MARKS, float).tolist()])
def test_lists_in_records(tmp_path, write, labels):
    assert lists(read(write(tmp_path / "data", labels))) == LISTS


@pytest.mark.parametrize(
    "write", [write_records, write_parquet, write_webdataset, write_json_lines]
)
def test_one_hot_lists_are_classes(tmp_path, write):
    targets = read(
        write(tmp_path / "data", np.eye(3, dtype=int)[[2, 0, 1, 1, 0, 0]].tolist())
    ).train.targets
    assert targets.tolist() == [2, 0, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "write", [write_records, write_parquet, write_webdataset, write_json_lines]
)
def test_lists_of_amounts_are_read_whole(tmp_path, write):
    for labels, task in (
        ([[0, 300], [1, 2]] * 3, "regression"),
        ([[0.5, 3.0], [1.0, 2.0]] * 3, ""),
    ):
        assert (
            read(write(tmp_path / f"for {task}", labels), task=task).train.targets.tolist()
            == labels
        )


def test_parquet_declares_names_or_has_a_column_for_each(tmp_path):
    info = {"info": {"features": {"labels": {"feature": {"names": NAMES}, "_type": "List"}}}}
    declared = read(write_parquet(tmp_path / "a", LISTS, {"huggingface": json.dumps(info)}))
    columns = dict(zip(NAMES, zip(*MARKS, strict=True), strict=True))
    wide = read(write_parquet(tmp_path / "b", columns), target_columns=NAMES)
    assert (declared.classes, lists(declared)) == (wide.classes, lists(wide)) == (NAMES, LISTS)


@pytest.mark.parametrize(
    "y", [np.array(MARKS), np.array(MARKS, float), LISTS, NAMED, list(map("|".join, NAMED))]
)
def test_arrays(y):
    x = support.fashion(2)[0]
    assert lists(datasets.open_whole(DataSettings(), {"x_train": x, "y_train": y})) == LISTS


def test_prepared_data_keeps_them_and_tfds_reads_them():
    root = table("file,label", map("|".join, NAMED))
    prepared.prepare(prepared.PrepareSettings(data=str(root), output="out", holdout=0))
    rows = tfds.library().as_numpy(
        tfds.library().builder_from_directory("out").as_dataset(split="train")
    )
    assert {row["file_name"]: row["label"].tolist() for row in rows} == {
        b"%d.jpg" % n: x for n, x in enumerate(LISTS)
    }
    with_index = lists(read("out"))
    (root.parent / "out" / tfds.INDEX).unlink()
    assert sorted(with_index) == sorted(LISTS) and lists(read("out")) == with_index
