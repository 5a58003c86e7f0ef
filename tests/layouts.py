"""Writers for every layout, by the tools that people make them with.

Each takes a folder and {"train": examples, "val": examples}, and returns what `--data` gets.
"""

import csv
import gzip
import io
import json
import shutil
import tarfile

import pyarrow
import pyarrow.parquet
import tensorflow as tf

from pipeline.sources import imagenet, tfds
from tests import support

SYNSETS = ("n01751748", "n02105855", "n09193705")  # Those of validation images 1, 3 and 2.


def splits(train=5, val=2):
    names = dict(zip(support.CLASSES, SYNSETS, strict=True))
    found = {"train": support.examples(train), "val": support.examples(val, "test")}
    return {s: [(stem, names[label], data) for stem, label, data in x] for s, x in found.items()}


def tar(members, format=tarfile.PAX_FORMAT):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", format=format) as archive:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(data), 1.5 if format == tarfile.PAX_FORMAT else 1
            archive.addfile(info, io.BytesIO(data))
    return file.getvalue()


def numbered(examples):
    """Validation images under ImageNet's names, whose numbers give their classes."""
    names = (f"ILSVRC2012_val_{number:08}.JPEG" for number in range(1, 50_001))
    for _, label, data in reversed(examples):
        yield next(name for name in names if imagenet.validation_synset(name) == label), data


def folders(root, data, train="train", val="val"):
    support.write_folders(root / train, data["train"])
    support.write_folders(root / val, data["val"])
    return root


def wrapped_folders(root, data):
    folders(root / "archive", data, "seg_train/seg_train", "seg_test/seg_test")
    support.write(root / "archive/seg_pred/unlabelled.jpg", data["val"][0][2])
    return root


def linked_folders(root, data):
    folders(root / "elsewhere", data)
    (root / "data").mkdir()
    (root / "data/TRAINING").symlink_to(root / "elsewhere/train")
    (root / "data/Valid").symlink_to(root / "elsewhere/val")
    (root / "elsewhere/train" / SYNSETS[0] / "loop").symlink_to(root / "elsewhere/train")
    return root / "data"


def flat_validation(root, data):
    support.write_folders(root / "train", data["train"])
    for name, image in numbered(data["val"]):
        support.write(root / "validation" / name, image)
    return root


def kaggle(root, data):
    inner, lines = root / "ILSVRC/Data/CLS-LOC", ["ImageId,PredictionString"]
    support.write_folders(inner / "train", data["train"])
    support.write(inner / "test/ILSVRC2012_test_00000001.JPEG", data["val"][0][2])
    support.write(root / f"ILSVRC/Annotations/CLS-LOC/train/{SYNSETS[0]}/a.xml", b"<a/>")
    for number, (_, label, image) in enumerate(data["val"], 100):
        support.write(inner / f"val/ILSVRC2012_val_{number:08}.JPEG", image)
        lines.insert(1, f"ILSVRC2012_val_{number:08},{label} 1 2 30 40 {label} 5 6 7 8 ")
    (root / "LOC_val_solution.csv").write_text("\n".join(lines))
    return root


def class_tars(data):
    for synset in reversed(SYNSETS):
        own = [(f"{synset}_{stem}.JPEG", x) for stem, label, x in data["train"] if label == synset]
        yield f"{synset}.tar", tar(own, tarfile.GNU_FORMAT)


def official_tars(root, data):
    support.write(root / "ILSVRC2012_img_train.tar", tar(class_tars(data), tarfile.GNU_FORMAT))
    support.write(root / "ILSVRC2012_img_val.tar", tar(numbered(data["val"]), tarfile.GNU_FORMAT))
    support.write(root / "ILSVRC2012_devkit_t12.tar.gz", b"")
    return root


def half_unpacked_tars(root, data):
    for name, content in class_tars(data):
        support.write(root / "train" / name, content)
    support.write(root / "ILSVRC2012_img_val.tar", tar(numbered(data["val"])))
    return root


def tar_of_folders(root, data, format=tarfile.GNU_FORMAT):
    members = [(f"./{'long' * 22}/{s}/{c}/{n}.jpg", x) for s in data for n, c, x in data[s]]
    clutter = [(name.replace("/train_", "/._train_"), b"\0") for name, _ in members[:3]]
    return support.write(root / "photos.tar", tar(members + clutter, format))


def webdataset(root, data):
    for split, shard in (("train", 0), ("train", 1), ("validation", 0)):
        members = []
        for stem, label, image in data["train"][shard::2] if split == "train" else data["val"]:
            sample = [(f"{stem}.cls", b"%d" % SYNSETS.index(label)), (f"{stem}.jpg", image)]
            members += [*sample[:: 1 - 2 * shard], (f"{stem}.json", b'{"width": 1}')]
        support.write(root / f"imagenet1k-{split}-{shard:04}.tar", tar(members))
    return root


