import json
import shutil
from pathlib import Path

from PIL import Image

from tests import support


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
