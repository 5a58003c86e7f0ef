"""Reads timm's and torchvision's ResNets from safetensors files, as if they were checkpoints."""

import json
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from pipeline.errors import Failure, InputError
from pipeline.runtime import lazy, schema
from pipeline.sources import imagenet
from trainer.config.networks import Network, Stage
from trainer.runs.checkpoint import Checkpoint

log = logging.getLogger(__name__)

huggingface_hub, errors = lazy.Module("huggingface_hub"), lazy.Module("huggingface_hub.errors")
ml_dtypes = lazy.Module("ml_dtypes")

SCHEME = "hf:"
WEIGHTS, CONFIG = "model.safetensors", "config.json"
SUPPORTED = "Only the standard ResNets of timm and torchvision, such as resnet34, can be read."
# torchvision's, for a file that comes alone.
_USUAL_INPUT = {
    "input_size": [3, 224, 224],
    "crop_pct": 0.875,
    "interpolation": "bilinear",
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
}
_OUTER_LAYERS = {"conv1": "stem/conv", "bn1": "stem/norm", "fc": "head/dense"}
_SHORTCUT_LAYERS = {"downsample.0": "conv_shortcut", "downsample.1": "norm_shortcut"}
_NORM_WEIGHTS = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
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
    except (errors.HFValidationError, errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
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
    arrays = {}
    for name, tensor in tensors.items():
        if name.endswith("num_batches_tracked"):
            continue
        if not (ours := our_name(name)) or tensor.ndim not in (1, 2, 4):
            raise InputError(f"{path} has the unknown tensor {name!r}. {SUPPORTED}")
        axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}[tensor.ndim]
        arrays[f"model/{ours}"] = tensor.transpose(axes).astype(np.float32, copy=False)
    if not {"model/stem/conv/kernel", "model/head/dense/bias"} <= set(arrays):
        raise InputError(f"{path} lacks conv1 or fc. {SUPPORTED}")
    if path.with_name(CONFIG).exists():
        config = _read_config(path.with_name(CONFIG))
    else:
        log.info("%s has no %s beside it, so torchvision's preprocessing is used.", path, CONFIG)
        config = {}
    try:
        metadata = {
            "network": schema.plain(_network(arrays)),
            "preprocessing": _preprocessing(config, arrays["model/stem/conv/kernel"].shape[2]),
            "classes": _classes(config, len(arrays["model/head/dense/bias"])),
            "white": 255.0,
        }
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} and its {CONFIG} do not describe a ResNet: {error}") from None
    return Checkpoint(metadata, arrays)


def our_name(name: str) -> str | None:
    """`layer1.0.bn1.weight` is `stage1_block1/norm1/gamma`."""
    # PyTorch's wrappers for several GPUs and for compilation put their names first.
    layer, _, weight = re.sub(r"^(module\.|_orig_mod\.)+", "", name).rpartition(".")
    if inner := re.fullmatch(r"layer(\d)\.(\d{1,3})\.(conv[123]|bn[123]|downsample\.[01])", layer):
        part = _SHORTCUT_LAYERS.get(inner[3]) or inner[3].replace("bn", "norm")
        layer = f"stage{inner[1]}_block{int(inner[2]) + 1}/{part}"
    elif not (layer := _OUTER_LAYERS.get(layer, "")):
        return None
    names = _NORM_WEIGHTS if "/norm" in layer else {"weight": "kernel", "bias": "bias"}
    return f"{layer}/{names[weight]}" if weight in names else None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}.") from None
    architecture = config.get("architecture") if isinstance(config, dict) else None
    # Variants such as resnetblur50 have the same tensors, but compute something else.
    if not re.fullmatch(r"resnet\d+", str(architecture)):
        raise InputError(f"The architecture in {path} is {architecture}. {SUPPORTED}")
    return config


def _network(arrays: dict[str, np.ndarray]) -> Network:
    stages = []
    for number in range(1, 5):
        blocks = {name.split("/")[1] for name in arrays if name.startswith(f"model/stage{number}_")}
        width = arrays[f"model/stage{number}_block1/conv1/kernel"].shape[3]
        stages.append(Stage(len(blocks), width, 1 if number == 1 else 2))
    narrows = "model/stage1_block1/conv3/kernel" in arrays
    return Network(stages=tuple(stages), block="bottleneck" if narrows else "basic")


def _preprocessing(config: dict[str, Any], channels: int) -> dict[str, Any]:
    stated = _USUAL_INPUT | config.get("pretrained_cfg", {})
    if stated["interpolation"] not in ("bilinear", "bicubic"):
        raise ValueError(f"its interpolation is {stated['interpolation']}.")
    if stated.get("crop_mode", "center") != "center" or not 0 < stated["crop_pct"] <= 1:
        raise ValueError("its crop is not a part of the middle.")
    if channels not in (1, 3) or not len(stated["mean"]) == len(stated["std"]) == channels:
        raise ValueError(f"its mean and std do not fit {channels} channels.")
    return {
        "image_size": int(stated["input_size"][-1]),
        "channels": channels,
        "center_crop": stated["crop_pct"],
        "interpolation": stated["interpolation"],
        **{key: [round(255.0 * value, 6) for value in stated[key]] for key in ("mean", "std")},
    }


def _classes(config: dict[str, Any], count: int) -> list[str]:
    names = config.get("label_names") or (imagenet.words() if count == 1000 else range(count))
    if "label_names" in config and isinstance(names, dict):
        names = [names[str(index)] for index in range(count)]
    if len(names) != count:
        raise ValueError(f"it has {count} outputs, but {len(names)} label_names.")
    return list(map(str, names))
