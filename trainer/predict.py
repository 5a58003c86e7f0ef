"""Classifies image files, and all the images below folders.

python -m trainer.predict --weights=runs/default photo.jpg more_photos
python -m trainer.predict --weights=hf:timm/resnet34.a1_in1k --csv photos > guesses.csv
"""

import json
import sys

from pipeline.errors import InputError
from pipeline.runtime import command, schema, text
from trainer.inference.prediction import Prediction, PredictSettings, predict


def main(given: schema.Values) -> None:
    paths = given.pop("arguments")
    settings = schema.parse(PredictSettings, given)
    if not paths:
        raise InputError("No images were given. Name files or folders after the flags.")
    if settings.json and settings.csv:
        raise InputError("Pass either --json or --csv.")
    show = _json if settings.json else _csv if settings.csv else _table
    for number, record in enumerate(predict(paths, settings, quiet=sys.stdout.isatty())):
        print(show(record, number == 0), end="", flush=True)


def _json(record: Prediction, first: bool) -> str:
    return json.dumps(record) + "\n"


def _csv(record: Prediction, first: bool) -> str:
    cells = {"file": record["file"]}
    cells |= {"labels": "|".join(record["labels"])} if "labels" in record else {}
    for rank, guess in enumerate(record.get("top", ()), 1):
        guess = guess | {"probability": round(guess["probability"], 6)}
        cells |= {key + (f"_{rank}" if rank > 1 else ""): value for key, value in guess.items()}
    cells |= {f"value_{n}": value for n, value in enumerate(record.get("values", ()), 1)}
    return text.csv_text([cells, cells.values()] if first else [cells.values()])


def _table(record: Prediction, first: bool) -> str:
    if "values" in record:
        rows = [" ".join(f"{value:>11.6g}" for value in record["values"])]
    else:
        rows = [
            f"{x['probability']:>6.1%}  {text.printable(x['label']):<28}" for x in record["top"]
        ]
    rows[0] += f"  {text.printable(record['file'])}"
    gap = "" if first or len(rows) == 1 else "\n"
    return gap + "".join(f"{row.rstrip()}\n" for row in rows)


if __name__ == "__main__":
    command.run(main, __doc__, [PredictSettings], takes_arguments=True)
