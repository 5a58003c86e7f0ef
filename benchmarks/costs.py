"""What a second replica, a second worker and the callbacks cost.

python -m benchmarks.costs IMAGENETTE
"""

import functools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace

from benchmarks import harness, ours
from trainer import Config

FLAGS = ["--config=imagenet", "--image_size=64", "--batch_size=128", "--steps=8", "--log_steps=1"]
FLAGS += ["--precision=float32"]


def images_per_second(data: str, workers: int, replicas: int) -> float:
    """All share the same cores, so this shows what splitting the work costs, not what it gains."""
    flags = [*FLAGS, f"--data={data}/train", "--holdout=0", "--histogram_freq=0"]
    lines = harness.train(*flags, f"--cpu_replicas={replicas}", workers=workers)["lines"]
    return statistics.median(line["images_per_second"] for line in lines[1:])


def _second_call(work: Callable[[], object]) -> float:
    work()
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def callback_costs(data: str) -> list[list[object]]:
    """Times each kind of step and of callback in a usual run, and counts how often it comes."""
    run, _ = ours.assemble(Config(data=data, precision="float32", shallow_until=0.7))
    from trainer.callbacks import logs, metrics, tensorboard
    from trainer.runs.folder import RunFolder
    from trainer.training import schedule

    settings, plan, loader, stepping, start = run.settings, run.plan, run.loaders["train"], 0.0, 0
    for phase in schedule.phases(settings, plan.steps):
        batches = loader.iterate(loader.training(0, 2**40, phase.size))
        step = functools.partial(run.step, batches, phase.shallow)
        stepping, start = stepping + (phase.stop - start) * _second_call(step), phase.stop
    run.progress = replace(run.progress, step=plan.steps)
    with tempfile.TemporaryDirectory() as scratch:
        folder, view = RunFolder(scratch), run.view()
        folder.checkpoints.folder.mkdir()
        board = tensorboard.TensorBoard(folder, 0, run.step.model, loader, run.evaluator)

        def log() -> None:
            run.step.totals.assign([1.0] * run.step.totals.shape[0])
            if measured := metrics.Metrics(run.step.read_metrics).on_step(view):
                for callback in (logs.Logs(folder), board):
                    callback.on_measured(view, measured)

        def save() -> None:  # In a run, training does not wait for the writing.
            folder.checkpoints.save(run.snapshot())
            folder.checkpoints.wait()

        epochs = round(plan.epoch(plan.steps))
        kinds = {
            "Logging": (log, plan.steps // settings.logging.log_steps),
            "Histograms, which are counted on another thread": (
                lambda: (view.weights(), view.gradients()),
                epochs + 1,
            ),
            "Checkpoints, and the best weights after every epoch": (
                save,
                int(stepping / settings.logging.checkpoint_seconds) + epochs,
            ),
        }
        costs = {name: (_second_call(work), count) for name, (work, count) in kinds.items()}
    rows: list[list[object]] = [["Steps", plan.steps, f"{stepping / plan.steps:.3f}", ""]]
    return rows + [
        [name, n, f"{s:.3f}", f"{n * s / stepping:.2%}"] for name, (s, n) in costs.items()
    ]


if __name__ == "__main__":
    imagenette = os.path.abspath(sys.argv[1])
    layouts = [(1, 1), (1, 2), (2, 1)]
    rates = ([*layout, f"{images_per_second(imagenette, *layout):.1f}"] for layout in layouts)
    harness.print_table(["Workers", "Replicas each", "Images/s"], rates)
    found = harness.call(None, "benchmarks.costs:callback_costs", imagenette)
    harness.print_table(["Work", "Times", "Seconds each", "Of the steps' time"], found)
