"""Images of more than 8 bits, with more than three bands, and in newer formats."""

import io
import json
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image

import trainer
from pipeline.errors import InputError
from pipeline.images import decode
from pipeline.sources import pixels, prepared
from tests import support
from tests.collection import picture
from tests.pipeline.loading.test_loader import loader
from trainer import export

COLOUR = np.asarray(picture(0).resize((48, 40)))
GREY = COLOUR[..., :1]


def tiff(values, **options):
    usual = {
        "photometric": "rgb" if values.shape[2] in (3, 4) else "minisblack",
        "planarconfig": "contig",
    }
    tifffile.imwrite(
        file := io.BytesIO(), values.squeeze(), **(usual if values.shape[2] > 1 else {}) | options
    )
    return file.getvalue()


def scaled(values, low, high, dtype):
    found = low + values / 255 * (high - low)
    return (found if np.dtype(dtype).kind == "f" else found.round()).astype(dtype)


@pytest.mark.parametrize("original", [GREY, COLOUR])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "encode"),
    [
        (0, 1023, "u2", tiff),
        (0, 4095, "u2", lambda x: tiff(x, compression="lzw", byteorder=">")),
        (-1000, 400, "i2", tiff),
        (280.0, 310.0, "f4", tiff),
        (-1e-3, 1e-3, "f8", tiff),
        (0, 10**6, "u4", tiff),
        (0, 1023, "u2", lambda x: imagecodecs.png_encode(x.squeeze())),
        (0, 4095, "u2", lambda x: imagecodecs.jpeg2k_encode(x.squeeze(), bitspersample=12)),
    ],
)
def test_any_depth_gives_the_pixels_of_eight_bits(original, low, high, dtype, encode):
    data = encode(scaled(original, low, high, dtype))
    assert pixels.measure([data]) == pytest.approx((low, high), abs=0.1 * (high - low))
    assert (decode.decode(data, pixel_range=(low, high)) == original).all()


def test_the_range_leaves_out_no_data_and_hot_pixels():
    values = np.random.default_rng(0).uniform(100, 200, (100, 100, 1)).astype("f4")
    values[:30], values[40], values[50, :2] = -9999, np.nan, [[5000], [6000]]
    found = pixels.measure([tiff(values)])
    assert found == pytest.approx((100, 200), abs=1)
    assert decode.decode(tiff(values), pixel_range=found)[[0, 40, 50], 0, 0].tolist() == [0, 0, 255]


def test_bands_with_units_of_their_own_each_get_a_range():
    bands = np.dstack([scaled(GREY, 0, 10**n, "f4") for n in range(5)])
    planar = io.BytesIO()
    tifffile.imwrite(
        planar, np.moveaxis(bands, 2, 0), photometric="minisblack", planarconfig="separate"
    )
    for data in (tiff(bands), planar.getvalue()):
        found = decode.decode(data, pixel_range=pixels.measure([data]))
        assert found.shape == bands.shape and np.ptp(found.astype(int), axis=2).max() <= 1
    with pytest.raises(decode.Unreadable, match="65 bands"):
        decode.decode(tiff(np.zeros((4, 4, 65), "u2")))


@pytest.mark.parametrize("extra", ["unspecified", "unassalpha"])
def test_an_infrared_band_is_not_alpha(extra):
    bands = np.dstack([COLOUR, GREY[::-1]])
    assert (decode.decode(tiff(bands, extrasamples=[extra])) == bands).all()


def test_real_alpha_shows_white():
    alpha = np.where(np.arange(48)[:, None] < 30, 0, 255).astype("u1") + 0 * GREY
    found = decode.decode(tiff(np.dstack([COLOUR, alpha]), extrasamples=["unassalpha"]))
    assert (found[:, :30] == 255).all() and (found[:, 30:] == COLOUR[:, 30:]).all()


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_images_turn_upright_as_ordinary_ones_do(orientation):
    tags = [(0x112, "H", 1, orientation)]
    deep, ordinary = (tiff(x, extratags=tags) for x in (COLOUR.astype("u2") * 257, COLOUR))
    assert np.array_equal(decode.decode(deep), decode.decode(ordinary))


