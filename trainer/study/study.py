"""The whole study, from its settings to its files."""

from pipeline.errors import InputError
from pipeline.runtime import machine
from pipeline.sources import datasets
from pipeline.storage import delivery, files
from trainer.study.plan import StudySettings, trials

OUTPUTS = ("results.md", "degradation.png", "gradients.png", "identity.png", "speed.png")


def conduct(settings: StudySettings) -> str:
    """Returns the table of results."""
    if not settings.output:
        raise InputError("No place to write was given. Pass --output=DIR.")
    planned = trials(settings)
    begun = delivery.read_json(f"{settings.output}/runs/{planned[0].name}/run.json")
    for name in () if begun else OUTPUTS:
        if delivery.exists(f"{settings.output}/{name}"):
            raise InputError(f"{settings.output} has a {name} of its own. Choose another --output.")
    whole = datasets.open_whole(settings)
    dataset = datasets.with_validation(whole, settings.holdout, by_name=begun.get("format") == 1)
    if not (dataset.task == "classification" and len(dataset.validation)):
        raise InputError("The study needs classes, and a validation split or a --holdout.")
    machine.import_tensorflow()
    from trainer.study import plots, runs, table

    outcomes = runs.run_all(planned, dataset, settings)
    report = table.report(outcomes)
    with delivery.into(settings.output) as folder, files.writing(folder):
        plots.save_all(outcomes, folder)
        (folder / "results.md").write_text(report, "utf-8")
    return report
