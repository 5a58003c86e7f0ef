"""Validation accuracy just after the late blocks join: python -m benchmarks.joining"""

from dataclasses import replace

from benchmarks import harness, ours
from trainer import Config

CONFIG = Config(
    data="sample",
    model="resnet20",
    image_size=14,
    epochs=60,
    shallow_until=0.7,
    precision="float32",
)
AFTER = (1, 3, 8, 20, 40)


def main() -> None:
    run, batches = ours.assemble(CONFIG)
    settings, steps, updater = run.settings.schedule, run.plan.steps, run.step.updater
    joins = int(settings.shallow_until * steps)
    run.step(batches, True, joins)
    run.progress = replace(run.progress, step=joins)
    saved, loader, rows = run.snapshot(), run.loaders["train"], []
    for way in ("No blocks join", "They count their own updates", "They use the run's count"):
        run.restore(saved)
        if way == "They use the run's count":
            updater.late_updates.assign(updater.updates)
        rows.append([way])
        same = loader.iterate(loader.training(joins * run.plan.batch_size, 2**40))
        for count in range(1, max(AFTER) + 1):
            run.step(same, shallow=way == "No blocks join")
            if count in AFTER:
                rows[-1].append(f"{run.evaluator()['top1']:.1%}")
    harness.print_table(["Top-1 after this many steps", *map(str, AFTER)], rows)


if __name__ == "__main__":
    main()
