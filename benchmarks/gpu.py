"""ResNet-34's images/s on one GPU, in bfloat16, beside timm.

python -m benchmarks.gpu --data=IMAGENET_FOLDERS    where TensorFlow is installed
python -m benchmarks.gpu --write=programs           on any machine with TensorFlow, and then
python -m benchmarks.gpu --replay=programs          where there are only JAX, PyTorch and timm
"""

import argparse
import importlib.util
import statistics
from pathlib import Path

from benchmarks import harness
from benchmarks.timing import STEPS_A_WAIT

FLOP_AT_224 = 22e9  # Forward and backward, for one image.
PEAK_TFLOPS = {"H100 80GB HBM3": 989, "H200": 989, "A100": 312}  # Dense bfloat16.
PEER = "benchmarks.peers.timm_gpu"


def main(flags: argparse.Namespace) -> None:
    def rate(times: list[float]) -> float:
        return flags.batch * STEPS_A_WAIT * len(times) / sum(times)

    def ours(size: int, optimizer: str) -> float:
        if not flags.replay:
            return rate(
                harness.call(
                    None,
                    "benchmarks.ours:gpu_step_times",
                    size,
                    flags.batch,
                    optimizer,
                    flags.seconds,
                )
            )
        path = _program(flags.replay, size, optimizer, flags.batch)
        return rate(
            harness.call(
                _home("jax"),
                "benchmarks.replay:step_times",
                path,
                flags.seconds,
                JAX_ENABLE_X64="1",
            )
        )

    card, rows = harness.call(_home("timm"), f"{PEER}:card"), []
    peak = flags.peak or next((v for name, v in PEAK_TFLOPS.items() if name in card), None)
    for size in flags.sizes:
        sgd, muon = ours(size, "sgd"), ours(size, "muon")
        timm = rate(
            harness.call(_home("timm"), f"{PEER}:step_times", size, flags.batch, flags.seconds)
        )
        share = (
            f"{sgd * FLOP_AT_224 * (size / 224) ** 2 / peak / 1e12:.0%}" if peak else "pass --peak"
        )
        rows.append(
            [size, f"{sgd:,.0f}", share, f"{muon:,.0f}", f"{timm:,.0f} ({sgd / timm:.2f}x)"]
        )
    print(
        f"{card}, batch {flags.batch}" + (", our program under JAX's XLA" if flags.replay else "")
    )
    harness.print_table(["px", "Our step", "Of the peak", "With Muon", "timm's step"], rows)
    if flags.data:
        size, data = flags.sizes[-1], str(flags.data.absolute())
        seconds = 12 * flags.seconds  # Or the batches read during compilation would count.
        times = harness.call(_home("timm"), f"{PEER}:loop_times", data, size, flags.batch, seconds)
        run = harness.train(
            "--config=imagenet",
            "--strategy=one_device",
            "--precision=bfloat16",
            "--eval_freq=0",
            f"--data={data}",
            f"--image_size={size}",
            f"--batch_size={flags.batch}",
            f"--steps={(len(times) + 2) * STEPS_A_WAIT}",
            f"--log_steps={STEPS_A_WAIT}",
        )
        loop = statistics.harmonic_mean(line["images_per_second"] for line in run["lines"][2:])
        print(f"From JPEGs at {size} px: {loop:,.0f} images/s, and timm {rate(times):,.0f}.")


def write(flags: argparse.Namespace) -> None:
    flags.write.mkdir(parents=True, exist_ok=True)
    for size in flags.sizes:
        for optimizer in ("sgd", "muon"):
            path = _program(flags.write, size, optimizer, flags.batch)
            harness.call(None, "benchmarks.ours:write_program", size, flags.batch, optimizer, path)


def _program(folder: Path, size: int, optimizer: str, batch: int) -> str:
    return str(folder.absolute() / f"{size}px-batch{batch}-{optimizer}.json.gz")


def _home(package: str) -> str | None:
    """This environment if it has the package, since a GPU machine may be unable to install."""
    return None if importlib.util.find_spec(package) else {"timm": "torch", "jax": "jax"}[package]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    for name in ("--write", "--replay", "--data"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--sizes", type=int, nargs="+", default=[112, 160, 224])
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--peak", type=float, help="the card's dense bfloat16 TFLOP/s")
    given = parser.parse_args()
    (write if given.write else main)(given)
