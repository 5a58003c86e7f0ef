"""Describes and checks a data set, and can show or time what training would be fed.

python -m pipeline.inspect --data=my_photos
python -m pipeline.inspect --data=my_photos --sheet=samples.png --randaugment=7
python -m pipeline.inspect --data=my_photos --throughput --json
"""

import functools
import json
from collections.abc import Iterator
from typing import Any

from pipeline.loading import inspection
from pipeline.loading.settings import INPUT_GROUPS
from pipeline.runtime import command, machine, schema
from pipeline.runtime.text import printable

GROUPS = (inspection.InspectSettings, *INPUT_GROUPS)
_SHOWN = 20
_COPIES = (
    "in_both_splits",
    "near_copies",
    "near_copies_in_both_splits",
    "copies_with_other_labels",
)


def main(given: schema.Values) -> None:
    values = schema.check(GROUPS, given)
    found = inspection.inspect(values, functools.partial(print, flush=True))
    print(json.dumps(found) if values.get("json") else "\n".join(map(printable, _lines(found))))


def _lines(found: dict[str, Any]) -> Iterator[str]:
    for name, split in found["splits"].items():
        sides = [
            "{} {} to {} (median {})".format(k, *split[k][::2], split[k][1])
            for k in ("width", "height")
            if k in split
        ]
        yield ", ".join(
            [f"{name}: {split['examples']:,} images", *sides, f"{split['decoded']:,} decoded"]
        )
    counts = [split.get("by_class", []) for split in found["splits"].values()]
    rows = zip(*counts, found["classes"], strict=True)
    lists = {
        "classes (train, validation)": [
            f"{train:>8,} {held:>8,}  {name}" for train, held, name in rows
        ],
        "unreadable files": found["skipped"],
        **{name.replace("_", " "): list(map(" = ".join, found[name])) for name in _COPIES},
        "problems": found["problems"],
    }
    for title, items in lists.items():
        yield f"{title}: {len(items):,}"
        yield from (f"  {item}" for item in items[:_SHOWN])
        if len(items) > _SHOWN:
            yield "  ... --json lists them all."
    if "images_per_second" in found:
        yield f"input: {found['images_per_second']:,.0f} images/s on {machine.cores()} cores"


if __name__ == "__main__":
    command.run(main, __doc__, GROUPS)
