"""What each part of the recipe `fast` is worth, on images held out of Imagenette's training split.

python -m benchmarks.ablation IMAGENETTE OUTPUT

Each finished run is kept in OUTPUT, so the command can be stopped and started again.
"""

import sys
from pathlib import Path
from typing import Any

from benchmarks import harness

# Most rows use a network of one block a stage, for which a run takes minutes and not an hour.
RESNET10 = "stages: [[1, 64, 1], [1, 128, 2], [1, 256, 2], [1, 512, 2]]"
USUAL = (
    "--defaults=fast --holdout=0.15 --epochs=2 --image_size=48 --resize_at=0.7 --shallow_until=0"
)
ROWS = {
    "ResNet-10": "",
    "ResNet-10, seed 1": "--seed=1",
    "SGD in place of Muon": "--optimizer=sgd --nesterov --learning_rate=0.05 --warmup=0.15",
    "LAMB in place of Muon": "--optimizer=lamb --learning_rate=0.02 --warmup=0.15",
    "No progressive resizing": "--start_size=1",
    "No gentle crops": "--nogentle_crops",
    "Tested at 64 px": "--test_size=64",
    "Weight averaging": "--ema_decay=0.95",
    "Binary cross-entropy": "--loss=binary",
    "Stochastic depth": "--stochastic_depth=0.1",
    "Repeated augmentation": "--repeats=2",
    "Branches that start at zero": "--zero_init_residual",
    "ResNet-34, shallow for 80 %": "--model=resnet34 --shallow_until=0.8",
    "ResNet-34, whole throughout": "--model=resnet34",
}


def measure(name: str, data: Path, output: Path) -> dict[str, Any]:
    output.mkdir(parents=True, exist_ok=True)
    (output / "resnet10.yaml").write_text(RESNET10)
    flags = [f"--data={data}/train", f"--model={output}/resnet10.yaml", "--eval_freq=0"]
    flags += ["--precision=float32", *USUAL.split(), *ROWS[name].split()]
    return harness.kept(output / f"{name}.json", harness.train, *flags)


if __name__ == "__main__":
    imagenette, folder = (Path(path).absolute() for path in sys.argv[1:])
    runs = {name: measure(name, imagenette, folder) for name in ROWS}
    harness.print_table(
        ["Run", "Top-1", "Loss", "Seconds"],
        (
            [n, f"{r['top1']:.1%}", f"{r['loss']:.3f}", f"{r['seconds']:.0f}"]
            for n, r in runs.items()
        ),
    )
