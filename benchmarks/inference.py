"""`evaluate` and `predict` beside timm, by the wall time of the whole process.

python -m benchmarks.inference PHOTOS
"""

import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness
from pipeline.runtime import machine
from pipeline.storage.cache import CacheSettings
from trainer.weights import opening

MODELS = ("resnet34.tv_in1k", "resnet34.a1_in1k", "resnet18.a1_in1k", "resnet50.a1_in1k")
COPIES = 10
PEER = "benchmarks.peers.timm_inference"


def our_logits(name: str, path: str) -> list[list[list[float]]]:
    """From the model that trains, then from the one with batch norm folded in."""
    machine.import_tensorflow()
    from trainer.inference import folding
    from trainer.weights import transfer

    trained, x = opening.load(f"hf:timm/{name}", CacheSettings()), np.load(path)
    pixels = (x * trained.preprocessing.std + trained.preprocessing.mean).astype(np.float32)
    outputs = transfer.rebuild(trained)(x), folding.forward(trained)(pixels)
    return [output.numpy().tolist() for output in outputs]


def agreement(scratch: Path) -> None:
    np.save(
        path := scratch / "x.npy",
        np.random.default_rng(0).standard_normal((8, 224, 224, 3), np.float32),
    )
    rows = []
    for name in MODELS:
        theirs = np.array(harness.call("torch", f"{PEER}:logits", name, str(path)))
        ours = harness.call(None, "benchmarks.inference:our_logits", name, str(path))
        rows.append([name, *(f"{np.abs(found - theirs).max():.1e}" for found in ours)])
    harness.print_table(["Largest difference from timm's logits", "As trained", "Folded"], rows)


def timm(path: Path, precision: str) -> tuple[float, Any]:
    began = time.perf_counter()
    answer = harness.call(
        "torch", f"{PEER}:right", MODELS[0], str(path), precision, **harness.AT_THEIR_BEST
    )
    return time.perf_counter() - began, answer


def speed(photos: Path, scratch: Path) -> None:
    originals = sorted(photos.glob("*/*"))
    one, many, model = scratch / "one", scratch / "many", f"--weights=hf:timm/{MODELS[0]}"
    copies = {many / p.parent.name / f"{n}_{p.name}": p for p in originals for n in range(COPIES)}
    for copy, original in (
        copies | {one / originals[0].parent.name / "0.jpg": originals[0]}
    ).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, copy)
    rows = []
    for folder, count, precision in (
        (one, 1, "float32"),
        (many, len(copies), "float32"),
        *[(many, len(copies), "bfloat16")] * machine.has_bfloat16(),
    ):
        flags = model, "--json", f"--precision={precision}"
        evaluating, printed = harness.timed("trainer.evaluate", *flags, f"--data={folder}")
        peer, right = timm(folder, precision)
        predicting, lines = harness.timed("trainer.predict", *flags, folder)
        assert len(lines.splitlines()) == count
        ours = round(json.loads(printed)["top1"] * count)
        seconds = (f"{s:.1f}" for s in (evaluating, predicting, peer))
        rows.append([f"{count}, {precision}", *seconds, ours, right])
    harness.print_table(["Photos", "evaluate, s", "predict, s", "timm, s", "Right", "timm's"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        agreement(Path(folder))
        speed(Path(sys.argv[1]).absolute(), Path(folder))
