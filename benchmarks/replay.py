"""Runs our compiled training step under JAX's build of XLA, on a machine without TensorFlow."""

import gzip
import json
from typing import Any

import jax
import jax.extend.backend
import numpy as np

from benchmarks.timing import STEPS_A_WAIT, step_seconds


def step_times(path: str, seconds: float) -> list[float]:
    """`path` is from `benchmarks.ours.write_program`. JAX_ENABLE_X64 must be set."""
    with gzip.open(path, "rt") as file:
        program, random = json.load(file), np.random.default_rng(0)
    backend = jax.extend.backend.get_backend()
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    compiled = backend.compile_and_load(program["stablehlo"], backend.devices()[:1], options)
    arguments = [jax.device_put(_argument(random, *spec)) for spec in program["arguments"]]

    def steps() -> None:
        for _ in range(STEPS_A_WAIT):
            outputs = compiled.execute_sharded(arguments).disassemble_into_single_device_arrays()
            for place, (output,) in zip(program["updates"], outputs, strict=True):
                assert output.shape == arguments[place].shape
                arguments[place] = output
        jax.block_until_ready(outputs)

    times = step_seconds(steps, seconds)
    assert all(np.isfinite(argument).all() for argument in arguments), "The step diverged."
    return times


def _argument(random: np.random.Generator, shape: list[int], dtype: str, value: Any) -> np.ndarray:
    """Zeros would flatter the card, which draws less power over them."""
    if value is not None:
        return np.full(shape, value, dtype)
    if np.dtype(dtype).kind != "f":
        return random.integers(0, 256, shape).astype(dtype)
    return random.normal(0, 0.03, shape).astype(dtype)
