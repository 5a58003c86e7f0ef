import json
from pathlib import Path

import pytest
import yaml
from PIL import Image

import trainer
from pipeline import prepare
from pipeline.errors import InputError
from pipeline.images import sizes
from tests import support
from tests.trainer.inference.test_export import check_the_client
from trainer import export
from trainer.training import schedule


def test_sizes_as_people_type_them():
    typed = ("32x96", "32 X 96", "32\u00d796", [32, 96], 64, "64x64")
    assert [sizes.parse(x, "image_size") for x in typed] == ["32x96"] * 4 + [64] * 2
    for wrong in ("32x", "0x8", "8x9000", "wide", 1.5, "1x2x3"):
        with pytest.raises(InputError, match="image_size must"):
            sizes.parse(wrong, "image_size")


@pytest.mark.parametrize("crop", ["resized", "stretched", "pad"])
def test_a_rectangle_goes_through_every_method_and_command(photos, stop_at, crop):
    settings = support.METHODS | {"model": support.DEEPER, "data": photos, "crop": crop}
    settings |= {"image_size": "40x72", "test_size": "48x80", "randaugment": 5, "cutmix": 1}
    settings |= {"random_erasing": 0.5, "histogram_freq": 1}
    result = trainer.train(support.config(model_dir="unbroken", **settings))
    stop_at(3, support.config(**settings))
    assert trainer.train(support.config(**settings))["weights_sha256"] == result["weights_sha256"]
    assert support.scores(weights="run", data=photos)["loss"] == pytest.approx(result["loss"], 1e-3)
    support.printed(export, weights="run", output="m.onnx")
    assert json.loads(Path("m.onnx.json").read_text())["input"]["shape"] == [None, 48, 80, 3]
    check_the_client("run", "onnx", "m.onnx", sorted(photos.glob("val/*/*0.jpg")))


def test_a_rectangle_grows_in_its_own_shape():
    settings = support.resolved(image_size="96x288", start_size=0.5, resize_at=0.7)
    assert [phase.size for phase in schedule.phases(settings, 100)] == ["48x144", "96x288"]


def strips(shapes):
    for number, (pixels, label) in enumerate(zip(*support.fashion(4), strict=True)):
        height, width = shapes[number % len(shapes)]
        image = Image.fromarray(pixels).resize((width, height))
        support.write(Path(f"data/{label}/{number}.jpg"), support.encode(image))


@pytest.mark.parametrize(
    ("shapes", "size"),
    [
        ([(20, 80)], "20x80"),
        ([(400, 1600), (410, 1580)], "112x448"),
        ([(90, 120)], 90),
        ([(30, 90), (90, 30)], 90),
    ],
)
def test_images_that_share_a_shape_far_from_square_keep_it(shapes, size):
    strips(shapes)
    plan = trainer.training.api.plan(support.config(data="data", image_size=None))
    assert yaml.safe_load(plan.split("\n\n")[0])["image_size"] == size


def test_prepare_keeps_what_the_smallest_crop_needs_or_the_run_warns(caplog):
    strips([(1000, 1200)])
    support.printed(prepare, data="data", output="whole")
    support.printed(prepare, data="data", output="small", short_side=256)
    for data, warns in (("whole", False), ("small", True)):
        caplog.clear()
        trainer.training.api.plan(support.config(data=data, image_size=224))
        assert ("enlarges some of its crops. --short_side=792" in caplog.text) == warns
