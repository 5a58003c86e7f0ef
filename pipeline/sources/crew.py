"""The workers of a run, as far as they share the work of indexing data in a bucket."""

from collections.abc import Callable
from dataclasses import dataclass

from pipeline.storage.store import Store


def _alone(data: bytes) -> list[bytes]:
    return [data]


@dataclass(frozen=True)
class Crew:
    """This is number `index` of `size`. All call `exchange` together, and get each one's bytes.

    `shelf` is a folder that outlasts their machines, and `writes` says who may put an index there.
    """

    index: int = 0
    size: int = 1
    exchange: Callable[[bytes], list[bytes]] = _alone
    shelf: Store | None = None
    writes: bool = False


ALONE = Crew()
