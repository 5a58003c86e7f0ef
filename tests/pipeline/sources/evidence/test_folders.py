"""Folders that are classes, and folders that are not."""

import shutil
import tarfile

import pytest
from PIL import ImageFilter

from tests import layouts, support
from tests.collection import NAMES, Collection

FEW = (2, 2, 1)


@pytest.fixture
def d():
    return Collection()


@pytest.mark.parametrize(
    ("train", "validation"),
    [
        ("a/b/train/{name}/{i}.jpg", "a/b/val/{name}/{i}.jpg"),
        ("seg_train/seg_train/{name}/{n}.jpg", "seg_test/seg_test/{name}/{n}.jpg"),
        ("TrainingSet/{name}/{n}.jpg", "TestSet/{name}/{n}.jpg"),
        ("train/{name}/{n}.jpg", "eval/{name}/{n}.jpg"),
        ("train/images/{name}/{n}.jpg", "dev/images/{name}/{n}.jpg"),
        ("{name}/train/{n}.jpg", "{name}/test/{n}.jpg"),
        ("{name}/images/Training/{n}.jpg", "{name}/images/Validation/{n}.jpg"),
        ("train_{half}/{name}/{n}.jpg", "val/{name}/{n}.jpg"),
        ("train/part{half}/{name}/{n}.jpg", "val/{name}/{n}.jpg"),
        ("{name}/{n}.jpg", "test/{name}/{n}.jpg"),
        ("train/{name}.{n}.jpg", "val/{name}.{n}.jpg"),
        ("train_images/{name}_{n}.jpg", "test_images/{name} ({n}).jpg"),
    ],
)
def test_splits_and_classes_in_any_arrangement(d, train, validation):
    d.add(train)
    d.add(validation, FEW)
    d.check(15, 5)
    with tarfile.open("photos.tar", "w") as archive:
        archive.add(d.root, ".")
    d.check(15, 5, data="photos.tar")


@pytest.mark.parametrize(
    "pattern",
    [
        "{name}/{i}.jpg",
        "{name}/{name}/{n}.jpg",
        "{name}/camera{half}/{n}.jpg",
        "{name}/2026-0{k}-1{half}/{n}.jpg",
        "batch_{half}/{name}/{n}.jpg",
        "{name[0]}/{name}/{n}.jpg",
        "day{half}/{name}-{n}.jpg",
        "images/{name}{n}.jpg",
    ],
)
def test_classes_without_splits(d, pattern):
    d.add(pattern)
    d.check()


@pytest.mark.parametrize(
    "names",
    [
        ("bus", "train", "truck"),
        ("bullet_train", "test_tube", "train"),
        ("invalid", "unclear", "valid"),
        ("mask", "no_mask", "wrong_mask"),
        ("logs", "planks", "plots"),
        ("class_0", "class_1", "class_2"),
        ("00000", "00001", "00002"),
        ("drawings", "paintings", "photos"),
    ],
)
@pytest.mark.parametrize(
    "pattern", ["{name}/{i}.jpg", "{name}/cam{half}/{i}.jpg", "train/{name}/{i}.jpg"]
)
def test_classes_whose_names_mean_something_else_elsewhere(d, names, pattern):
    d.add(pattern, names=names)
    d.check(classes=names)


@pytest.mark.parametrize(
    ("classes", "other", "reason"),
    [
        ("train/{name}/{n}.jpg", "test/{n}.jpg", "without labels"),
        ("train/{name}/{n}.jpg", "test/unknown/{n}.jpg", "without labels"),
        ("train/{name}/{n}.jpg", "test/test/{n}.jpg", "without labels"),
        ("train/{name}/{n}.jpg", "test/part{half}/{n}.jpg", "without labels"),
        ("train/{name}/{n}.jpg", "extra/0/{n}.jpg", "beside the split"),
        ("train/{name}/{n}.jpg", "train_augmented/{name}/{n}.jpg", "train is the folder"),
        ("{name}/{n}.jpg", "test/{n}.jpg", "without labels"),
        ("{name}/{n}.jpg", "Unlabeled/{n}.jpg", "no labels"),
        ("{name}/{n}.jpg", "wandb/run-1/media/{n}.png", "another tool"),
        ("{name}/{n}.jpg", "cover{n}.jpg", "beside the class"),
        ("images/{name}/{n}.jpg", "misc/{n}.jpg", "beside images"),
    ],
)
def test_what_is_left_out_is_accounted_for(d, classes, other, reason):
    d.add(classes)
    d.add(other, FEW)
    (unused,) = d.check(unused=5).reading.unused
    assert reason in unused.reason and other.startswith(unused.path.strip("."))


