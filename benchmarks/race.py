"""Time to accuracy beside timm or Keras, by the wall time of the whole process.

python -m benchmarks.race imagenette|fashion DATA OUTPUT [--tune]

All compute in the best precision of the processor. With ONEDNN_MAX_CPU_ISA=AVX2 and
ATEN_CPU_CAPABILITY=avx2, any processor races as one without bfloat16. Each finished run is kept in
OUTPUT, so the command can be stopped and started again.
"""

import argparse
import hashlib
import itertools
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import harness
from pipeline.runtime import machine

SEEDS = (0, 1)
PRECISION = "bfloat16" if machine.has_bfloat16() else "float32"
TRIAL_SECONDS = 50 if machine.has_bfloat16() else 120
Options = dict[str, Any]
Point = tuple[float, float]  # Seconds, and top-1.


@dataclass(frozen=True)
class Race:
    """In tuning, the peer begins with the first of each of its `choices`, and tries the others.

    `chosen` is the best that tuning has found.
    """

    title: str
    peer: str
    environment: str | None
    choices: dict[str, tuple]
    chosen: Options
    their_epochs: tuple[float, ...]
    our_flags: str
    our_epochs: tuple[float, ...]


RACES = {
    "imagenette": Race(
        "ResNet-34, Imagenette",
        "timm",
        "torch",
        {
            "ns_steps": (5, 3),
            "workers": (1, 0),
            "size": (96, 80, 64),
            "rate": (0.008, 0.004, 0.016),
            "zero_init": (True, False),
            "crop_area": (0.35, 0.65),
            "batch": (128, 64),
            "momentum": (0.9, 0.8),
        },
        {
            "ns_steps": 5,
            "workers": 0,
            "size": 96,
            "rate": 0.008,
            "zero_init": True,
            "crop_area": 0.65,
            "batch": 128,
            "momentum": 0.9,
        },
        (1, 2, 3),
        "--config=imagenette_fast",
        (0.75, 1.25, 2.5, 4),
    ),
    "fashion": Race(
        "ResNet-20, Fashion-MNIST",
        "Keras",
        None,
        {
            "optimizer": (("sgd", 0.1), ("sgd", 0.3), ("muon", 0.003), ("muon", 0.01)),
            "size": (28, 20, 16),
            "batch": (128, 64),
            "smoothing": (0.1, 0.0),
        },
        {"optimizer": ("sgd", 0.1), "size": 16, "batch": 128, "smoothing": 0.0},
        (1, 2, 4),
        "--config=fast --model=resnet20",
        (0.4, 0.75, 1.5, 3),
    ),
}


class Sitting:
    def __init__(self, race: Race, data: Path, output: Path) -> None:
        self.race, self.data, self.output = race, data, output

    def tuned(self) -> Options:
        """Trials train for the same time, so a quicker setting gets more steps."""
        best = {name: values[0] for name, values in self.race.choices.items()}
        for name, values in self.race.choices.items():
            trials = [best | {name: value, "seconds": TRIAL_SECONDS} for value in values]
            best[name] = max(trials, key=lambda trial: self.peer(trial, 0)[1])[name]
        return best

    def compiling_pays(self, options: Options, epochs: float) -> bool:
        """Of `torch.compile`, whose cache an earlier run has filled."""
        if self.race.peer != "timm":
            return False
        _, (wait, quick), (start, usual) = (
            self._kept(
                ("costs", options, turn), self._call, "step_costs", options | {"compile": on}
            )
            for turn, on in enumerate((True, True, False))
        )
        steps = epochs * len(list(self.data.glob("train/*/*"))) / options["batch"]
        return bool(wait + steps * quick < start + steps * usual)

    def peer(self, options: Options, seed: int) -> Point:
        def run() -> Point:
            began = time.perf_counter()
            top1 = self._call("train", str(self.data), options | {"seed": seed})
            return time.perf_counter() - began, top1

        return self._kept((options, seed), run)

    def ours(self, epochs: float, seed: int) -> Point:
        flags = [*self.race.our_flags.split(), f"--epochs={epochs}", f"--seed={seed}"]

        def run() -> Point:
            result = harness.train(*flags, f"--data={self.data}", "--eval_freq=0")
            return result["seconds"], result["top1"]

        return self._kept(flags, run)

    def _call(self, function: str, *arguments: Any) -> Any:
        *first, options = arguments
        name = f"benchmarks.peers.{self.race.peer.lower()}_race:{function}"
        options = options | {"precision": PRECISION}
        return harness.call(self.race.environment, name, *first, options, **harness.AT_THEIR_BEST)

    def _kept(self, key: object, *measure: Any) -> Any:
        name = hashlib.sha256(repr((self.race.title, PRECISION, key)).encode()).hexdigest()[:16]
        is_new = not (path := self.output / f"{name}.json").exists()
        found = harness.kept(path, *measure)
        if is_new:
            print(key, found, file=sys.stderr, flush=True)
        return found


