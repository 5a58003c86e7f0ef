import json
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from pipeline import inspect
from pipeline.images import decode, likeness
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support
from tests.collection import Collection


def test_the_report_as_json_and_as_text(photos):
    shutil.copytree(photos, "d")
    shutil.copy("d/train/Bag/train_0001.jpg", "d/val/Bag/copy.jpg")
    Path("d/train/Bag/\x1b[2Jempty.png").touch()
    done = support.command("pipeline.inspect", "--data=d", "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, done.stderr, found["classes"]) == (0, "", list(support.CLASSES))
    train, validation = found["splits"]["train"], found["splits"]["validation"]
    assert (train["examples"], validation["examples"], validation["by_class"]) == (
        60,
        22,
        [8, 7, 7],
    )
    assert (train["width"][::2], train["height"][::2]) == ([96, 135], [101, 130])
    assert found["skipped"] == ["train/Bag/\x1b[2Jempty.png"] and "1 %" in found["problems"][0]
    assert found["in_both_splits"] == [["train/Bag/train_0001.jpg", "val/Bag/copy.jpg"]]
    text = support.command("pipeline.inspect", "--data=d").stdout
    assert "train: 60 images, width 96 to 135" in text and "\\x1b[2Jempty.png" in text


def test_a_name_that_the_terminal_cannot_show_is_escaped(photos):
    shutil.copytree(photos / "val", "d")
    Path("d/Bag").rename("d/Zoë")
    done = support.command("pipeline.inspect", "--data=d", env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 0 and "Zo\\xeb" in done.stdout


def test_the_sheet_and_the_throughput(photos):
    flags = ["--sheet=s.png", "--image_size=30", "--mixup=1", "--throughput", "--seconds=0.2"]
    done = support.command("pipeline.inspect", f"--data={photos}", "--json", *flags)
    assert json.loads(done.stdout)["images_per_second"] > 0
    assert Image.open("s.png").size == (6 * 32, 6 * 32)


def test_the_reading_comes_first_and_copies_are_found(caplog):
    d = Collection()
    d.add("train/{name}/{n}.jpg")
    d.add("val/{name}/v{n}.jpg", (1, 1, 1))
    d.add("test/{n}.jpg", (2,))
    shutil.copy("d/train/elm/0.jpg", "d/val/elm/same.jpg")
    shutil.copy("d/train/elm/1.jpg", "d/train/oak/same.jpg")
    Image.open("d/train/fir/6.jpg").resize((60, 50)).save("d/val/oak/larger.png")
    found = json.loads(support.printed(inspect, data="d", json=True))
    assert (found["task"], "folders" in found["layout"]) == ("classification", True)
    assert found["unused"] == [
        {"path": "test", "images": 2, "reason": "it is a test split without labels"}
    ]
    near = [["train/fir/6.jpg", "val/oak/larger.png"]]
    assert found["near_copies"] == found["near_copies_in_both_splits"] == near
    assert found["copies_with_other_labels"] == [["train/elm/1.jpg", "train/oak/same.jpg"], *near]
    reading = support.printed(inspect, data="d").splitlines()[:4]
    assert reading[1:] == [
        "  3 classes: elm (6), fir (5) and oak (5).",
        "  16 images for training, and 5 for validation.",
        "  Left out: test (2 images), because it is a test split without labels.",
    ]
    datasets.open_dataset(DataSettings(data="d"))
    assert caplog.messages[0].splitlines() == reading
    assert "1 of the 5 validation images have a copy in training" in caplog.text


def test_near_copies_of_real_photos_are_found_and_nothing_else():
    paths = sorted(support.shared("imagenet-photos").glob("*/*"))[:100]
    images = [decode.to_pillow(decode.decode(path.read_bytes(), 128)) for path in paths]
    copies = [support.encode(x.resize((x.width // 2, x.height // 2)), quality=60) for x in images]
    pixels = [*(np.atleast_3d(x) for x in images), *map(decode.decode, copies)]
    pairs = likeness.near_copies(np.stack(list(map(likeness.thumbnail, pixels))))
    assert len(pairs) >= 98 and all(b == a + 100 for a, b in pairs)
