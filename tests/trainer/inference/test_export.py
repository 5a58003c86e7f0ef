import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from pipeline.errors import InputError
from pipeline.images import crops, decode
from pipeline.images.settings import Preprocessing
from pipeline.storage import store
from tests import support
from trainer import export
from trainer.inference import graph_decoding


def check_the_client(run, kind, output, files):
    client = [sys.executable, "-I", support.ROOT / "tests/serve.py", kind, output, *files]
    served = subprocess.run(client, capture_output=True, text=True, check=False)
    assert served.returncode == 0, served.stderr
    lines = support.predictions(*files, weights=run)
    for found, line in zip(json.loads(served.stdout), lines, strict=True):
        expected = line.get("values") or {x["label"]: x["probability"] for x in line["top"]}
        assert found == pytest.approx(expected, abs=1e-3)  # A few pixels round the other way.


@pytest.mark.parametrize(
    ("kind", "output"),
    [
        ("saved_model", "serving/1"),
        ("keras", "m.keras"),
        ("onnx", "m.onnx"),
        ("litert", "m.tflite"),
    ],
)
def test_its_own_runtime_gives_what_predict_gives(trained_run, photos, kind, output):
    support.printed(export, weights=trained_run, format=kind, output=output)
    files = sorted((photos / "val").glob("*/*0.jpg")) + sorted((photos / "val").glob("*/*5.jpg"))
    check_the_client(trained_run, kind, output, files)
    assert not list(Path().rglob("*.partial"))


@pytest.mark.parametrize("model", ["colour, cropped", "grey, stretched", "values"])
def test_the_client_reads_any_ordinary_file(trained_run, photos, model):
    if model != "colour, cropped":
        x, y = support.fashion(20)
        trainer.train(support.config(steps=30), (x, y + 0.5 if model == "values" else y))
        trained_run = "run"
    support.printed(export, weights=trained_run, output="m.onnx")
    photo = Image.open(min((photos / "val/Trouser").iterdir()))
    grey, exif = photo.convert("L"), Image.Exif()
    exif[0x0112] = 6
    photo.rotate(90, expand=True).save("turned.jpg", exif=exif)
    grey.save("grey.png")
    photo.convert("CMYK").save("cmyk.jpg")
    photo.convert("P").save("palette.gif")
    Image.merge("RGBA", [*photo.split(), grey]).save("alpha.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save("deep.png")
    files = ["turned.jpg", "grey.png", "cmyk.jpg", "palette.gif", "alpha.png", "deep.png"]
    check_the_client(trained_run, "onnx", "m.onnx", files)


def test_only_an_earlier_export_is_replaced(trained_run):
    for size in (16, 20):
        support.printed(export, weights=trained_run, output="m.keras", image_size=size)
        assert json.loads(Path("m.keras.json").read_text())["input"]["shape"] == [
            None,
            size,
            size,
            3,
        ]
    support.write(Path("mine/notes.txt"), b"mine")
    support.write(Path("mine/new.keras.json"), b"{}")
    support.write(Path("mine/both.onnx.json"), b'{"format": "mine"}')
    support.write(Path("mine/both.onnx"), b"mine")
    before = support.snapshot("mine")
    for flags, message in (
        ({"output": "mine/new.keras"}, "new.keras.json exists"),
        ({"output": "mine/both.onnx"}, "both.onnx exists"),
        ({"output": "mine/m.safetensors"}, "no export format for .safetensors"),
        ({"output": "mine/m.h5"}, "no export format for .h5"),
        ({"output": "mine"}, "not an earlier export"),
        ({"output": "mine/notes.txt", "format": "onnx"}, "not an earlier export"),
        ({"output": "m.onnx", "format": "keras"}, "ends in .keras"),
        ({"output": "mine/notes.txt/m.keras"}, "Cannot write"),
    ):
        with pytest.raises(InputError, match=message):
            support.printed(export, weights=trained_run, **flags)
    assert support.snapshot("mine") == before


def test_from_a_bucket_to_a_bucket(trained_run, bucket):
    support.upload(trained_run, "gs://bucket/run")
    support.printed(export, weights="gs://bucket/run", output="gs://bucket/serving/1")
    names = {found.name for found in store.open_store("gs://bucket/serving/1").objects()}
    assert {"saved_model.pb", "variables/variables.index", "assets.extra/model.json"} <= names


def awkward_files(photo):
    grey, files = photo.convert("L"), {}
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0110], exif[0x0112], exif.endian = "A camera", orientation, "<>"[orientation % 2]
        photo.save(files.setdefault(orientation, f"turned{orientation}.jpg"), exif=exif)
    exif[0x0112] = 6
    photo.save("turned.png", exif=exif)
    photo.save("turned.webp", exif=exif)
    photo.resize((1500, 900)).save("large.jpg")
    photo.resize((9, 11)).save("small.bmp")
    photo.convert("CMYK").save("cmyk.jpg")
    photo.convert("P").save("palette.gif")
    photo.convert("P").save("palette.png", transparency=photo.convert("P").getpixel((0, 0)))
    grey.save("grey.jpg")
    Image.merge("RGBA", [*photo.split(), grey]).save("alpha.png")
    Image.merge("RGBA", [*photo.split(), grey]).save("alpha.webp", lossless=True)
    Image.merge("LA", [grey, grey]).save("grey_alpha.png")
    Image.fromarray(np.asarray(grey, np.uint16) * 257).save("deep.png")
    return sorted(
        x for x in Path().iterdir() if x.suffix in (".jpg", ".png", ".webp", ".bmp", ".gif")
    )


