import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from pipeline.images import decode, jpeg
from tests import support
from tests.pipeline.loading.test_loader import loader

PHOTO = decode.to_pillow(decode.decode(support.examples(2)[3][2]))


def rgb(data):
    return np.asarray(decode.to_pillow(decode.decode(data)).convert("RGB"), float)


def shared_images():
    return [
        p for p in sorted(support.shared("formats").rglob("*.*")) if decode.has_image_name(p.name)
    ]


def test_every_shared_format_looks_as_opencv_shows_it():
    paths = shared_images()
    assert len(paths) > 240
    for path in paths:
        data = path.read_bytes()
        # OpenCV ignores a WebP's orientation, so those are compared with the upright picture.
        reference = path.with_name("hopper.png") if path.match("hopper_orientation*.webp") else path
        expected = cv2.imdecode(np.fromfile(reference, np.uint8), cv2.IMREAD_COLOR_RGB)
        with Image.open(path) as image:
            clear = (
                np.asarray(image.convert("RGBA"))[..., 3:] < 255
                if image.has_transparency_data
                else False
            )
        found = rgb(data)
        assert found.shape == expected.shape, path
        assert np.where(clear, 0, np.abs(found - expected)).mean() < (
            2.5 if reference == path else 7
        ), path


def test_training_sees_every_shared_format_as_scoring_does(tmp_path):
    for number, path in enumerate(shared_images()):
        support.write(tmp_path / str(number % 2) / path.name, path.read_bytes())
    train = loader(tmp_path, image_size=24, channels=3, crop="resized", min_crop_area=1, flip=False)
    samples = np.arange(len(train.split))
    found = np.empty((1, 24, 24, 3), np.uint8)
    for example in samples:
        train.renderer.training(samples[:1], np.array([example]), found)
        image = decode.to_pillow(decode.decode(train.split.read(example))).convert("RGB")
        if max(image.size) / min(image.size) < 1.1 or max(image.size) / min(image.size) > 4 / 3:
            w, h = (min(a, round(b * 4 / 3)) for a, b in (image.size, image.size[::-1]))
            left, top = (image.width - w) // 2, (image.height - h) // 2
            image = image.crop((left, top, left + w, top + h))
        quarters = [
            np.asarray(x.resize((2, 2), Image.BOX), float)
            for x in (Image.fromarray(found[0]), image)
        ]
        if min(image.size) >= 24:
            assert np.abs(quarters[0] - quarters[1]).mean() < 8, train.split.name(example)
    assert not train.renderer.skipped


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (1, lambda a: a),
        (2, np.fliplr),
        (3, lambda a: a[::-1, ::-1]),
        (6, np.rot90),
        (8, lambda a: np.rot90(a, -1)),
    ],
)
def test_orientation(format, orientation, stored):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = support.encode(Image.fromarray(stored(np.asarray(PHOTO))), format, exif=exif)
    assert np.abs(rgb(data) - np.asarray(PHOTO)).mean() < 4
    assert (jpeg.plain_frame(data) is not None) == (format == "JPEG" and orientation == 1)


@pytest.mark.parametrize(
    ("image", "format", "level"),
    [
        (Image.fromarray(np.full((4, 4), 0x8080, np.uint16)), "PNG", 128),
        (Image.fromarray(np.full((4, 4), 0x8080, np.uint16)), "TIFF", 128),
        (Image.fromarray(np.full((4, 4), 0.2, np.float32)), "TIFF", 51),
        (Image.new("CMYK", (4, 4), (0, 0, 0, 155)), "TIFF", 100),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "PNG", 255),
        (Image.new("1", (4, 4), 1), "BMP", 255),
    ],
)
def test_depths_and_transparency(image, format, level):
    assert (rgb(support.encode(image, format)) == level).all()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "JPEG2000"])
def test_a_truncated_file_never_passes(format):
    data = support.encode(PHOTO, format)
    for length in (0, 3, 30, len(data) // 2, len(data) - 300):
        part = data[:length]
        assert not decode.looks_whole(part[:16], part[-512:], length)
        assert jpeg.plain_frame(part) is None
        with pytest.raises(decode.Unreadable):
            decode.decode(part)


def test_a_jpeg_may_have_a_trailer_but_not_zeros_for_its_end():
    data = support.encode(PHOTO, comment=b"A thumbnail's end: \xff\xd9")
    assert (rgb(data + b"a motion photo's film") == rgb(data)).all()
    with pytest.raises(decode.Unreadable, match="cut short"):
        decode.decode(data[:-300] + bytes(90_000))


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"subsampling": 0}, {"restart_marker_rows": 1}]
)
def test_a_crop_decodes_as_it_does_within_the_whole(options):
    data = support.encode(PHOTO, **options)
    frame = jpeg.plain_frame(data)
    whole = jpeg.decode_crop(data, frame, (0, 0, frame.height, frame.width), (999, 999, 3))
    for top, height in ((0, 1), (5, 27), (40, 33), (100, frame.height - 100)):
        crop = jpeg.decode_crop(data, frame, (top, 7, height, 50), (999, 999, 3))
        assert (crop == whole[top : top + height, 7:57]).all()


def test_a_damaged_jpeg_gives_no_crop():
    broken = support.encode(PHOTO).replace(b"\xff\xc4\0\x1f\0\0", b"\xff\xc4\0\x1f\0\xff")
    assert jpeg.decode_crop(broken, jpeg.plain_frame(broken), (0, 0, 50, 50), (50, 50, 3)) is None


def test_too_many_pixels_are_refused_from_the_header():
    data = bytearray(support.encode(PHOTO, "PNG"))
    data[16:24] = struct.pack(">II", 16_000, 16_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(decode.Unreadable, match="more than 250,000,000 pixels"):
        decode.decode(bytes(data))
