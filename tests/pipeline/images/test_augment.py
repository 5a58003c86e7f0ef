import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from pipeline.errors import InputError
from pipeline.images import augment, decode, mixing
from tests import support
from tests.pipeline.loading.test_loader import joined, loader

PHOTO = decode.to_pillow(decode.decode(support.examples(2)[3][2])).resize((64, 64))


def affine(*inverse):
    return lambda i: i.transform(i.size, Image.AFFINE, inverse, Image.BILINEAR, fillcolor="grey")


PILLOW = {  # At a strength of a half.
    "auto_contrast": ImageOps.autocontrast,
    "invert": ImageOps.invert,
    "posterize": lambda i: ImageOps.posterize(i, 2),
    "solarize": lambda i: ImageOps.solarize(i, 128),
    "solarize_add": lambda i: i.point(lambda v: v + 55 if v < 128 else v),
    "saturation": lambda i: ImageEnhance.Color(i).enhance(1.45),
    "contrast": lambda i: ImageEnhance.Contrast(i).enhance(1.45),
    "brightness": lambda i: ImageEnhance.Brightness(i).enhance(1.45),
    "sharpness": lambda i: ImageEnhance.Sharpness(i).enhance(1.45),
    "rotate": lambda i: i.rotate(15, Image.BILINEAR, fillcolor="grey"),
    "shear_x": affine(1, -0.15, 0, 0, 1, 0),
    "shear_y": affine(1, 0, 0, -0.15, 1, 0),
    "translate_x": affine(1, 0, -14.4, 0, 1, 0),
    "translate_y": affine(1, 0, 0, 0, 1, -14.4),
}


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", PILLOW)
def test_operations_match_pillows(name, mode):
    image = PHOTO.convert(mode)
    found = augment.OPERATIONS[name](np.atleast_3d(image), 0.5)
    assert np.abs(found.squeeze() - np.asarray(PILLOW[name](image), float)).mean() < 1.5


def test_equalize_flattens_the_histogram():
    skewed = (np.random.default_rng(0).random((64, 64, 3)) ** 1.5 * 200).astype(np.uint8)
    found = augment.OPERATIONS["equalize"](skewed, 0)
    assert np.quantile(found, [0.25, 0.5, 0.75]) == pytest.approx([64, 128, 191], abs=7)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("setting", "least", "most"),
    [
        ({"randaugment": 9}, 0.62, 0.82),
        ({"color_jitter": 0.4}, 0.98, 1),
        ({"random_erasing": 0.25}, 0.18, 0.32),
    ],
)
def test_each_changes_its_share_and_depends_on_the_sample_alone(
    photos, channels, setting, least, most
):
    plain = loader(photos, image_size=24, channels=channels).batch(np.arange(300))["images"]
    whole = loader(photos, image_size=24, channels=channels, **setting).batch(np.arange(300))[
        "images"
    ]
    sliced = joined(
        loader(photos, image_size=24, channels=channels, size=5, **setting).training(200, 300),
        "images",
    )
    assert least <= (whole != plain).any(axis=(1, 2, 3)).mean() <= most
    assert (whole[200:] == sliced).all()


def test_floats_are_erased_within_their_range_but_not_recoloured():
    x, y = support.fashion(5)
    plain, erased = (
        loader(arrays=(x / 255, y), random_erasing=p).batch(np.arange(99))["images"] for p in (0, 1)
    )
    shares = (plain != erased).mean(axis=(1, 2, 3))
    assert 0.01 < shares.min() < 0.05 and 0.28 < shares.max() <= 1 / 3 and np.abs(erased).max() <= 1
    with pytest.raises(InputError, match="8-bit"):
        loader(arrays=(x / 255, y), color_jitter=0.1)


@pytest.mark.parametrize("alpha", [0.001, 0.2, 1, 2])
def test_mixup_draws_from_a_beta_distribution(alpha):
    kept = mixing.draw(
        np.arange(0, 40_000, 2),
        np.arange(20_000),
        0,
        support.resolved(mixup=alpha).augmentation,
        32,
    )[:, 0]
    assert (kept.mean(), kept.var()) == pytest.approx((0.5, 1 / (8 * alpha + 4)), rel=0.03)


def test_a_label_gets_the_share_of_the_pixels_that_it_keeps():
    samples = np.arange(400)
    mix = mixing.draw(samples, samples, 0, support.resolved(mixup=1, cutmix=1).augmentation, 16)
    images = np.broadcast_to(
        (samples % 2 * 200).astype(np.uint8)[:, None, None, None], (400, 16, 16, 3)
    )
    mixed, own = (tensor.numpy() for tensor in mixing.apply(images, mix))
    assert mixed[1::2].mean(axis=(1, 2, 3)) == pytest.approx(200 * own[1::2], abs=0.01)
    assert mixed[::2] + mixed[1::2] == pytest.approx(np.full((200, 16, 16, 3), 200))
    assert 0.4 < np.isin(mixed, (0, 200)).all(axis=(1, 2, 3)).mean() < 0.6  # CutMix's half.
    assert 0.3 < own.mean() < 0.7
