"""Validation accuracy just after the late blocks join: python -m benchmarks.joining"""

from benchmarks import harness, ours
from trainer import Config
from trainer.training import schedule

CONFIG = Config(data="sample", model="resnet20", image_size=14, epochs=60, start_size=1)
AFTER = (1, 3, 8, 20, 40)


def main() -> None:
    run, batches = ours.assemble(CONFIG)
    settings, steps, updater = run.settings.schedule, run.plan.steps, run.step.updater
    joins = int(settings.shallow_until * steps)
    for step in range(joins):
        run.step(batches, schedule.learning_rate(settings, step, steps), shallow=True)
    saved, same, rows = run.snapshot(), [next(batches) for _ in range(max(AFTER))], []
    for way in ("No blocks join", "They count their own updates", "They use the run's count"):
        run.restore(saved)
        if way == "They use the run's count":
            updater.late_updates.assign(updater.updates)
        rows.append([way])
        for count, batch in enumerate(same, 1):
            rate = schedule.learning_rate(settings, joins + count - 1, steps)
            run.step(iter([batch]), rate, shallow=way == "No blocks join")
            if count in AFTER:
                rows[-1].append(f"{run.evaluator()['top1']:.1%}")
    harness.print_table(["Top-1 after this many steps", *map(str, AFTER)], rows)


if __name__ == "__main__":
    main()
