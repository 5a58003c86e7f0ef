"""Which data is read, and how."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from pipeline.errors import InputError
from pipeline.runtime.schema import optional, setting
from pipeline.storage.cache import CacheSettings


@dataclass(frozen=True, kw_only=True)
class DataSettings(CacheSettings):
    """The data and its labels."""

    data: str = optional(
        "",
        "A folder or a file, also in gs:// or s3://, tfds:NAME or 'sample'. See docs/data.md.",
        resumable=True,
    )
    validation_data: str = optional(
        "", "A validation split that lies elsewhere, in any form that --data takes.", resumable=True
    )
    labels: str = optional(
        "", "The table or list that holds the labels, if that is unclear.", resumable=True
    )
    label_pattern: str = optional(
        "",
        "A regular expression whose first group, found in an image's path, is the label.",
        resumable=True,
    )
    task: Literal["classification", "multilabel", "regression", ""] = optional(
        "", "What the targets are. By default, what they look like."
    )
    target_columns: tuple[str, ...] = optional(
        (), "The columns of a table that hold the targets, if that is unclear."
    )
    group_by: str = optional(
        "",
        "A column, a regular expression for the path, or 'none'. The images of one group stay on "
        "one side of the hold-out. By default a column such as patient_id.",
    )
    holdout: float = setting(
        0.1,
        "Share of the images that becomes the validation split where there is none.",
        at_least=0,
        below=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and self.label_pattern:
            raise InputError("Pass either --labels or --label_pattern.")
        try:
            has_group = not self.label_pattern or re.compile(self.label_pattern).groups
        except re.error as error:
            raise InputError(f"label_pattern is not a regular expression: {error}.") from None
        if not has_group:
            raise InputError("label_pattern needs brackets around the label, as in '([a-z]+)_'.")

    @property
    def hints(self) -> tuple[Any, ...]:
        """All that decides how the data is read."""
        given = self.labels, self.label_pattern, self.task, self.target_columns, self.group_by
        return (*given, self.validation_data)
