"""Compares plain and residual networks by depth, and writes plots, a table and TensorBoard runs.

python -m trainer.study --data=fashion-mnist --output=study

The same command goes on after a stop. See docs/study.md.
"""

import logging
from typing import Any

from pipeline import command, datasets, delivery, files, machine, schema
from pipeline.errors import InputError
from trainer.study.plan import StudySettings, trials

log = logging.getLogger("trainer.study.main")

OUTPUTS = ("results.md", "degradation.png", "gradients.png", "identity.png", "speed.png")


def main(given: dict[str, Any]) -> None:
    settings = schema.parse(StudySettings, given)
    if not settings.output:
        raise InputError("No place to write was given. Pass --output=DIR.")
    planned = trials(settings)
    begun = delivery.read_json(f"{settings.output}/runs/{planned[0].name}/run.json")
    for name in () if begun else OUTPUTS:
        if delivery.exists(f"{settings.output}/{name}"):
            raise InputError(f"{settings.output} has a {name} of its own. Choose another --output.")
    whole = datasets.open_whole(settings)
    dataset = datasets.with_validation(whole, settings.holdout, by_name=begun.get("format") == 1)
    if not (dataset.classes and len(dataset.validation)):
        raise InputError("The study needs classes, and a validation split or a --holdout.")
    machine.import_tensorflow()
    from trainer.study import plots, runs, table

    outcomes = runs.run_all(planned, dataset, settings)
    report = table.report(outcomes)
    with delivery.into(settings.output) as folder, files.writing(folder):
        plots.save_all(outcomes, folder)
        (folder / "results.md").write_text(report, "utf-8")
    print(report, end="")
    log.info("The plots and this table are in %s. TensorBoard shows its runs.", settings.output)


if __name__ == "__main__":
    command.run(main, __doc__, command.define_flags(StudySettings))
