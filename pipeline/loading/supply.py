"""Brings the images that a worker is about to need from their bucket into the cache.

It plans in waves. A wave is some of the coming rounds, whose images it joins into ranges and
fetches in the order of their first use. Nothing else is fetched. An image that finds no room is
read straight from the bucket when it is rendered, so no batch depends on the cache.
"""

import collections
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.index.dataset import FileSplit, Split
from pipeline.loading import fetching
from pipeline.storage import bucket, cache, segments
from pipeline.storage.segments import NOWHERE

GAP = 8192  # Bytes between two images that are fetched with them: a tar's headers and labels.
RANGE_BYTES, SEGMENT_BYTES, SEGMENT_RANGES = 2**22, 2**25, 256
WAVES_IN_ROOM = 8  # In a cache that cannot hold all. Half of them are room for passing waves.

Submit = Callable[..., Future[None]]  # Takes the bytes of the wave, a function and its arguments.


def folder_for(split: Split) -> Path | None:
    """That of the segments, if the split is in a bucket."""
    listed = isinstance(split, FileSplit) and split.ranges and split.ranges.bucket
    return cache.root(listed.settings) / cache.SEGMENTS if listed else None


class Wave(NamedTuple):
    """`copies` is int64 [rounds, rows, 2]: each image's segment, and its offset in that."""

    first: int
    copies: np.ndarray
    fetches: dict[int, Future[None]]  # By segment.
    is_kept: bool

    @property
    def stop(self) -> int:
        return self.first + len(self.copies)


