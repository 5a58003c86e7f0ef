"""Compares plain and residual networks by depth, and writes plots, a table and TensorBoard runs.

python -m trainer.study --data=fashion-mnist --output=study

The same command goes on after a stop. See docs/study.md.
"""

import logging

from pipeline.runtime import command, schema
from trainer.study.plan import StudySettings
from trainer.study.study import conduct

log = logging.getLogger("trainer.study.main")


def main(given: schema.Values) -> None:
    settings = schema.parse(StudySettings, given)
    print(conduct(settings), end="")
    log.info("The plots and this table are in %s. TensorBoard shows its runs.", settings.output)


if __name__ == "__main__":
    command.run(main, __doc__, [StudySettings])