def test_heic_and_jpeg_2000():
    pillow_heif.register_heif_opener()
    exif = Image.Exif()
    exif[0x112] = 6
    heic = support.encode(
        Image.fromarray(np.rot90(COLOUR)), "HEIF", quality=95, exif=exif.tobytes()
    )
    for data in (heic, support.encode(Image.fromarray(COLOUR), "JPEG2000")):
        assert decode.is_image(data[:16])
        assert np.abs(decode.decode(data) - COLOUR.astype(int)).mean() < 6


def write_folders(root, encode, suffix):
    for n, (image, k) in enumerate(zip(*support.fashion(10), strict=True)):
        image = image[..., None].copy()
        image[0], image[-1] = 0, 255
        support.write(
            Path(root, "train" if n % 5 else "val", support.CLASSES[k], f"{n:02}.{suffix}"),
            encode(image),
        )


def test_ct_values_train_score_prepare_and_export_as_eight_bits_do():
    write_folders("plain", lambda x: imagecodecs.png_encode(x[..., 0]), "png")
    write_folders("ct", lambda x: tiff(scaled(x, -1000, 400, "i2")), "tif")
    prepared.prepare(prepared.PrepareSettings(data="ct", output="shards"))
    plain, ct, _ = (
        trainer.train(support.config(data=x, model_dir=f"run_{x}", steps=2))
        for x in ("plain", "ct", "shards")
    )
    assert ct["weights_sha256"] == plain["weights_sha256"]
    for weights, data in (
        ("run_ct", "ct"),
        ("run_plain", "ct"),
        ("run_ct", "plain"),
        ("run_ct", "shards"),
    ):
        assert support.scores(weights=weights, data=data, split="validation")[
            "loss"
        ] == pytest.approx(ct["loss"], rel=1e-4)
    # One dim image, which its own range would brighten.
    dim = support.fashion(1)[0][0, ..., None] // 2
    files = (
        support.write(Path("a.png"), imagecodecs.png_encode(dim[..., 0])),
        support.write(Path("a.tif"), tiff(scaled(dim, -1000, 400, "i2"))),
    )
    first, second = support.predictions(*files, weights="run_shards")
    assert first["top"] == second["top"]
    support.printed(export, weights="run_shards", output="m.tflite")
    served = subprocess.check_output(
        [sys.executable, "-I", support.ROOT / "tests/serve.py", "litert", "m.tflite", "a.tif"]
    )
    assert json.loads(served)[0] == pytest.approx(
        {x["label"]: x["probability"] for x in first["top"]}, abs=1e-4
    )


@pytest.mark.parametrize(
    ("bands", "given", "channels"), [(13, {}, 13), (4, {}, 3), (4, {"channels": 4}, 4)]
)
def test_many_bands_reach_the_loader(bands, given, channels):
    write_folders("d", lambda x: tiff(np.repeat(x.astype("u2") * 4, bands, 2)), "tif")
    batch = loader("d", crop="resized", image_size=8, **given).batch(np.arange(8))["images"]
    assert batch.shape == (8, 8, 8, channels) and batch.max() > 200


def test_a_few_deep_files_among_many_others_are_measured():
    support.write_folders(Path("d"), support.examples(100))
    support.write(Path("d/Bag/x.tif"), tiff(scaled(GREY, 0, 1023, "u2")))
    assert loader("d", holdout=0).settings.preprocessing.pixel_range == pytest.approx(
        (0, 1023), abs=100
    )


def test_a_range_must_rise():
    with pytest.raises(InputError, match="LOW below HIGH"):
        support.resolved(pixel_range="5,1")
