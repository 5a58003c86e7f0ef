"""The same stock Keras model under our step and under `fit`: python -m benchmarks.stock"""

import statistics
import sys

from benchmarks import harness

SECONDS, PRECISIONS = 4.0, ("float32", "bfloat16")
CONTENDERS = "benchmarks.ours:step_times", "benchmarks.peers.keras_fit:step_times"
# Model, image size, batch and classes.
CASES = [
    ("benchmarks.peers.keras_fit:convnet", 28, 128, 10),
    ("keras:ResNet50", 96, 32, 10),
    ("keras:EfficientNetV2B0", 96, 32, 10),
]


def measure(case: tuple[str, int, int, int], precision: str) -> list[str]:
    """In images a second. Keras gets oneDNN too, which on some processors is not its default."""
    times = (
        harness.call(None, x, *case, SECONDS, precision, TF_ENABLE_ONEDNN_OPTS="1")
        for x in CONTENDERS
    )
    ours, theirs = (case[2] / statistics.median(found) for found in times)
    print(*case, precision, ours, theirs, file=sys.stderr, flush=True)
    return [f"{ours:,.1f}", f"{theirs:,.1f} ({ours / theirs:.2f}x)"]


if __name__ == "__main__":
    header = [f"{who}, {precision}" for precision in PRECISIONS for who in ("Ours", "Keras")]
    rows = ([*x[:3], *(cell for p in PRECISIONS for cell in measure(x, p))] for x in CASES)
    harness.print_table(["Model", "px", "Batch", *header], rows)
