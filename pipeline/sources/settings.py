"""Which data is read, and how."""

from dataclasses import dataclass
from typing import Literal

from pipeline.runtime.schema import optional, setting
from pipeline.storage.cache import CacheSettings


@dataclass(frozen=True, kw_only=True)
class DataSettings(CacheSettings):
    """The data and its labels."""

    data: str = optional(
        "",
        "A folder or a file, gs://BUCKET/PATH, tfds:NAME or 'sample'. See docs/data.md.",
        resumable=True,
    )
    task: Literal["classification", "regression", ""] = optional(
        "", "What the targets are. By default, what they look like."
    )
    target_columns: tuple[str, ...] = optional(
        (), "The columns of a CSV or Parquet file that hold the targets, if that is unclear."
    )
    holdout: float = setting(
        0.1,
        "Share of the images that becomes the validation split where there is none.",
        at_least=0,
        below=1,
    )
