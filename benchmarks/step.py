"""The training step beside Keras `fit` and timm, in images/s: python -m benchmarks.step"""

import statistics

from benchmarks import harness

ROUNDS, SECONDS = 2, 5.0
# Model, image size, batch and classes.
CASES = [
    ("resnet34", 224, 16, 1000),
    ("resnet34", 96, 64, 10),
    ("resnet34", 64, 64, 10),
    ("resnet34", 28, 128, 10),
    ("resnet20", 32, 128, 10),
]
CONTENDERS = {
    "Ours": (None, "benchmarks.ours:step_times"),
    "Keras fit": (None, "benchmarks.peers.keras_fit:step_times"),
    "timm": ("torch", "benchmarks.peers.timm_step:step_times"),
}


def measure(case: tuple[str, int, int, int]) -> list[object]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""
    model, size, batch, _ = case
    times: dict[str, list[float]] = {name: [] for name in CONTENDERS}
    if model == "resnet20":
        del times["timm"]  # timm has no CIFAR ResNets.
    for _ in range(ROUNDS):
        for name, found in times.items():
            found += harness.call(*CONTENDERS[name], *case, SECONDS)
    rates = {name: batch / statistics.median(found) for name, found in times.items()}
    ours = rates.pop("Ours")
    peers = [f"{rate:.1f} ({ours / rate:.2f}x)" for rate in rates.values()]
    return [model, size, batch, f"{ours:.1f}", *peers]


if __name__ == "__main__":
    harness.print_table(["Model", "px", "Batch", *CONTENDERS], map(measure, CASES))
