"""What to tell the user when a run cannot go on. The tests follow each piece of advice."""

import math
import shlex

from pipeline.errors import Diverged, InputError
from pipeline.runtime import schema
from trainer.config.settings import GROUPS, Settings

# What may change, in the same folder, after a run has diverged.
_STEADYING = ("learning_rate", "warmup", "clip_norm")


def require_finite(settings: Settings, step: int, *values: float) -> None:
    if all(map(math.isfinite, values)):
        return
    flags = [f"--learning_rate={settings.schedule.learning_rate / 10:.3g}", _next_folder(settings)]
    raise Diverged(
        f"The loss is no longer finite at step {step:,}. To start again more gently, add: "
        f"{shlex.join(flags)}. In the same --model_dir, a lower rate or a --clip_norm goes on from "
        "the last good checkpoint, if any."
    )


def refuse_changes(before: Settings, now: Settings, has_diverged: bool) -> None:
    """Raises unless the run that began with the settings `before` can go on with `now`."""
    earlier, wanted = before.plain(), now.plain()
    fixed = schema.fixed(wanted, *GROUPS)
    fixed = {k: v for k, v in fixed.items() if not (has_diverged and k in _STEADYING)}
    if not (changes := schema.differences(earlier, fixed)):
        return
    folder, data = now.logging.model_dir, now.data
    problem = f"{folder} holds a run with another recipe: {'; '.join(changes)}."
    unit = "steps" if now.schedule.steps else "epochs"
    if not (earlier[unit] and wanted[unit] > earlier[unit]):
        raise InputError(
            f"{problem} Pass the earlier settings to go on, or another --model_dir for a new run."
        )
    further = {"weights": folder, unit: f"{wanted[unit] - earlier[unit]:.10g}", "data": data.data}
    further |= {"task": data.task, "target_columns": ",".join(data.target_columns)}
    further |= {x: wanted[x] for x in ("validation_data", "labels", "label_pattern", "group_by")}
    flags = [f"--{name}={value}" for name, value in further.items() if value]
    raise InputError(
        f"{problem} A run's length sets its schedule, so it cannot grow. Pass another --model_dir "
        "to train the longer run from the start, or fine-tune this one further with: "
        f"python -m trainer.main {shlex.join([*flags, _next_folder(now)])}"
    )


def _next_folder(settings: Settings) -> str:
    return f"--model_dir={settings.logging.model_dir}-2"
