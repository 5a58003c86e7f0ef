"""timm's ResNets under PyTorch's SGD."""

import numpy as np
import timm
import torch

from benchmarks.timing import step_seconds


def _step(
    model: torch.nn.Module,
    optimizer: torch.optim.SGD,
    x: torch.Tensor,
    y: torch.Tensor,
    precision: str = "float32",
) -> float:
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        loss = torch.nn.functional.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss.item()


def step_times(
    name: str, size: int, batch: int, classes: int, seconds: float, precision: str
) -> list[float]:
    """Channels last and the fused optimizer, which are PyTorch's quickest on a CPU."""
    model = timm.create_model(name, num_classes=classes).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, weight_decay=1e-4, fused=True)
    x, y = torch.randn(batch, size, size, 3).permute(0, 3, 1, 2), torch.arange(batch) % classes
    return step_seconds(lambda: _step(model, optimizer, x, y, precision), seconds)


def names(name: str) -> list[str]:
    return list(timm.create_model(name).state_dict())


def losses(
    path: str, rates: list[float], weight_decay: float, theirs: dict[str, str]
) -> list[float]:
    """ResNet-34 in float64, from the weights and on the batches in an `.npz` file.

    `theirs` has timm's name for each of our weights.
    """
    arrays = dict(np.load(path))
    images, labels = arrays.pop("images"), arrays.pop("labels")
    model = timm.create_model("resnet34", num_classes=len(arrays["head/dense/bias"])).double()
    state = {}
    for name, array in arrays.items():
        axes = {1: (0,), 2: (1, 0), 4: (3, 2, 0, 1)}[array.ndim]
        state[theirs[name]] = torch.from_numpy(array.transpose(axes))
    model.load_state_dict(state)
    optimizer = torch.optim.SGD(model.parameters(), 0.0, 0.9, weight_decay=weight_decay)
    found = []
    for rate, x, y in zip(rates, torch.from_numpy(images), torch.from_numpy(labels), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        found.append(_step(model, optimizer, x.permute(0, 3, 1, 2).double(), y.long()))
    return found


@torch.inference_mode()
def predict(name: str, path: str) -> list[int]:
    """The class that published weights give each uint8 image in an `.npy` file."""
    model = timm.create_model(name, pretrained=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    batches = ((x / 255 - mean) / std for x in torch.from_numpy(np.load(path)).split(16))
    return torch.cat([model(x.permute(0, 3, 1, 2)).argmax(1) for x in batches]).tolist()
