import io

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import InputError
from pipeline.images import crops, jpeg
from pipeline.loading import survey
from pipeline.loading.loader import Loader, Share
from pipeline.loading.settings import InputSettings
from pipeline.loading.workers import Workers
from pipeline.runtime import randomness
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support


def loader(data=None, arrays=None, split="train", size=4, workers=None, **settings):
    given = arrays and {"x_train": arrays[0], "y_train": arrays[1]}
    dataset = datasets.open_dataset(DataSettings(data=str(data or ""), holdout=0), given)
    suited = InputSettings.of(survey.defaults_for(dataset, settings))
    return Loader(getattr(dataset, split), suited, Share(size), workers=workers or Workers(0))


def joined(stream, key):
    return np.concatenate([batch[key] for batch in stream.dataset().as_numpy_iterator()])


@pytest.mark.parametrize("crop", ["resized", "pad", "none"])
def test_a_sample_is_the_same_in_any_batch_and_from_any_start(photos, crop):
    whole = joined(loader(photos, size=40, image_size=32, crop=crop).training(0, 80), "images")
    later = joined(loader(photos, size=3, image_size=32, crop=crop).training(50, 80), "images")
    other = loader(photos, image_size=32, crop=crop, seed=1).batch(np.arange(80))["images"]
    assert (whole.dtype, whole.shape) == (np.uint8, (80, 32, 32, 3))
    assert (whole[50:] == later).all()
    assert (whole != other).any()


@pytest.mark.parametrize("channels", [1, 3])
def test_resized_crops_show_what_pillow_shows(photos, channels):
    size = 64
    train, samples = (
        loader(photos, image_size=size, channels=channels, min_crop_area=0.3),
        np.arange(40),
    )
    batch = train.batch(samples)
    draws = randomness.uniform(0, randomness.Purpose.CROP, samples, crops.DRAWS)
    flips = randomness.uniform(0, randomness.Purpose.FLIP, samples)[:, 0] < 0.5
    errors = []
    for sample, example in enumerate(randomness.permutation(0, 0, 60)[samples]):
        image = Image.open(photos / train.split.name(example)).convert(
            "RGB" if channels == 3 else "L"
        )
        top, left, h, w = crops.random_box(image.height, image.width, 0.3, draws[sample])
        crop = image.crop((left, top, left + w, top + h)).resize((size, size), Image.BILINEAR)
        expected = np.atleast_3d(crop)[:, :: -1 if flips[sample] else 1].astype(float)
        errors.append(np.abs(batch["images"][sample] - expected).mean())
        assert f"/{support.CLASSES[batch['targets'][sample]]}/" in train.split.name(example)
    assert np.mean(errors) < 2.5


