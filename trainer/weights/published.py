"""Reads timm's and torchvision's ResNets from safetensors files, as if they were checkpoints."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pipeline.errors import Failure, InputError
from pipeline.images import sizes
from pipeline.runtime import lazy, schema
from pipeline.sources import imagenet
from trainer.runs.checkpoint import Checkpoint
from trainer.tasks import known
from trainer.weights import timm_names

log = logging.getLogger(__name__)

huggingface_hub, errors = lazy.Module("huggingface_hub"), lazy.Module("huggingface_hub.errors")
ml_dtypes = lazy.Module("ml_dtypes")

SCHEME = "hf:"
WEIGHTS, CONFIG = "model.safetensors", "config.json"
SUPPORTED = "Only the ResNet, ResNet-D, SE-ResNet, ResNeXt and Wide ResNet of timm can be read."
# torchvision's, for a file that comes alone.
_USUAL_INPUT = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_ARCHITECTURE = r"(wide_|se)?resne(t|xt)\d+[cdst]?(_2|_\d+x\d+d)?"
# Those of timm's `model_args` that the tensors show, or that only training heeds.
_HARMLESS = frozenset(
    "layers channels cardinality base_width stem_width stem_type avg_down in_chans num_classes "
    "drop_rate drop_path_rate drop_block_rate zero_init_last".split()
)
_USUAL_ARGUMENTS = {
    "global_pool": "avg",
    "output_stride": 32,
    "act_layer": "relu",
    "block_args": {"attn_layer": "se"},
}


def download(source: str) -> Path:
    """The cached weights of `hf:OWNER/NAME[@REVISION]`, with its `config.json` beside them."""
    repository, _, revision = source.removeprefix(SCHEME).lstrip("/").partition("@")
    try:
        config = Path(
            huggingface_hub.hf_hub_download(repository, CONFIG, revision=revision or None)
        )
        _read_config(config)  # Before a download that could be of any size.
        # Naming the commit keeps the two files together, and a cached one needs no request.
        return Path(
            huggingface_hub.hf_hub_download(repository, WEIGHTS, revision=config.parent.name)
        )
    except errors.LocalEntryNotFoundError as error:
        raise Failure(f"{source} is not cached, and cannot be fetched: {error.__cause__}") from None
    except errors.EntryNotFoundError:
        raise InputError(f"{source} needs a {CONFIG} and a {WEIGHTS}. {SUPPORTED}") from None
    except errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError:
        raise InputError(
            f"Hugging Face has no model {source}, or it is private (set HF_TOKEN). "
            "Write it as hf:timm/resnet34.a1_in1k."
        ) from None
    except OSError as error:
        raise Failure(f"Cannot fetch {source}: {error}") from None


def read(path: Path) -> Checkpoint:
    """The network follows from the tensors, and the rest from a `config.json` beside them."""
    np.dtype(ml_dtypes.bfloat16)  # Importing it teaches NumPy the type.
    try:
        tensors = safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError, TypeError) as error:
        raise InputError(f"{path} is damaged, or is not a safetensors file: {error}.") from None
    try:
        arrays, pools = timm_names.to_ours(tensors)
    except KeyError as error:
        raise InputError(f"{path} has the unknown tensor {error}. {SUPPORTED}") from None
    if not {"stem/conv/kernel", "head/dense/bias"} <= set(arrays):
        raise InputError(f"{path} lacks conv1 or fc. {SUPPORTED}")
    if path.with_name(CONFIG).exists():
        config = _read_config(path.with_name(CONFIG))
    else:
        log.info("%s has no %s beside it, so torchvision's preprocessing is used.", path, CONFIG)
        config = {}
    try:
        first, count = (
            arrays.get("stem/conv1/kernel", arrays["stem/conv/kernel"]),
            len(arrays["head/dense/bias"]),
        )
        metadata = {
            "network": schema.plain(timm_names.network_of(arrays, pools)),
            "preprocessing": _preprocessing(config, first.shape[2]),
            **known.untrained(config.get("task", "classification"), _classes(config, count)),
            "white": 255.0,
        }
    except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
        raise InputError(f"{path} and its {CONFIG} do not describe a ResNet: {error}") from None
    return Checkpoint(metadata, {f"model/{name}": array for name, array in arrays.items()})


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    architecture = config.get("architecture") if isinstance(config, dict) else None
    # Variants such as resnetblur50 have the same tensors, but compute something else.
    if not re.fullmatch(_ARCHITECTURE, str(architecture)):
        raise InputError(f"The architecture in {path} is {architecture}. {SUPPORTED}")
    arguments = {"global_pool": config.get("global_pool", "avg")} | dict(
        config.get("model_args") or {}
    )
    for name, value in arguments.items():
        if name not in _HARMLESS and value != _USUAL_ARGUMENTS.get(name):
            raise InputError(
                f"{path} sets {name} to {value!r}, which cannot be obeyed. {SUPPORTED}"
            )
    return config


def _preprocessing(config: dict[str, Any], channels: int) -> dict[str, Any]:
    stated = _USUAL_INPUT | config.get("pretrained_cfg", {})
    if stated["interpolation"] not in ("bilinear", "bicubic"):
        raise ValueError(f"its interpolation is {stated['interpolation']}.")
    stretches = (stated.get("crop_mode"), stated["crop_pct"]) == ("squash", 1)
    if (
        not (stretches or stated.get("crop_mode", "center") == "center")
        or not 0 < stated["crop_pct"] <= 1
    ):
        raise ValueError("its crop is not a part of the middle.")
    if not len(stated["mean"]) == len(stated["std"]) == channels:
        raise ValueError(f"its mean and std do not fit {channels} channels.")
    return {
        "image_size": sizes.of(*map(int, stated["input_size"][-2:])),
        "channels": channels,
        "center_crop": 0.0 if stretches else stated["crop_pct"],
        "interpolation": stated["interpolation"],
        "pixel_range": config.get("pixel_range"),
        **{key: [round(255.0 * value, 6) for value in stated[key]] for key in ("mean", "std")},
    }


def _classes(config: dict[str, Any], count: int) -> list[str]:
    names = config.get("label_names") or (imagenet.words() if count == 1000 else range(count))
    if "label_names" in config and isinstance(names, dict):
        names = [names[str(index)] for index in range(count)]
    if len(names) != count:
        raise ValueError(f"it has {count} outputs, but {len(names)} label_names.")
    return list(map(str, names))
