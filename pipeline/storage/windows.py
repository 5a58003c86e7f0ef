"""Small reads from a file that is being indexed, on a disk or in a bucket."""

import os
from collections.abc import Callable, Iterator
from typing import Self

from pipeline.errors import InputError

Read = Callable[[int, int], bytes]  # From an offset, so many bytes.


class Window:
    """It serves them from the two blocks that were read last. It is a context.

    A block begins a little before what was asked for, so that one read gets the end of an image
    together with the header and the start of the next. `wants_sums` says that each image should be
    read whole, for its checksum.
    """

    BLOCK, BEHIND = 8192, 1536

    def __init__(self, path: str, size: int, read: Read, wants_sums: bool = False) -> None:
        self.path, self.size, self.wants_sums, self._read = path, size, wants_sums, read
        self._blocks = [(0, b""), (0, b"")]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        pass

    def read(self, offset: int, length: int) -> bytes:
        for start, block in self._blocks:
            if start <= offset and offset + length <= start + len(block):
                return block[offset - start : offset - start + length]
        start = max(offset - self.BEHIND, 0)
        block = self._read(start, max(offset - start + length, self.BLOCK))
        self._blocks = [(start, block), self._blocks[0]]
        return block[offset - start : offset - start + length]

    def damaged(self, offset: int) -> InputError:
        """For a shard or an archive: what came after the damage cannot even be named."""
        return InputError(f"{self.path} is damaged or cut short at byte {offset:,}. Copy it again.")


class FileWindow(Window):
    def __init__(self, path: str, wants_sums: bool = False) -> None:
        self._descriptor = descriptor = os.open(path, os.O_RDONLY)
        size = os.fstat(descriptor).st_size
        super().__init__(path, size, lambda at, count: os.pread(descriptor, count, at), wants_sums)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        os.close(self._descriptor)


class Sweep(Window):
    """For a reader that moves forward through `pieces`, which begin at `start`.

    In a bucket, a request for each image would take longer than all the bytes. On leaving, it runs
    `pieces` to its end, which may raise that they were wrong.
    """

    LOOK_BACK, MOST_HELD = 2**20, 2**26

    def __init__(
        self, path: str, size: int, read: Read, pieces: Iterator[bytes], start: int
    ) -> None:
        super().__init__(path, size, read, wants_sums=True)
        self._pieces, self._start, self._held, self._last = pieces, start, b"", start

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, InputError):  # Damage may have come on the way.
            for _ in self._pieces:
                pass

    def read(self, offset: int, length: int) -> bytes:
        if offset + length > self._start + len(self._held):
            first = max(min(offset, self._last) - self.LOOK_BACK, offset - self.MOST_HELD)
            self._hold(first, offset + length)
        self._last, at = offset, offset - self._start
        return self._held[at : at + length] if at >= 0 else super().read(offset, length)

    def _hold(self, first: int, stop: int) -> None:
        end, parts = self._start + len(self._held), [self._held[max(first - self._start, 0) :]]
        while end < stop and (piece := next(self._pieces, b"")):
            parts.append(piece[max(first - end, 0) :])
            end += len(piece)
        self._held = b"".join(parts)
        self._start = end - len(self._held)
