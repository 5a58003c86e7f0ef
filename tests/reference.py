"""Prints docs/settings.md from the settings' own declarations: python -m tests.reference"""

from pipeline.loading.inspection import InspectSettings
from pipeline.runtime import flags, schema
from pipeline.runtime.text import markdown_table
from pipeline.sources.prepared import PrepareSettings
from trainer.config.recipes import FLAGS
from trainer.config.settings import GROUPS
from trainer.inference.exporting import ExportSettings
from trainer.inference.prediction import PredictSettings
from trainer.inference.scoring import EvaluateSettings
from trainer.jobs.settings import Launch
from trainer.study.plan import StudySettings

OTHERS = {
    "trainer.evaluate": EvaluateSettings,
    "trainer.predict": PredictSettings,
    "trainer.export": ExportSettings,
    "trainer.launch": Launch,
    "trainer.study": StudySettings,
    "pipeline.inspect": InspectSettings,
    "pipeline.prepare": PrepareSettings,
}
INTRODUCTION = """# Settings

`make docs` writes this page from the code. Each command's `--help` has the same text.

## `trainer.main`

Every setting but `config` and `dry_run` is also a key in a YAML recipe, and a field of
`trainer.Config`. A run that has begun may change only those that the last column marks.
"""


def row(name, field):
    return [f"`{name}`", schema.describe(field).replace("<", "\\<")]


def page():
    parts, of_main = [INTRODUCTION], schema.fields(*GROUPS)
    for group in FLAGS:
        rows = [
            [*row(name, field), "yes" * field.metadata["resumable"]]
            for name, field in schema.fields(group).items()
        ]
        parts += [
            f"### {flags.title(group)}\n",
            markdown_table(["Flag", "Meaning", "Resume"], rows),
        ]
    for command, group in OTHERS.items():
        fields = schema.fields(group)
        shared = [f"`{name}`" for name, field in fields.items() if field is of_main.get(name)]
        rows = [
            row(name, field) for name, field in fields.items() if field is not of_main.get(name)
        ]
        parts.append(f"## `{command}`\n")
        parts += [f"These mean the same as for `trainer.main`: {', '.join(shared)}.\n"] * bool(
            shared
        )
        parts.append(markdown_table(["Flag", "Meaning"], rows))
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