def test_a_dummy_class_may_be_named_like_a_real_one(d):
    d.add("train/{k}/{n}.jpg")
    d.add("test/0/{n}.jpg", FEW)
    d.check(classes=("0", "1", "2"), unused=5)


@pytest.mark.parametrize(
    ("pattern", "rename"),
    [
        ("{name}/images/{n}.png", lambda x: x.replace("images", "masks")),
        ("{name}/{n}.png", lambda x: x.replace(".", "_mask.")),
        ("{name}/{n}.png", lambda x: x.replace("/", "/masks/")),
        ("{name}/{n}.png", lambda x: x.replace("/", " GT/")),
        ("{name}/{n}.png", lambda x: "ground_truth/" + x.replace(".", "_mask.")),
        ("images/{name}/{i}.png", lambda x: x.replace("images", "segmentations")),
        ("{name}/{n}.png", lambda x: x.replace("/", "/thumbnails/")),
    ],
)
def test_masks_are_no_examples(d, pattern, rename):
    d.derive(d.add(pattern), rename)
    d.check(unused=15)


@pytest.mark.parametrize("copy", ["photos/photos", "photos/backup", "photos - Copy", "photos (1)"])
def test_a_second_copy_is_left_out(d, copy):
    d.add("photos/{name}/{i}.jpg")
    shutil.move(shutil.copytree(d.root / "photos", "second"), d.root / copy)
    assert [part.path for part in d.check(unused=15).reading.unused] == [copy]


def test_renderings_are_asked_about(d):
    d.derive(
        d.add("colour/{name}/{n}.png"),
        lambda x: x.replace("colour", "grey"),
        lambda x: x.convert("L"),
    )
    one, pooled, outer = d.refusal("same folders below each: elm, fir and oak")
    d.check(**one)
    assert (d.read(**pooled).classes, len(d.read(**pooled).train)) == (NAMES, 30)
    assert d.read(**outer).classes == ("colour", "grey")


def test_flat_renderings_are_no_classes_unasked(d):
    d.derive(
        d.add("sharp/{n}.png"),
        lambda x: x.replace("sharp", "soft"),
        lambda x: x.filter(ImageFilter.SMOOTH),
    )
    (offer,) = d.refusal("same pictures under the same names")
    assert d.read(**offer).classes == ("sharp", "soft")


@pytest.mark.parametrize(
    "pattern",
    [
        "batch{half}/{n}.jpg",
        "202{half}/{n}.jpg",
        "images_00{half}/{n}.jpg",
        "0000{half}/0000{half}{n:04}.jpg",
        "10{half}APPLE/IMG_{n}.jpg",
        "2026-01-0{half}/DSC{n}.jpg",
    ],
)
def test_parts_are_no_classes_unasked(d, pattern):
    d.add(pattern)
    (offer,) = d.refusal("parts of one collection")
    assert len(d.read(**offer).classes) == 2


@pytest.mark.parametrize(
    "pattern", ["train_images/{n}.jpg", "train/IMG_{n}.jpg", "train/images/{n}.jpg"]
)
def test_split_folders_are_never_classes(d, pattern):
    d.add(pattern)
    d.add(pattern.replace("train", "test"), FEW)
    d.text("labels.mat", "")
    d.refusal(r"has no label\. Labels in \.mat files like these are not read")


def test_images_and_masks_alone_have_no_labels(d):
    d.derive(d.add("images/{n}.png"), lambda x: x.replace("images", "masks"))
    d.refusal("images/0.png has no label")


