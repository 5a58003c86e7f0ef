"""Memory that the loader shares with its workers.

It is a file without a name. So it needs no room in `/dev/shm`, and no crash can leave it behind.
"""

import collections
import ctypes
import functools
import io
import mmap
import os
import pickle
import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


class Place(NamedTuple):
    offset: int
    length: int


class Parcel(NamedTuple):
    """An object whose arrays lie in shared memory."""

    pickled: bytes
    arrays: tuple[Place, ...]


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """An array that maps a file may be larger than the memory, so each worker maps it too."""
        if not isinstance(value, np.memmap):
            return NotImplemented
        if isinstance(value.base, mmap.mmap) and value.flags.c_contiguous and value.mode == "r":
            return np.memmap, (value.filename, value.dtype, "r", value.offset, value.shape)
        return np.asarray, (np.asarray(value),)


class Memory:
    """The side that hands blocks out."""

    def __init__(self) -> None:
        # Portable builds of Python lack os.memfd_create.
        self.descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"batches", _CLOSE_ON_EXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        self._size, self._lock = 0, threading.Lock()
        self._free: dict[int, list[tuple[Place, mmap.mmap]]] = collections.defaultdict(list)

    def take(self, length: int) -> tuple[Place, np.ndarray]:
        """A block, which is handed out again once no array and no tensor refers to it."""
        with self._lock:
            free = self._free[length]
            place, mapping = free.pop() if free else self._grow(length)
        block = np.frombuffer(mapping, np.uint8)
        weakref.finalize(block, free.append, (place, mapping)).atexit = False
        return place, block

    def release(self) -> None:
        """Gives back the pages of the unused blocks, as when the images' size changes."""
        with self._lock:
            for free in self._free.values():
                while free:
                    free.pop()[1].madvise(mmap.MADV_REMOVE)

    def parcel(self, value: object) -> Parcel:
        buffers: list[pickle.PickleBuffer] = []
        pickled, places = io.BytesIO(), []
        _Pickler(pickled, 5, buffer_callback=buffers.append).dump(value)
        for data in (buffer.raw() for buffer in buffers):
            with self._lock:
                place, mapping = self._grow(len(data) or 1)
            mapping[: len(data)] = data
            places.append(Place(place.offset, len(data)))
        return Parcel(pickled.getvalue(), tuple(places))

    def close(self) -> None:
        os.close(self.descriptor)

    def _grow(self, length: int) -> tuple[Place, mmap.mmap]:
        place = Place(self._size, length)
        self._size += -(-length // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        os.ftruncate(self.descriptor, self._size)
        return place, mmap.mmap(self.descriptor, length, offset=place.offset)


@functools.lru_cache(maxsize=256)
def block_at(descriptor: int, place: Place) -> np.ndarray:
    """A worker's view of a block."""
    mapping = mmap.mmap(descriptor, place.length or 1, offset=place.offset)
    return np.frombuffer(mapping, np.uint8, place.length)


def unpack(descriptor: int, parcel: Parcel) -> Any:
    return pickle.loads(parcel.pickled, buffers=[block_at(descriptor, x) for x in parcel.arrays])
