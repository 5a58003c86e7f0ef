"""A run's row in TensorBoard's HParams table."""

from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2, summary_v2

from pipeline.runtime import schema
from pipeline.storage import cache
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
_TYPES = {str: "DATA_TYPE_STRING", bool: "DATA_TYPE_BOOL"}


def summaries(run: RunView, task: Task) -> list[Summary]:
    """The table's columns, and then this run's values."""
    settings = {k: v for group in vars(run.settings).values() for k, v in vars(group).items()}
    settings |= {"epochs": round(run.plan.epoch(run.plan.steps), 2), "steps": run.plan.steps}
    settings["model"] = settings["model"] if isinstance(settings["model"], str) else "custom"
    values = {
        name: value
        if isinstance(value, int | float) and name not in _TEXT
        else ascii(value).strip("'")
        for name, value in schema.fixed(settings, *GROUPS).items()
    }
    columns = api_pb2.Experiment(
        hparam_infos=[
            {
                "name": name,
                "type": _TYPES.get(type(value), "DATA_TYPE_FLOAT64"),
                "differs": name in _FIRST,
            }
            for name, value in values.items()
        ],
        metric_infos=[
            {"name": {"tag": tag}}
            for tag in (f"validation/{task.scores[0]}", *(f"result/{x}" for x in task.scores))
        ],
    )
    about = metadata.create_summary_metadata(plugin_data_pb2.HParamsPluginData(experiment=columns))
    # Runs with the same id would be averaged into one row, and the cell shows only its start.
    folder = run.settings.logging.model_dir
    own = summary_v2.hparams_pb(values, f"{folder.rpartition('/')[2]} ({cache.digest(folder)[:4]})")
    (table := Summary()).value.add(
        tag=metadata.EXPERIMENT_TAG, metadata=about, tensor=own.value[0].tensor
    )
    return [table, own]
