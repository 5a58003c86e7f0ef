"""What the devices of all workers have in common."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.errors import Failure

_BY_AGE = ("float32", "float16", "bfloat16")


class Hardware(NamedTuple):
    """Some devices, and the best precision that all of them support."""

    replicas: int = 1
    on_gpu: bool = False
    precision: str = "float32"
    workers: int = 1

    def __str__(self) -> str:
        return f"{self.replicas} x {'GPU' if self.on_gpu else 'CPU'}"


def together(workers: Sequence[Hardware]) -> Hardware:
    """Devices of different ages train in the precision of the oldest."""
    chief = workers[0]
    for number, own in enumerate(workers):
        if (own.replicas, own.on_gpu) != (chief.replicas, chief.on_gpu):
            raise Failure(
                f"Every worker needs the same number of devices, but the chief has {chief} and "
                f"worker {number} has {own}. Check that node's cards with nvidia-smi."
            )
    precision = min((own.precision for own in workers), key=_BY_AGE.index)
    return Hardware(chief.replicas * len(workers), chief.on_gpu, precision, len(workers))
