"""The order `blocks`, in which each worker needs only its share of the data, in long reads.

Each place in the batch is a lane, which keeps the same examples for the whole run. So any number
of workers divide the data among them, and the order does not depend on their number.

The examples, as they are stored, are cut into blocks, and neighbouring blocks form a stretch. An
epoch is a row of windows, and each window takes one block from every stretch. It thus has every
class in its true share, even where the shards are sorted by class.
"""

import functools

import numpy as np

from pipeline.index.dataset import FileSplit, Split
from pipeline.runtime import randomness

# Stored runs resume by these two, so they must not change.
BLOCK_BYTES = 2**20
STRETCHES = 4096  # The fewest blocks in a window, if there are so many examples.


def as_stored(split: Split) -> np.ndarray:
    """The examples, in the order of their bytes."""
    if isinstance(split, FileSplit):
        return np.lexsort((split.rows["offset"], split.rows["file"]))
    return np.arange(len(split))


class Blocks:
    """The blocks are an array [lanes, decks, windows]. A lane has one of each deck in a window."""

    def __init__(self, split: Split, seed: int, lanes: int) -> None:
        self.seed, self.size, self.lanes = seed, len(split), lanes
        stored = as_stored(split)
        total = int(split.rows["length"].sum(dtype=np.int64)) if isinstance(split, FileSplit) else 0
        self.steps, over = divmod(self.size, lanes)
        # What does not divide among the lanes is taken from all over, and ends each epoch.
        spare = (2 * np.arange(over) + 1) * self.size // max(2 * over, 1)
        self._spare, self._stored = stored[spare], np.delete(stored, spare)
        decks = max(min(-(-STRETCHES // lanes), self.steps), 1)
        windows = max(min(total // (lanes * decks * BLOCK_BYTES), self.steps // decks), 1)
        # Blocks differ by one example at most, and alike in all lanes.
        base, longer = divmod(self.steps, decks * windows)
        numbers = np.arange(decks * windows).reshape(windows, decks).T
        self._sizes = base + (numbers < longer)
        # Each stretch deals its blocks to the windows. Each window then deals them to the lanes.
        shape = lanes, decks, windows
        window_of = self._random(0, 0, shape).argsort(2)
        sizes = self._sizes[np.arange(decks)[:, None], window_of]
        starts = np.empty(shape, int)
        np.put_along_axis(starts, window_of, np.cumsum(sizes).reshape(shape) - sizes, 2)
        self._starts = np.take_along_axis(starts, self._random(1, 0, shape).argsort(0), 0)
        self._recent = functools.lru_cache(maxsize=2)(self._epoch)

    def epoch(self, epoch: int) -> np.ndarray:
        return self._recent(epoch)

    def ends(self, epoch: int) -> np.ndarray:
        """The places in an epoch at which its windows end."""
        lengths = np.take_along_axis(self._sizes, self._turns(epoch), 1).sum(0)
        return np.append(np.cumsum(lengths)[:-1] * self.lanes, self.size)

    def _turns(self, epoch: int) -> np.ndarray:
        """[decks, windows]. Each deck has its own, so windows are made up anew in every epoch."""
        return self._random(2, epoch, self._sizes.shape).argsort(1)

    def _epoch(self, epoch: int) -> np.ndarray:
        turns, lanes = self._turns(epoch), self.lanes
        sizes = np.take_along_axis(self._sizes, turns, 1).T.ravel()
        starts = np.take_along_axis(self._starts, turns[None], 2).swapaxes(1, 2).reshape(lanes, -1)
        block = np.repeat(np.arange(len(sizes)), sizes)
        within, size = np.arange(self.steps) - (np.cumsum(sizes) - sizes)[block], sizes[block]
        # A lane takes from its blocks in turn. It goes through each as it is stored, from a random
        # start, so that any part of a window is still a few ranges of bytes.
        first = (self._random(3, epoch, starts.shape) * sizes).astype(int)
        places = starts[:, block] + (within + first[:, block]) % size
        when = block // len(turns) + (within + self._random(4, epoch, places.shape)) / size
        places = np.take_along_axis(places, when.argsort(1, kind="stable"), 1)
        # The epoch may begin in the middle of a batch.
        places = np.roll(places, -(epoch * self.size % lanes), 0).T.ravel()
        spare = self._spare[self._random(5, epoch, self._spare.shape).argsort()]
        return np.concatenate([self._stored[places], spare])

    def _random(self, use: int, epoch: int, shape: tuple[int, ...]) -> np.ndarray:
        number, count = np.array([8 * epoch + use]), int(np.prod(shape))
        return randomness.uniform(self.seed, randomness.Purpose.BLOCKS, number, count).reshape(
            shape
        )
