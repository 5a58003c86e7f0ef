"""The layouts in ../shared/cases, each of which is modelled on a public data set."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from pipeline.errors import InputError
from pipeline.sources import datasets, pixels
from pipeline.sources.settings import DataSettings
from tests import support

CASES = support.ROOT.parent / "shared" / "cases" / "cases.py"
TREES = {"ash": 30, "birch": 20, "cedar": 10}
NUMBERS = {"0": 30, "1": 20, "2": 10}
# The training images of each class before any hold-out, and the validation images. Else TREES, 0.
READINGS = {
    **dict.fromkeys(("caffe_lists", "gtsrb_kaggle", "medmnist"), (NUMBERS, 12)),
    **dict.fromkeys(("cassava", "digit_recognizer"), (NUMBERS, 0)),
    **dict.fromkeys(
        "hf_metadata_csv intel_scenes fruits360 wrapper_folder train_and_eval cifar_binary".split(),
        (TREES, 12),
    ),
    "tiny_imagenet": ({"n01443537": 30, "n01629819": 20, "n01641577": 10}, 12),
    "food101": ({"ash": 22, "birch": 15, "cedar": 8}, 15),
    "oxford_pets": ({"ash": 15, "birch": 10, "cedar": 5}, 30),
    "dogs_vs_cats": ({"cat": 30, "dog": 20}, 0),
    "nih_chest": ({"Edema": 30, "Mass": 40, "No Finding": 10, "Nodule": 20}, 0),
    "planet": ({"clear": 36, "cloudy": 12, "forest": 36, "haze": 12, "road": 24, "water": 12}, 0),
    "excel_cp1252": ({"érable": 30, "frêne": 20, "mélèze": 10}, 0),
    "malaria": ({"Parasitized": 30, "Uninfected": 20}, 0),
    "chest_xray": ({"NORMAL": 30, "PNEUMONIA": 20}, 4),
    "class_named_train": ({"bullet_train": 30, "test_tube": 20, "train": 10}, 0),
    "class_named_train_nested": ({"bus": 30, "train": 20, "truck": 10}, 0),
    "valid_and_invalid": ({"invalid": 30, "valid": 20}, 10),
    "duplicates": ({"ash": 60, "birch": 40, "cedar": 20}, 0),
}
# What the refusal says, and the settings that answer it.
ASKED = {
    "nih_chest": ("--target_columns='Finding Labels'", {"target_columns": ("Finding Labels",)}),
    "csv_two_columns": ("--target_columns=species", {"target_columns": ("species",)}),
    "plant_village": ("--data=.*/color", {"data": "d/color"}),
    "cifar_python": ("binary version", None),
}
MODULE = runpy.run_path(str(CASES)) if CASES.exists() else {"CASES": {}}


@pytest.mark.parametrize("name", MODULE["CASES"])
def test_a_shared_case_is_read_as_its_docstring_says(name):
    MODULE["main"](support.shared("imagenette/train"), ".", name)
    Path(name).rename("d")
    cause, answer = ASKED.get(name, ("", {}))
    if cause:
        with pytest.raises(InputError, match=cause):
            datasets.read(DataSettings(data="d"))
    if answer is None:
        return
    whole = datasets.open_whole(DataSettings(**{"data": "d"} | answer))
    counts = dict(zip(whole.classes, whole.counts(whole.train).tolist(), strict=True))
    assert (counts, len(whole.validation)) == READINGS.get(name, (TREES, 0))
    assert (whole.groups is not None) == (name == "ham10000")
    images = pixels.some_images(whole.train, pixels.pixel_range(whole))
    assert np.mean([image.std() for image in images]) > 35
