"""A run's row in TensorBoard's HParams table."""

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import summary_v2 as plugin

from pipeline.runtime import schema
from trainer.callbacks.callback import RunView
from trainer.config.settings import GROUPS
from trainer.tasks.task import Task

_FIRST = (
    "model",
    "optimizer",
    "learning_rate",
    "batch_size",
    "epochs",
)  # The table opens with five.
_TEXT = ("image_size", "test_size")  # A column must have one type, and these may be HEIGHTxWIDTH.


def summaries(run: RunView, task: Task) -> list[Summary]:
    """The table's columns, and then this run's values."""
    settings = {k: v for group in vars(run.settings).values() for k, v in vars(group).items()}
    settings |= {"epochs": round(run.plan.epoch(run.plan.steps), 2), "steps": run.plan.steps}
    settings["model"] = settings["model"] if isinstance(settings["model"], str) else "custom"
    values = {
        name: value if isinstance(value, int | float) and name not in _TEXT else str(value)
        for name, value in (dict.fromkeys(_FIRST) | schema.fixed(settings, *GROUPS)).items()
    }
    metrics = [plugin.Metric(f"validation/{name}") for name in task.scores[:1]]
    metrics += [plugin.Metric(f"result/{name}") for name in task.scores]
    return [
        plugin.hparams_config_pb(list(map(plugin.HParam, values)), metrics),
        plugin.hparams_pb(values, trial_id=run.settings.logging.model_dir),
    ]
