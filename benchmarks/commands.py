"""The wall time of every command, on a small and a large input, with an empty cache.

python -m benchmarks.commands PHOTOS IMAGENETTE
"""

import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import harness

EXPORTS = {
    "saved_model": "1",
    "keras": "m.keras",
    "onnx": "m.onnx",
    "litert": "m.tflite",
    "safetensors": "timm",
}
SMALL_PHOTOS = 40
STUDY = ["--depths=8,14", "--seeds=1", "--epochs=1", "--examples=1000"]


def times(data: Path, model: str, workers: int, scratch: Path) -> Iterator[tuple[str, float]]:
    """`data` is scored by a short run's weights, and `model` is exported."""
    cache, run = f"--cache_dir={scratch}/cache", f"{scratch}/run"
    reading = [f"--data={data}", cache]
    training = ["trainer.main", *reading, f"--model_dir={run}", "--steps=3"]
    commands = {
        "inspect": ["pipeline.inspect", *reading],
        "prepare": ["pipeline.prepare", *reading, f"--output={scratch}/shards"],
        "main: three steps and a validation": training,
        "main: on the finished run": training,
        "evaluate, with a report": [
            "trainer.evaluate",
            *reading,
            f"--weights={run}",
            f"--output={scratch}/report",
        ],
        **{
            f"export: {kind}": [
                "trainer.export",
                f"--weights={model}",
                f"--format={kind}",
                f"--output={scratch}/{name}",
            ]
            for kind, name in EXPORTS.items()
        },
        "study, at its smallest": ["trainer.study", *reading, f"--output={scratch}/study", *STUDY],
        "launch": [
            "trainer.launch",
            "--image=trainer:1",
            f"--workers={workers}",
            "--gpus=8",
            "--",
            "--config=imagenet",
            f"--batch_size={workers * 256}",
            "--data=gs://bucket/data",
            "--model_dir=gs://bucket/run",
        ],
    }
    return ((name, harness.timed(*words)[0]) for name, words in commands.items())


def main(photos: Path, imagenette: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for number, photo in enumerate(sorted(photos.glob("*/*"))[:SMALL_PHOTOS]):
            (place := scratch / "photos" / ("even", "odd")[number % 2]).mkdir(0o755, True, True)
            shutil.copy(photo, place)
        small = times(scratch / "photos", "hf:timm/resnet18.a1_in1k", 1, scratch / "small")
        large = times(imagenette, "hf:timm/resnet50.a1_in1k", 128, scratch / "large")
        rows = (
            [name, f"{a:.1f}", f"{b:.1f}"] for (name, a), (_, b) in zip(small, large, strict=True)
        )
        harness.print_table(["Seconds", "Small", "Large"], rows)


if __name__ == "__main__":
    main(*(Path(path).absolute() for path in sys.argv[1:]))
