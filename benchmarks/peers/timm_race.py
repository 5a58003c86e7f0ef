"""The PyTorch side of the race: timm's ResNet-34 and its Muon, from class folders.

Every option is one that timm's `train.py` offers.
"""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import timm.data
import timm.optim
import torch
from timm.optim import muon
from torch.utils.data import DataLoader, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from benchmarks.timing import Length, step_seconds

TEST_SIZE = 96
_MEAN, _STD = (
    255 * torch.tensor(x)[:, None, None]
    for x in (timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD)
)


def train(folder: str, options: dict[str, Any]) -> float:
    """The top-1 on `val/`, or in a trial on a fifth of `train/` that it does not train on."""
    torch.manual_seed(options["seed"])
    training, scoring = _loaders(folder, options)
    model, step = _model_and_step(options)
    batches = itertools.chain.from_iterable(itertools.repeat(training))
    for share, (x, y) in zip(Length(options, len(training)).rates(), batches, strict=False):
        step(x, y, share * options["rate"])
    model.eval()
    with torch.inference_mode(), _autocast(options):
        right = sum((model(_normalized(x)).argmax(1) == y).sum().item() for x, y in scoring)
    return right / len(scoring.dataset)


def step_costs(options: dict[str, Any]) -> tuple[float, float]:
    """The seconds of the first step, and of a usual one."""
    size, batch = options["size"], options["batch"]
    x, y = torch.randint(256, (batch, 3, size, size), dtype=torch.uint8), torch.arange(batch) % 10
    began, step = time.perf_counter(), functools.partial(_model_and_step(options)[1], x, y, 0.001)
    step()
    return time.perf_counter() - began, statistics.median(step_seconds(step, 5))


def _model_and_step(options: dict[str, Any]) -> tuple[torch.nn.Module, Callable]:
    if options["precision"] == "float32":  # It would use bfloat16 on any processor.
        muon.zeropower_via_newtonschulz = functools.partial(
            muon.zeropower_via_newtonschulz, dtype=torch.float32
        )
    model = timm.create_model("resnet34", num_classes=10, zero_init_last=options["zero_init"])
    model = model.to(memory_format=torch.channels_last)
    optimizer = timm.optim.create_optimizer_v2(
        model, "muon", options["rate"], 0.05, options["momentum"], ns_steps=options["ns_steps"]
    )
    forward = torch.compile(model) if options.get("compile") else model

    def step(x: torch.Tensor, y: torch.Tensor, rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.zero_grad()
        with _autocast(options):
            logits = forward(_normalized(x))
            loss = torch.nn.functional.cross_entropy(logits, y, label_smoothing=0.1)
        loss.backward()
        optimizer.step()

    return model, step


def _autocast(options: dict[str, Any]) -> Any:
    return torch.autocast("cpu", torch.bfloat16, enabled=options["precision"] == "bfloat16")


def _normalized(x: torch.Tensor) -> torch.Tensor:
    """A batch at a time, as timm's prefetcher does it."""
    return (x.contiguous(memory_format=torch.channels_last) - _MEAN) / _STD


def _loaders(folder: str, options: dict[str, Any]) -> tuple[Any, Any]:
    crop = v2.RandomResizedCrop(options["size"], (options["crop_area"], 1))
    random = v2.Compose([crop, v2.RandomHorizontalFlip(), v2.PILToTensor()])
    central = v2.Compose(
        [v2.Resize(round(TEST_SIZE / 0.875)), v2.CenterCrop(TEST_SIZE), v2.PILToTensor()]
    )
    training = ImageFolder(f"{folder}/train", random)
    scoring = ImageFolder(f"{folder}/{'train' if 'seconds' in options else 'val'}", central)
    if "seconds" in options:
        training = Subset(training, [i for i in range(len(training)) if i % 5])
        scoring = Subset(scoring, range(0, len(scoring), 5))
    workers = {"num_workers": options["workers"], "persistent_workers": options["workers"] > 0}
    return (
        DataLoader(training, options["batch"], True, drop_last=True, **workers),
        DataLoader(scoring, 64, **workers),
    )