def test_a_split_under_an_unknown_name_is_asked_about(d):
    d.add("train/{name}/{n}.jpg")
    d.add("benchmark/{name}/{n}.jpg", FEW)
    data, validation, as_classes = d.refusal("benchmark lies beside train")
    d.check(15, 5, **data, **validation)
    d.check(15, 5, **validation)
    assert d.read(**as_classes).classes == ("benchmark", "train")


@pytest.mark.parametrize("top", ["fold{half}", "set{half}x"])
def test_several_data_sets_are_not_pooled(d, top):
    d.add(top + "/train/{name}/{n}.jpg", (4, 4, 4))
    d.add(top + "/test/{name}/{n}.jpg", (2, 2, 2))
    (offer,) = d.refusal("several data sets")
    d.check(6, 3, **offer)


def test_patients_folders_above_the_classes_are_groups(d):
    d.add("patient_{i}/{name}/{n}.jpg", (5, 5, 5))
    assert len(set(d.check().groups)) == 5


def test_a_class_that_cannot_be_read_does_not_vanish(d):
    d.add("{name}/{n}.jpg", (8, 7))
    support.write(d.root / "elm/0.cr2", b"II*\0")
    (d.root / "yew").mkdir()
    found = d.check(classes=NAMES[:2], unused=1).reading.unused
    assert sorted(found) == [
        ("elm", 1, ".cr2 files cannot be read"),
        ("yew", 0, "it holds no images"),
    ]
    support.write(d.root / "oak/1.dcm", b"")
    d.refusal(r"oak lies beside the classes, but holds \.dcm files")
    d.refusal(r"1 \.dcm file, a format that cannot be read", data=d.root / "oak")


def test_a_pattern_finds_labels_anywhere_in_a_path(d):
    d.derive(d.add("train/2026_{n}_{name}.png"), lambda x: x.replace("train", "masks"))
    d.add("val/2026_{n}_{name}.png", FEW)
    d.add("val/unsure{n}.png", (1,))
    d.check(15, 5, unused=16, label_pattern=r"_([a-z]+)\.")
    d.refusal("needs brackets", label_pattern="[a-z]+")
    d.refusal("not a regular expression", label_pattern="(")
    d.refusal("found in no image's path", label_pattern="(yew)")


def test_a_pattern_overrules_what_looked_like_no_class(d):
    names = ("other", "test", "unlabeled")
    d.add("{name}/{n}.jpg", names=names)
    d.check(classes=names, label_pattern="^([^/]+)/")


def test_numbers_in_names_may_be_amounts(d):
    d.add("{k}5_1_{n}.jpg")
    _, regression = d.refusal("classes or amounts", label_pattern=r"^(\d+)_")
    assert set(d.read(label_pattern=r"^(\d+)_", **regression).train.targets.ravel()) == {5, 15, 25}


def test_validation_data_is_joined_by_name(d):
    d.add("a/{name}/{n}.jpg")
    rows = d.add("b/{n}.jpg", (0, 0, 3))
    d.text("b/list.csv", "file,label", (f"{path[2:]},{name}" for path, name, _ in rows))
    d.check(15, 3, data=d.root / "a", validation_data=d.root / "b")
    d.add("c/yew/{n}.jpg", (2,))
    d.refusal("has the class 'yew'", data=d.root / "a", validation_data=d.root / "c")


@pytest.mark.parametrize(
    "names", [("train_images", "extra_images"), ("raw", "processed"), ("train", "misc")]
)
def test_two_folders_whose_names_say_nothing_are_asked_about(d, names):
    d.add("{name}/{name[0]}x{n}.jpg", (6, 5), names)
    (offer,) = d.refusal("parts of one collection")
    d.check(11, classes=names, **offer)


def test_a_few_pictures_beside_shards_are_not_the_data(d):
    d.add("{name}/{n}.png", (2, 2), ("cover", "preview"))
    dataset = d.read(data=layouts.webdataset(d.root, layouts.splits()))
    assert (len(dataset.train), dataset.reading.unused[0].images) == (15, 4)
