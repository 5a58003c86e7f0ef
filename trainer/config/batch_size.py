"""The global batch: one that suits the replicas, and whether a given one divides among them."""

from pipeline.errors import InputError
from pipeline.runtime.schema import Values

# Goyal et al. (2017) kept ImageNet's accuracy up to this batch, which has 156 steps an epoch,
# with 32 images for each GPU and 5 epochs of warm-up.
LARGEST, FEWEST_STEPS_AN_EPOCH, ENOUGH_EACH, WARMUP_EPOCHS = 8192, 150, 32, 5
BUSY_EACH = 128  # Assumed to keep a GPU busy.
FEWEST_STEPS = 500


def suited(values: Values, base: int, replicas: int, examples: int) -> int:
    """`base`, or more if that leaves each replica little and the run has steps to spare."""
    unit = _unit(replicas, values["accumulation_steps"], values["mixup"] or values["cutmix"])
    samples = values["epochs"] * examples
    for each in (n for n in (BUSY_EACH, 64, ENOUGH_EACH, 16, 8) if n * replicas > base >= n):
        batch = each * replicas
        has_steps = examples >= FEWEST_STEPS_AN_EPOCH * batch or (
            each <= ENOUGH_EACH and samples >= FEWEST_STEPS * batch
        )
        if batch <= LARGEST and has_steps:
            return _nearest(batch, unit)
    return _nearest(base, unit)


def divides(batch_size: int, replicas: int, passes: int, pairs: bool) -> bool:
    return batch_size % _unit(replicas, passes, pairs) == 0


def check(batch_size: int, replicas: int, passes: int, pairs: bool, begun: bool = False) -> None:
    """Every replica must get the same number of images in every pass."""
    if divides(batch_size, replicas, passes, pairs):
        return
    unit = _unit(replicas, passes, pairs)
    parts = f"{replicas} replicas" + (f" x {passes} accumulation steps" if passes > 1 else "")
    parts += ", in the pairs that mixup and CutMix need" if pairs else ""
    fix = f"The nearest that does is --batch_size={_nearest(batch_size, unit)}."
    if begun:
        fits = max(n for n in range(1, replicas + 1) if divides(batch_size, n, 1, pairs))
        fix = f"A run keeps its batch, so go on with {fits} replicas and --accumulation_steps=1."
    raise InputError(f"A batch of {batch_size} does not divide among {parts}. {fix}")


def _unit(replicas: int, passes: int, pairs: bool) -> int:
    return replicas * passes * (2 if pairs else 1)


def _nearest(batch_size: int, unit: int) -> int:
    return max((batch_size + unit // 2) // unit, 1) * unit
