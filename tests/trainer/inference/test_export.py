import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import trainer
from pipeline.errors import InputError
from pipeline.storage import store
from tests import support
from trainer import export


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