@pytest.mark.parametrize(
    ("size", "channels", "center_crop", "interpolation"),
    [(24, 3, 0.875, "bilinear"), ("20x50", 3, 0.9, "bicubic"), ("50x20", 1, 0, "bilinear")],
)
def test_the_graph_makes_the_pixels_that_predict_makes(
    photos, size, channels, center_crop, interpolation
):
    own = Preprocessing(
        image_size=size,
        channels=channels,
        center_crop=center_crop,
        interpolation=interpolation,
        mean=(0,),
        std=(1,),
    )
    fitted = tf.function(
        lambda file: graph_decoding.fitted(file, own),
        [tf.TensorSpec([], tf.string)],
        autograph=False,
    )
    for file in awkward_files(Image.open(min((photos / "val/Sneaker").iterdir()))):
        ours = crops.fit(decode.decode(file.read_bytes()), own, size).astype(int)
        errors = np.abs(fitted(file.read_bytes()).numpy() - ours)
        assert errors.max() <= 2 and errors.mean() < 0.6, file


def test_serve_files_gives_what_predict_gives(trained_run, photos):
    files = awkward_files(Image.open(min((photos / "val/Sneaker").iterdir())))
    support.printed(export, weights=trained_run, output="served")
    loaded = tf.saved_model.load("served")
    serve = loaded.signatures["serve_files"]
    found = serve(files=tf.constant([file.read_bytes() for file in files]))
    expected = support.predictions(*files, weights=trained_run)
    for labels, probabilities, line in zip(
        found["labels"].numpy(), found["probabilities"].numpy(), expected, strict=True
    ):
        ours = {x["label"].encode(): x["probability"] for x in line["top"]}
        assert dict(zip(labels, probabilities, strict=True)) == pytest.approx(ours, abs=5e-3)
        assert list(probabilities) == sorted(probabilities, reverse=True)
    assert serve(files=tf.constant([files[0].read_bytes()]))["labels"].shape == (1, 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match="image"):
        serve(files=tf.constant([b"This is no picture at all."]))


def test_class_names_travel_inside_onnx_and_litert(trained_run):
    for output in ("m.onnx", "m.tflite"):
        support.printed(export, weights=trained_run, output=output)
    metadata = onnxruntime.InferenceSession("m.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["labels"]) == list(support.CLASSES)
    assert zipfile.Path("m.tflite", "labels.txt").read_text().split() == list(support.CLASSES)
