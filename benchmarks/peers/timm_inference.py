"""timm with published weights: its own loader and preprocessing, and channels last."""

import numpy as np
import safetensors.torch
import timm.data
import torch
from torch.utils.data import DataLoader


def _model(name: str) -> tuple[torch.nn.Module, object]:
    model = timm.create_model(name, pretrained=True).eval().to(memory_format=torch.channels_last)
    return model, timm.data.create_transform(**timm.data.resolve_model_data_config(model))


@torch.inference_mode()
def right(name: str, folder: str, precision: str) -> int:
    """How many of the images in folders named by synset it gets right."""
    model, transform = _model(name)
    indices = {synset: n for n, synset in enumerate(timm.data.ImageNetInfo().label_names())}
    images = timm.data.ImageDataset(folder, class_map=indices, transform=transform)
    with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
        return sum(
            (model(x.contiguous(memory_format=torch.channels_last)).argmax(1) == y).sum().item()
            for x, y in DataLoader(images, 8, num_workers=1)
        )


@torch.inference_mode()
def logits(name: str, path: str) -> list[list[float]]:
    """For the normalised images [n, size, size, 3] in an `.npy` file."""
    return _model(name)[0](torch.from_numpy(np.load(path)).permute(0, 3, 1, 2)).tolist()


def of_folder(name: str, folder: str) -> list[list[float]]:
    """The logits of timm's network of this name with the folder's weights, and of the folder."""
    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True)
    named = timm.create_model(name, num_classes=loaded.num_classes)
    named.load_state_dict(safetensors.torch.load_file(f"{folder}/model.safetensors"))
    images = torch.from_numpy(np.load(f"{folder}/input.npy")).permute(0, 3, 1, 2)
    return [model.eval()(images).flatten().tolist() for model in (named, loaded)]
