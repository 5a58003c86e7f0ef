"""Copies ranges from a bucket into a segment of the cache. It runs in any process."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from pipeline.storage import segments
from pipeline.storage.bucket import Ranges

_REQUESTS = ThreadPoolExecutor(48, "fetch")  # In flight at once.


def fetch(ranges: Ranges, segment: str, paths: list[str], parts: np.ndarray) -> None:
    """`parts` is int64 [len(paths), 3]: each range's address, length and offset in its object."""
    _, lengths, starts = parts.T.tolist()
    segments.write(segment, parts[:, :2], _REQUESTS.map(ranges.read, paths, starts, lengths))
