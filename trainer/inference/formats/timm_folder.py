"""A folder that timm loads: `model.safetensors` and `config.json`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pipeline.errors import InputError
from trainer.config.networks import Network, Stem
from trainer.weights import published, timm_names
from trainer.weights.trained import TrainedModel

_HEAD = "head/dense"


def write(trained: TrainedModel, path: Path, described: dict) -> None:
    network, own, task, arrays = (
        trained.network,
        trained.preprocessing,
        trained.task,
        dict(trained.arrays),
    )
    if not (isinstance(network, Network) and (arguments := _arguments(network))):
        raise InputError("timm has no such network: see docs/models.md. Choose another --format.")
    if not task.classes:  # So that it gives values in the targets' own units.
        zero, one = (
            np.array(task.prediction(np.full(task.outputs, n), 0)["values"]) for n in (0, 1)
        )
        arrays[f"{_HEAD}/kernel"] = arrays[f"{_HEAD}/kernel"] * (one - zero)
        arrays[f"{_HEAD}/bias"] = arrays[f"{_HEAD}/bias"] * (one - zero) + zero
    mean, std = ((np.broadcast_to(x, own.channels) / 255).tolist() for x in (own.mean, own.std))
    config = {
        "architecture": "resnet18" if network.block == "basic" else "resnet50",
        "num_classes": task.outputs,
        "global_pool": "avg",
        "model_args": arguments | {"in_chans": own.channels},
        **({"label_names": list(task.classes)} if task.classes else {}),
        "task": task.name,
        "pixel_range": list(own.pixel_range) or None,
        "pretrained_cfg": {
            "input_size": [own.channels, *own.shape[:2]],
            "interpolation": own.interpolation,
            "crop_pct": own.center_crop or 1.0,
            "crop_mode": "center" if own.center_crop else "squash",
            "mean": mean,
            "std": std,
            "num_classes": task.outputs,
            # timm would adapt the first layer that this names, as if it were for three channels.
            "first_conv": None
            if own.channels != 3
            else "conv1.0"
            if "stem_type" in arguments
            else "conv1",
            "classifier": "fc",
        },
    }
    safetensors.numpy.save_file(timm_names.to_theirs(arrays, network), path / published.WEIGHTS)
    (path / published.CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _arguments(network: Network) -> dict[str, Any]:
    """With which timm's class ResNet is this network. They are empty if there are none."""
    inner = network.stem.inner if network.stem else ()
    deep = {"stem_type": "deep", "stem_width": inner[0]} if inner else {}
    stem = Stem(3, 2 * inner[0], inner=inner[:1] * 2) if inner else Stem()
    usual = replace(
        network,
        stem=stem,
        kernel=3,
        shortcut="project",
        normalize=True,
        relu_after_sum=True,
        head="pool",
    )
    if network != usual or [stage.stride for stage in network.stages] != [1, 2, 2, 2]:
        return {}
    return {
        "layers": [stage.blocks for stage in network.stages],
        "channels": [stage.width for stage in network.stages],
        "cardinality": network.groups,
        "base_width": network.group_width,
        "avg_down": network.average_shortcut,
        **deep,
        **({"block_args": {"attn_layer": "se"}} if network.squeeze else {}),
    }