@pytest.mark.parametrize("ratio", [1, 2, 4, 8])
def test_a_large_crop_is_decoded_at_a_smaller_scale(ratio):
    data = support.examples(1)[0][2]  # 96 x 130.
    crop = jpeg.decode_crop(
        data, jpeg.plain_frame(data), (24, 16, 96, 64), (64 // ratio, 64 // ratio, 1)
    )[..., 0]
    image = Image.open(io.BytesIO(data))
    image.draft("L", (96 // ratio, 130 // ratio))
    expected = np.asarray(image, int)[24 // ratio : 120 // ratio, 16 // ratio : 80 // ratio]
    assert np.abs(crop - expected).max() <= 4


@pytest.mark.parametrize(("height", "width"), [(375, 500), (500, 333), (1, 1), (10, 3000)])
def test_random_boxes_keep_to_their_ranges(height, width):
    draws = np.random.default_rng(0).random((2000, crops.DRAWS)).tolist()
    top, left, h, w = np.array([crops.random_box(height, width, 0.08, row) for row in draws]).T
    assert min(top.min(), left.min(), h.min() - 1, w.min() - 1) >= 0
    assert (top + h).max() <= height and (left + w).max() <= width
    assert np.maximum(h / w, w / h).max() < 1.35
    if height > 100:
        assert 0.079 < (h * w).min() / (height * width) < 0.09
        assert (h * w).max() / (height * width) > 0.85


def test_pad_crops_are_shifts_and_all_occur():
    x = np.arange(1, 37, dtype=np.uint8).reshape(1, 6, 6).repeat(2, 0)
    images = loader(arrays=(x, [0, 1]), crop_padding=1).batch(np.arange(200))["images"]
    padded = np.pad(x[0], 1)
    shifts = {padded[i : i + 6, j : j + 6].tobytes() for i in range(3) for j in range(3)}
    assert {image.tobytes() for image in images} == shifts


@pytest.mark.parametrize("scale", [np.uint8(1), np.float32(0.01)])
def test_without_augmentation_arrays_arrive_untouched(scale):
    x, y = support.fashion(5)
    batch = loader(arrays=(x * scale, y), crop="none").batch(np.arange(15))
    chosen = randomness.permutation(0, 0, 15)
    assert batch["images"].dtype == scale.dtype
    assert (batch["images"][..., 0] == x[chosen] * scale).all()
    assert (batch["targets"] == y[chosen]).all()


def test_scoring_resizes_and_crops_as_torchvision_does(photos):
    validation = loader(photos, split="validation", size=8, image_size=56)
    images, weights = (joined(validation.scoring(), key) for key in ("images", "weights"))
    assert weights.tolist() == [1] * 21 + [0] * 3
    for example in range(21):
        image = Image.open(io.BytesIO(validation.split.read(example)))
        w, h = (int(64 * side / min(image.size)) for side in image.size)
        top, left = round((h - 56) / 2), round((w - 56) / 2)
        expected = np.asarray(image.resize((w, h), Image.BILINEAR), int)[top:, left:][:56, :56]
        assert np.abs(images[example] - expected).max() <= 1


def test_defaults_suit_the_data(photos):
    x, y = support.fashion(5)
    found = [
        loader(photos).settings,
        loader(arrays=(x, y)).settings,
        loader(arrays=(x[..., None].repeat(3, 3), y + 0.5)).settings,
    ]
    assert [
        (s.preprocessing.channels, s.augmentation.crop, s.augmentation.flip) for s in found
    ] == [
        (3, "resized", True),
        (1, "pad", False),
        (3, "none", False),
    ]
    assert (
        96 <= found[0].preprocessing.image_size <= 130 and found[1].preprocessing.image_size == 28
    )
    assert found[1].preprocessing.mean + found[1].preprocessing.std == pytest.approx(
        (x.mean(), x.std()), rel=1e-4
    )


def test_an_image_that_breaks_later_is_replaced_and_the_rest_stay(tmp_path):
    support.write_folders(tmp_path, support.examples(40))
    train, samples = loader(tmp_path, image_size=16), np.arange(120)
    before = train.batch(samples)
    victim = tmp_path / train.split.name(7)
    victim.write_bytes(victim.read_bytes()[:-200] + bytes(200))
    after = train.batch(samples)
    changed = (before["images"] != after["images"]).any(axis=(1, 2, 3))
    assert randomness.permutation(0, 0, 120)[changed].tolist() == [7]
    assert (train.batch(samples[changed])["images"] == after["images"][changed]).all()
    assert list(train.renderer.skipped) == [train.split.name(7)]

    for path in (tmp_path / "Bag").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    with pytest.raises(InputError, match="More than 1 %"), train:
        list(train.iterate(train.training(0, 120)))


@pytest.mark.parametrize(
    ("channels", "scale"), [(1, np.uint8(1)), (2, np.uint8(1)), (6, np.float32(0.01))]
)
@pytest.mark.parametrize("crop", ["resized", "none"])
def test_arrays_of_any_depth_are_flipped_half_the_time(channels, scale, crop):
    x = (
        np.random.default_rng(0).integers(0, 256, (1, 9, 9, channels), np.uint8).repeat(2, 0)
        * scale
    )
    train = loader(arrays=(x, [0, 1]), crop=crop, min_crop_area=1, flip=True)
    images = train.batch(np.arange(100))["images"]
    flips = randomness.uniform(0, randomness.Purpose.FLIP, np.arange(100))[:, 0] < 0.5
    images[flips] = images[flips, :, ::-1]
    assert (
        35 < flips.sum() < 65
        and np.isclose(images, x[0], atol=1e-5).all(axis=(1, 2, 3)).mean() > 0.9
    )