def example(**features):
    def feature(value):
        if isinstance(value, int):
            return {"int64_list": {"value": [value]}}
        if isinstance(value, list):
            return {"float_list": {"value": value}}
        return {"bytes_list": {"value": [value.encode() if isinstance(value, str) else value]}}

    named = {key.replace("_", "/"): feature(value) for key, value in features.items()}
    return tf.train.Example(features={"feature": named}).SerializeToString()


def tfrecords(root, data, synsets=True):
    root.mkdir(exist_ok=True)
    for split, examples in (("train", data["train"]), ("validation", data["val"])):
        for shard in range(2):
            with tf.io.TFRecordWriter(str(root / f"{split}-{shard:05}-of-00002")) as writer:
                for stem, label, image in examples[shard::2]:
                    more = {"image_class_synset": label, "image_filename": stem} if synsets else {}
                    number = SYNSETS.index(label) + 1
                    writer.write(
                        example(
                            image_encoded=image,
                            image_class_label=number,
                            image_object_bbox_xmin=[],
                            **more,
                        )
                    )
    return root


def tfds_folder(root, data):
    library = tfds.library()
    kinds = library.features
    features = kinds.FeaturesDict(
        {"image": kinds.Image(), "label": kinds.ClassLabel(names=SYNSETS)}
    )
    identity = library.core.DatasetIdentity(
        "photos", library.core.Version("5.1.0"), str(root / "photos/5.1.0"), ""
    )
    writer = library.core.SequentialWriter(
        library.core.DatasetInfo(builder=identity, features=features), 4
    )
    unlabelled = [("", -1, data["val"][0][2])]
    rows = {"train": data["train"], "validation": data["val"], "test": unlabelled}
    (root / "photos/5.1.0").mkdir(parents=True)
    writer.initialize_splits(list(rows))
    writer.add_examples(
        {s: [{"image": io.BytesIO(x), "label": c} for _, c, x in rows[s]] for s in rows}
    )
    writer.close_all()
    return root / "photos"


def parquet(root, data):
    (root / "data").mkdir(parents=True)
    # The validation file numbers its classes the other way round.
    for split, examples, names in (
        ("train", data["train"], SYNSETS),
        ("validation", data["val"], SYNSETS[::-1]),
    ):
        rows = [
            {"image": {"bytes": x, "path": f"{n}.jpg"}, "label": names.index(c)}
            for n, c, x in examples
        ]
        info = {"info": {"features": {"label": {"names": names, "_type": "ClassLabel"}}}}
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps(info)})
        pyarrow.parquet.write_table(
            table, root / f"data/{split}-00000-of-00001.parquet", row_group_size=4
        )
    (root / "README.md").write_text("# Photos")
    return root


def csv_files(root, data):
    for split, examples in data.items():
        for stem, _, image in examples:
            support.write(root / "images" / f"{stem}.jpg", image)
        with (root / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("id", "label"), *(row[:2] for row in examples)])
    return root


def archive(format):
    return lambda root, data: shutil.make_archive(
        root / "photos", format, folders(root / "x", data)
    )


def two_zips(root, data):
    for split, examples in data.items():
        support.write_folders(root / "x" / split, examples)
        shutil.make_archive(root / "data" / split, "zip", root / "x", split)
    return root / "data"


def gzipped_webdataset(root, data):
    for path in list(webdataset(root, data).iterdir()):
        support.write(path.with_suffix(".tar.gz"), gzip.compress(path.read_bytes()))
        path.unlink()
    return root


NAMED = {
    "folders": folders,
    "test folder": lambda root, data: folders(root, data, "Train", "Test"),
    "wrapped folders": wrapped_folders,
    "linked folders": linked_folders,
    "flat validation": flat_validation,
    "Kaggle": kaggle,
    "official tars": official_tars,
    "half unpacked tars": half_unpacked_tars,
    "GNU tar of folders": tar_of_folders,
    "pax tar of folders": lambda root, data: tar_of_folders(root, data, tarfile.PAX_FORMAT),
    "ustar of folders": lambda root, data: tar_of_folders(root, data, tarfile.USTAR_FORMAT),
    "TFRecords": tfrecords,
    "TFDS": tfds_folder,
    "Parquet": parquet,
    "CSV": csv_files,
    "zip": archive("zip"),
    "tar.gz": archive("gztar"),
    "two zips": two_zips,
}
NUMBERED = {
    "WebDataset": webdataset,
    "gzipped WebDataset": gzipped_webdataset,
    "1-based TFRecords": lambda root, data: tfrecords(root, data, synsets=False),
}