def time_to(top1: float, curve: list[Point]) -> float | None:
    """By interpolation. Below the curve it is the first point's time, and above it unknown."""
    seconds, scores = zip(*curve, strict=True)
    reached = np.maximum.accumulate(scores)
    return float(np.exp(np.interp(top1, reached, np.log(seconds)))) if top1 <= max(scores) else None


def mean(runs: list[Point]) -> Point:
    seconds, top1 = map(statistics.mean, zip(*runs, strict=True))
    return seconds, top1


def draw(race: Race, runs: dict[str, list[list[Point]]], path: Path) -> None:
    figure = Figure((5.5, 3.2), dpi=90, layout="constrained")
    axes = figure.subplots()
    for (name, lengths), color in zip(runs.items(), ("grey", "tab:blue"), strict=True):
        axes.plot(*(np.array(list(map(mean, lengths))) * (1, 100)).T, color=color, label=name)
        axes.plot(*(np.concatenate(lengths) * (1, 100)).T, ".", color=color)
    axes.set(title=f"{race.title}, {PRECISION}", xlabel="seconds", ylabel="top-1, %", xlim=0)
    axes.legend(frameon=False, loc="lower right")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def main(name: str, data: Path, output: Path, tune: bool) -> None:
    sitting = Sitting(race := RACES[name], data, output)
    options = sitting.tuned() if tune else race.chosen
    theirs: list[list[Point]] = [[] for _ in race.their_epochs]
    ours: list[list[Point]] = [[] for _ in race.our_epochs]
    for seed in SEEDS:
        turns = itertools.zip_longest(race.their_epochs, race.our_epochs)
        for n, (their_epochs, our_epochs) in enumerate(turns):
            if their_epochs:
                compiles = sitting.compiling_pays(options, their_epochs)
                length = {"epochs": their_epochs, "compile": compiles}
                theirs[n].append(sitting.peer(options | length, seed))
            ours[n].append(sitting.ours(our_epochs, seed))
    draw(race, {race.peer: theirs, "ours": ours}, output / f"race-{name}.png")
    rows = []
    for who, lengths, runs in (
        (race.peer, race.their_epochs, theirs),
        ("Ours", race.our_epochs, ours),
    ):
        for epochs, own in zip(lengths, runs, strict=True):
            seconds, top1 = mean(own)
            need = time_to(top1, list(map(mean, ours))) if runs is theirs else None
            cells = (f"{100 * score:.1f} % in {took:.0f} s" for took, score in own)
            rows.append(
                [who, epochs, *cells, f"{need:.0f} s (1/{seconds / need:.1f})" if need else ""]
            )
    print(f"{race.peer} chose {options}.")
    harness.print_table(["", "Epochs", *(f"Seed {n}" for n in SEEDS), "Ours needs"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("name", choices=RACES)
    for folder in ("data", "output"):
        parser.add_argument(folder, type=lambda text: Path(text).absolute())
    parser.add_argument("--tune", action="store_true", help="tune the peer anew first")
    main(**vars(parser.parse_args()))