class Holdings:
    """Where the cache has each example of a split. `share` of them are this worker's."""

    def __init__(self, split: FileSplit, share: float, submit: Submit) -> None:
        assert split.ranges and split.ranges.bucket
        self._split, self._ranges, self._submit = split, split.ranges, submit
        self.lengths = split.rows["length"].astype(np.int64)
        files, file_of = np.unique(split.rows["file"], return_inverse=True)
        paths, address = map(self._path, files.tolist()), split.ranges.bucket.address
        firsts = np.array([address(x) if bucket.is_url(x) else -1 for x in paths], np.int64)[
            file_of
        ]
        self._addresses = np.where(firsts < 0, -1, firsts + split.rows["offset"])
        self.segments = split.ranges.bucket.new_segments()
        self._copies = segments.Table(self.segments.folder).find(self._addresses, self.lengths)
        self._copies[self._addresses < 0] = NOWHERE
        is_held = self._copies[:, 0] != NOWHERE
        self.segments.touch(np.unique(self._copies[is_held, 0]).tolist())
        lacking = 1.05 * share * self.lengths.sum() - self.lengths[is_held].sum()
        self._fits = self.segments.in_use() + max(lacking, 0) <= self.segments.room
        self.wave_bytes = self.segments.room // (1 if self._fits else WAVES_IN_ROOM)
        self.under_way: dict[int, Future[None]] = {}  # The segments of all open waves.

    def open(self, first: int, examples: np.ndarray) -> Wave:
        """Starts to fetch what the cache lacks of `examples`, which is [rounds, rows]."""
        wanted, first_use = np.unique(examples, return_index=True)
        is_lacking = ~np.isin(self._copies[wanted, 0], segments.numbers(self.segments.folder))
        is_lacking &= self._addresses[wanted] >= 0
        self._copies[wanted[is_lacking]] = NOWHERE
        fetches = self._fetch(wanted[is_lacking], first_use[is_lacking]) if is_lacking.any() else {}
        spare = WAVES_IN_ROOM // 2 * self.wave_bytes
        is_kept = self._fits or not fetches or self.segments.in_use() + spare <= self.segments.room
        wave = Wave(first, self._copies[examples], fetches, is_kept)
        if not is_kept:  # No later wave may count on them.
            self._copies[wanted[is_lacking]] = NOWHERE
        self.under_way |= fetches
        return wave

    def close(self, wave: Wave) -> None:
        for segment, fetch in wave.fetches.items():
            del self.under_way[segment]
            if fetch.cancel() or not (wave.is_kept and fetch.done()) or fetch.exception():
                self.segments.release([segment])

    def _fetch(self, examples: np.ndarray, first_use: np.ndarray) -> dict[int, Future[None]]:
        by_address = np.argsort(self._addresses[examples], kind="stable")
        examples, first_use = examples[by_address], first_use[by_address]
        starts, rows = self._addresses[examples], self._split.rows[examples]
        ends = starts + self.lengths[examples]
        begins_range = np.append(
            True,
            (starts[1:] - ends[:-1] > GAP)
            | (starts[1:] < ends[:-1])
            | (np.diff(rows["file"]) != 0)
            | (np.diff(rows["offset"] // RANGE_BYTES) != 0),
        )
        heads, range_of = np.flatnonzero(begins_range), np.cumsum(begins_range) - 1
        lengths = np.maximum.reduceat(ends, heads) - starts[heads]
        parts = np.column_stack([starts[heads], lengths, rows["offset"][heads]])
        in_turn = np.argsort(np.minimum.reduceat(first_use, heads), kind="stable")
        filled = np.cumsum(np.maximum(lengths[in_turn], SEGMENT_BYTES // SEGMENT_RANGES)) - 1
        groups = np.split(in_turn, np.flatnonzero(np.diff(filled // SEGMENT_BYTES)) + 1)
        offsets = [segments.offsets(lengths[group]) for group in groups]
        made = self.segments.reserve([int(own[-1]) for own in offsets], self.under_way)
        places, fetches, total = np.zeros((len(heads), 2), np.int64), {}, int(lengths.sum())
        for segment, group, own in zip(made, groups, offsets, strict=False):
            places[group, 0], places[group, 1] = segment, own[:-1]
            paths = list(map(self._path, rows["file"][heads[group]].tolist()))
            task = (
                self._ranges,
                segments.path_of(self.segments.folder, segment),
                paths,
                parts[group],
            )
            fetches[segment] = self._submit(total, fetching.fetch, *task)
        self._copies[examples] = places[range_of]
        self._copies[examples, 1] += starts - starts[heads][range_of]
        return fetches

    def _path(self, file: int) -> str:
        return os.path.join(self._split.root, self._split.names[file])


class Supply:
    """The waves of one stream. Until `reads_ahead` is set, each round is fetched by itself.

    `holdings` is asked for only when they are needed, and so sees the cache as it then is.
    `examples` gives [rounds, rows] for some rounds, and `end_of_span` the round at which a wave
    that begins with a round should end.
    """

    def __init__(
        self,
        holdings: Callable[[], Holdings],
        rounds: int,
        examples: Callable[[slice], np.ndarray],
        end_of_span: Callable[[int], int],
    ) -> None:
        self._holdings, self._rounds, self.reads_ahead = holdings, rounds, False
        self._examples, self._end_of_span = examples, end_of_span
        self._waves: collections.deque[Wave] = collections.deque()
        self._planned, self._lock = 0, threading.Lock()

    def copies(self, number: int) -> tuple[np.ndarray, list[Future[None]]]:
        """Where the images of a round will be, once these fetches have ended."""
        with self._lock:
            while self._planned <= number:
                self._plan()
            wave = next(wave for wave in self._waves if number < wave.stop)
            copies, under_way = wave.copies[number - wave.first], self._holdings().under_way
            return copies, [
                under_way[x] for x in np.unique(copies[:, 0]).tolist() if x in under_way
            ]

    def finish(self, number: int) -> None:
        """The rounds up to this one have been rendered."""
        with self._lock:
            while self._waves and self._waves[0].stop <= number + 1:
                self._holdings().close(self._waves.popleft())
            while self.reads_ahead and len(self._waves) < 2 and self._planned < self._rounds:
                self._plan()

    def rewind(self) -> None:
        with self._lock:
            while self._waves:
                self._holdings().close(self._waves.popleft())
            self._planned = 0

    def _plan(self) -> None:
        first, holdings = self._planned, self._holdings()
        stop = min(self._end_of_span(first), self._rounds) if self.reads_ahead else first + 1
        examples = self._examples(slice(first, stop))
        taken = np.cumsum(holdings.lengths[examples].sum(1))
        count = max(int(np.searchsorted(taken, holdings.wave_bytes, "right")), 1)
        self._waves.append(holdings.open(first, examples[:count]))
        self._planned += count
