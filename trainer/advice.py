"""What to tell the user when a run cannot go on. The tests follow each piece of advice."""

import shlex
from typing import Any

from pipeline import schema
from trainer.config import Config

# What may change, in the same folder, after a run has diverged.
STEADYING = ("learning_rate", "warmup", "clip_norm")


def after_divergence(config: Config) -> str:
    rate = f"--learning_rate={(config.learning_rate or 0) / 10:.3g}"
    return (
        f"To start again more gently, add: {shlex.join([rate, _next_folder(config)])}. In the same "
        "--model_dir, a lower rate or a --clip_norm goes on from the last good checkpoint, if any."
    )


def refusal(folder: str, before: Config, now: Config, ignored: tuple[str, ...]) -> str | None:
    """Why the run that has the settings `before` cannot go on with `now`. None if it can."""
    wanted: dict[str, Any] = {k: v for k, v in schema.fixed(now).items() if k not in ignored}
    if not (changes := schema.differences(schema.plain(before), wanted)):
        return None
    problem = f"{folder} holds a run with another recipe: {'; '.join(changes)}."
    unit = "steps" if now.steps else "epochs"
    old, new = getattr(before, unit), getattr(now, unit)
    if not (old and new > old):
        return (
            f"{problem} Pass the earlier settings to go on, or another --model_dir for a new run."
        )
    further = [f"--weights={folder}", f"--{unit}={new - old:.10g}", _next_folder(now)]
    further += [f"--data={now.data}"] if now.data else []
    further += [f"--task={now.task}"] if now.task else []
    further += [f"--target_columns={','.join(now.target_columns)}"] if now.target_columns else []
    return (
        f"{problem} A run's length sets its schedule, so it cannot grow. Pass another --model_dir "
        "to train the longer run from the start, or fine-tune this one further with: "
        f"python -m trainer.main {shlex.join(further)}"
    )


def _next_folder(config: Config) -> str:
    return f"--model_dir={config.model_dir}-2"
