"""The training step beside a peer's, in images/s: python -m benchmarks.step timm|keras"""

import statistics
import sys

from benchmarks import harness
from pipeline.runtime import machine

ROUNDS, SECONDS = 2, 3.0
OURS = None, "benchmarks.ours:step_times"
PEERS = {
    "timm": ("torch", "benchmarks.peers.timm_step:step_times"),
    "keras": (None, "benchmarks.peers.keras_fit:step_times"),
}
# Model, image size, batch and classes.
CASES = {
    "timm": [
        (f"resnet{depth}", *rest)
        for depth in (18, 34, 50)
        for rest in ((64, 64, 10), (96, 64, 10), (224, 16, 1000))
    ],
    "keras": [
        ("keras:EfficientNetV2B0", 96, 32, 10),
        ("keras:ResNet50", 96, 32, 10),
        ("benchmarks.peers.keras_fit:convnet", 28, 128, 10),
        ("resnet20", 32, 128, 10),
    ],
}


def measure(peer: str, case: tuple[str, int, int, int], precision: str) -> list[str]:
    """The contenders take turns, so that a slow spell of the machine falls on both."""
    times: list[list[float]] = [[], []]
    for _ in range(ROUNDS):
        for found, contender in zip(times, (OURS, PEERS[peer]), strict=True):
            found += harness.call(*contender, *case, SECONDS, precision, **harness.AT_THEIR_BEST)
    ours, theirs = (case[2] / statistics.median(found) for found in times)
    print(*case, precision, ours, theirs, file=sys.stderr, flush=True)
    return [f"{ours:,.1f}", f"{theirs:,.1f} ({ours / theirs:.2f}x)"]


def main(peer: str) -> None:
    precisions = ["float32", *["bfloat16"] * machine.has_bfloat16()]
    rows = (
        [*x[:3], *(cell for p in precisions for cell in measure(peer, x, p))] for x in CASES[peer]
    )
    harness.print_table(
        ["Model", "px", "Batch", *(f"{who}, {p}" for p in precisions for who in ("Ours", peer))],
        rows,
    )


if __name__ == "__main__":
    main(sys.argv[1])
