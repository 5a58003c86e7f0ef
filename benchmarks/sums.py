"""Whether gradients that are summed in 16 bits cost accuracy: python -m benchmarks.sums MNIST"""

import sys

from benchmarks import harness

FLAGS = [
    "--model=resnet20",
    "--epochs=1",
    "--image_size=16",
    "--batch_size=128",
    "--cpu_replicas=2",
]
FLAGS += ["--defaults=fast", "--shallow_until=0", "--start_size=1", "--histogram_freq=0"]
FLAGS += ["--precision=float32"]
SEEDS = range(3)

if __name__ == "__main__":
    rows = []
    for kind in ("float32", "bfloat16"):
        flags = [*FLAGS, f"--data={sys.argv[1]}", f"--reduce_precision={kind}"]
        runs = [harness.train(*flags, f"--seed={seed}", workers=2) for seed in SEEDS]
        rows.append([kind, *(f"{run['top1']:.2%}, {run['loss']:.4f}" for run in runs)])
    harness.print_table(["Top-1 and loss, with sums in", *(f"Seed {n}" for n in SEEDS)], rows)
