"""Scores a model on the validation split, or else on the images that it was not trained on.

python -m trainer.evaluate --weights=runs/default --data=my_photos --output=report
python -m trainer.evaluate --weights=hf:timm/resnet34.tv_in1k --data=/imagenet --json
"""

import json
import logging

from pipeline.runtime import command, schema
from trainer.inference.scoring import EvaluateSettings, evaluate
from trainer.tasks.known import summary

log = logging.getLogger("trainer.evaluate")

_SHOWN = 20


def main(given: schema.Values) -> None:
    settings = schema.parse(EvaluateSettings, given)
    scores, report = evaluate(settings)
    print(json.dumps(scores) if settings.json else summary(scores))
    if report and not settings.json:
        print("", *report.lines(_SHOWN), sep="\n")
        where = f"are in {settings.output}" if settings.output else "are written with --output=DIR"
        log.info("The tables and the surest mistakes %s.", where)


if __name__ == "__main__":
    command.run(main, __doc__, [EvaluateSettings])
