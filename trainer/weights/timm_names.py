"""The names and shapes that timm and torchvision give a ResNet's tensors, in both directions."""

import re

import numpy as np

from trainer.config.networks import Network, Stage, Stem

_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
}
_LINEAR = {"weight": "kernel", "bias": "bias"}
_AXES = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}


def _layers(deep_stem: bool, average_shortcut: bool) -> dict[str, str]:
    """Theirs to ours. Those within a block lack its name."""
    inner = {
        "conv1.0": "conv1",
        "conv1.1": "norm1",
        "conv1.3": "conv2",
        "conv1.4": "norm2",
        "conv1.6": "conv",
    }
    stem = (inner if deep_stem else {"conv1": "conv"}) | {"bn1": "norm"}
    block = {
        f"{theirs}{n}": f"{ours}{n}"
        for theirs, ours in (("conv", "conv"), ("bn", "norm"))
        for n in "123"
    }
    for place, kind in enumerate(("conv", "norm"), average_shortcut):
        block[f"downsample.{place}"] = f"{kind}_shortcut"
    block |= {f"se.fc{n}": f"excitation/conv{n}" for n in "12"}
    outer = {theirs: f"stem/{ours}" for theirs, ours in stem.items()} | {"fc": "head/dense"}
    return outer | {f".{theirs}": f"/{ours}" for theirs, ours in block.items()}


def to_ours(tensors: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], bool]:
    """`layer1.0.bn1.weight` becomes `stage1_block1/norm1/gamma`. An unknown one is a KeyError.

    The second result says whether the shortcuts pool.
    """
    # PyTorch's wrappers for several GPUs and for compilation put their names first.
    tensors = {re.sub(r"^(module\.|_orig_mod\.)+", "", name): x for name, x in tensors.items()}
    pools = any(".downsample.2." in name for name in tensors)
    layers, arrays = _layers("conv1.0.weight" in tensors, pools), {}
    for name, tensor in tensors.items():
        if name.endswith("num_batches_tracked"):
            continue
        layer, _, weight = name.rpartition(".")
        inner = re.fullmatch(r"layer(\d)\.(\d{1,3})(\..*)", layer)
        own = layers.get(inner[3] if inner else layer, "")
        weight = (_NORM if "/norm" in own else _LINEAR).get(weight, "")
        if not (own and weight and tensor.ndim in _AXES):
            raise KeyError(name)
        block = f"stage{inner[1]}_block{int(inner[2]) + 1}" if inner else ""
        arrays[f"{block}{own}/{weight}"] = tensor.transpose(_AXES[tensor.ndim]).astype(
            np.float32, copy=False
        )
    return arrays, pools


def to_theirs(arrays: dict[str, np.ndarray], network: Network) -> dict[str, np.ndarray]:
    """The inverse of `to_ours`."""
    known = _layers(bool(network.stem and network.stem.inner), network.average_shortcut)
    layers = {ours: theirs for theirs, ours in known.items()}
    weights, tensors = {ours: theirs for x in (_NORM, _LINEAR) for theirs, ours in x.items()}, {}
    for name, array in arrays.items():
        layer, _, weight = name.rpartition("/")
        inner = re.fullmatch(r"stage(\d)_block(\d+)(/.*)", layer)
        own = f"layer{inner[1]}.{int(inner[2]) - 1}{layers[inner[3]]}" if inner else layers[layer]
        turned = array.transpose(np.argsort(_AXES[array.ndim]))
        tensors[f"{own}.{weights[weight]}"] = np.ascontiguousarray(turned, np.float32)
        if weight == "moving_mean":
            tensors[f"{own}.num_batches_tracked"] = np.zeros((), np.int64)
    return tensors


def network_of(arrays: dict[str, np.ndarray], average_shortcut: bool) -> Network:
    """The one that timm can build with weights of these names and shapes, or else KeyError."""
    narrows, stages = "stage1_block1/conv3/kernel" in arrays, []
    for number in range(1, 5):
        blocks = {name.split("/")[0] for name in arrays if name.startswith(f"stage{number}_")}
        outer = arrays[f"stage{number}_block1/conv{2 + narrows}/kernel"].shape[3]
        stages.append(Stage(len(blocks), outer // 4 if narrows else outer, 1 if number == 1 else 2))
    *_, each, middle = arrays["stage1_block1/conv2/kernel"].shape
    inner = tuple(arrays[x].shape[3] for n in "12" if (x := f"stem/conv{n}/kernel") in arrays)
    return Network(
        Stem(3 if inner else 7, arrays["stem/conv/kernel"].shape[3], inner=inner),
        tuple(stages),
        "bottleneck" if narrows else "basic",
        groups=middle // each,
        group_width=64 * each // stages[0].width,
        average_shortcut=average_shortcut,
        squeeze="stage1_block1/excitation/conv1/kernel" in arrays,
    )
