"""`fast` at its default length, beside `classic` and beside itself with staged depth.

python -m benchmarks.long imagenette|fashion DATA OUTPUT

A sixth of the training split is held out, to choose settings by. The data's own validation split
is scored afterwards. The runs are in OUTPUT, so the command can be stopped and started again.
"""

import json
import shutil
import sys
from pathlib import Path

from benchmarks import harness

USUAL = "--holdout=0.1666 --eval_freq=0 --histogram_freq=0 --precision=float32"
MODELS = {"imagenette": "--model=resnet18 --image_size=64", "fashion": "--model=resnet20"}
ROWS = {"whole": "", "shallow": "--shallow_until=0.7", "classic": "--defaults=classic"}


def training_split(data: Path, output: Path) -> Path:
    """A folder without the validation split, so that the trainer holds images out."""
    if (data / "train").is_dir():
        return data / "train"
    (folder := output / "train").mkdir(parents=True, exist_ok=True)
    for file in data.glob("train-*"):
        shutil.copy2(file, folder)
    return folder


def scores(flags: list[str], data: Path, run: Path) -> list[str]:
    """The minutes are those of this start alone, also where the run began in an earlier one."""
    seconds, _ = harness.timed("trainer.main", *flags, f"--model_dir={run}")
    _, printed = harness.timed("trainer.evaluate", f"--weights={run}", f"--data={data}", "--json")
    held_out, top1 = json.loads((run / "result.json").read_text()), json.loads(printed)["top1"]
    return [
        f"{held_out['top1']:.2%}",
        f"{held_out['loss']:.3f}",
        f"{top1:.2%}",
        f"{seconds / 60:.0f}",
    ]


def main(name: str, data: Path, output: Path) -> None:
    flags = [f"--data={training_split(data, output)}", *USUAL.split(), *MODELS[name].split()]
    rows = (
        [row, *scores([*flags, *own.split()], data, output / f"{name}-{row}")]
        for row, own in ROWS.items()
    )
    harness.print_table(["Run", "Hold-out", "Its loss", "Validation split", "Minutes"], rows)


if __name__ == "__main__":
    main(sys.argv[1], *(Path(path).absolute() for path in sys.argv[2:]))
