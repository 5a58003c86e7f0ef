"""Opens `--weights`: a run folder, a checkpoint or published weights, wherever they lie."""

import logging
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.sizes import Size
from pipeline.runtime import lazy, machine
from pipeline.runtime.schema import optional, parsed_by
from pipeline.storage import cache, delivery, staging, store
from pipeline.storage.cache import CacheSettings
from trainer.config import recipes
from trainer.config.networks import KerasNetwork, check_size, find
from trainer.runs import checkpoint
from trainer.runs.checkpoint import Checkpoint, Checkpoints
from trainer.runs.folder import is_record
from trainer.weights import published
from trainer.weights.trained import TrainedModel

log = logging.getLogger(__name__)

keras_file = lazy.Module("trainer.weights.keras_file")

FORMS = "a run folder, a checkpoint, a .safetensors or .keras file, or hf:OWNER/NAME"


@dataclass(frozen=True, kw_only=True)
class WeightsSettings(CacheSettings):
    """The model, and how images are fitted to it."""

    weights: str = optional("", f"The model: {FORMS}.")
    model: str = optional("", "MODULE:FUNCTION, which makes the network if that has custom layers.")
    image_size: Size = parsed_by(
        sizes.parse,
        optional(0, "Side of the square that it sees, or HEIGHTxWIDTH. By default its own."),
    )
    center_crop: float = optional(
        -1.0,
        "Share of the short side that is kept; 0 stretches the whole image. By default its own.",
        at_least=0,
        at_most=1,
    )
    pixel_range: tuple[float, ...] = optional(
        (), "LOW,HIGH: black and white in image files that are not of 8 bits. By default its own."
    )


def locate(source: str) -> str:
    """`--weights` in a form that means the same from any working folder."""
    return source if source.startswith(published.SCHEME) else store.locate(source)


def open_weights(settings: WeightsSettings) -> TrainedModel:
    """The model that a command's flags name, with their changes to its preprocessing."""
    if not settings.weights:
        raise InputError(f"No model was given. Pass --weights with {FORMS}.")
    trained = load(settings.weights, settings)
    if settings.model:
        network = find(recipes.load_model(settings.model))
        if not (isinstance(network, KerasNetwork) and isinstance(trained.network, KerasNetwork)):
            raise InputError("--model is only for the weights of a Keras model with custom layers.")
        trained = replace(trained, network=network)
    own = trained.preprocessing
    size = settings.image_size or own.image_size
    check_size(trained.network, own.image_size, size)
    crop = own.center_crop if settings.center_crop < 0 else settings.center_crop
    levels = settings.pixel_range or own.pixel_range
    return replace(
        trained, preprocessing=replace(own, image_size=size, center_crop=crop, pixel_range=levels)
    )


def load(source: str, settings: CacheSettings) -> TrainedModel:
    """Of a run folder, the newest checkpoint, which is what its `result.json` scored."""
    source = locate(source)
    if source.startswith(published.SCHEME):
        return TrainedModel.of(published.read(published.download(source)), {})
    if store.is_remote(source):
        with cache.held(folder := cache.place(settings, "weights", source)):
            saved = _read(_fetch(source, folder), source)
    else:
        saved = _read(Path(source), source)
    record = {}
    if saved.metadata.get("format") == 1:  # Its run's record knows what it does not.
        run = re.sub(r"(/checkpoints)?(/[^/]*\.npz)?$", "", source, count=1)
        record = delivery.read_json(f"{run}/run.json")
    return TrainedModel.of(saved, record if is_record(record) else {})


def _fetch(url: str, folder: Path) -> Path:
    """Copies only what `_read` needs from a bucket: not the logs, and not the older checkpoints."""
    parent, name = store.parent_and_name(url)
    is_file = name.endswith((".npz", ".safetensors", ".keras"))
    remote = store.open_store(parent if is_file else url)
    if is_file:
        names = [name, f"{name}.json", published.CONFIG]
    else:
        saved = (
            o.name for o in remote.objects() if o.name.startswith(("checkpoints/step-", "step-"))
        )
        names = [
            *sorted(saved)[-1:],
            "run.json",
            "result.json",
            published.WEIGHTS,
            published.CONFIG,
        ]
    staging.mirror(remote, list(filter(None, map(remote.find, names))), folder)
    return folder / name if is_file else folder


def _read(path: Path, source: str) -> Checkpoint:
    if not path.exists():
        hint = " For Hugging Face, write hf:OWNER/NAME." if "timm/" in source else ""
        raise InputError(f"The weights {source} do not exist.{hint}")
    if not os.access(path, os.R_OK):
        raise InputError(f"Cannot read {source}: permission denied.")
    if (path / published.WEIGHTS).exists():
        return published.read(path / published.WEIGHTS)
    if path.is_dir():
        inner = path / "checkpoints"
        if not (saved := Checkpoints(inner if inner.exists() else path).latest(optimizer=False)):
            raise InputError(f"{source} holds no checkpoint. --weights takes {FORMS}.")
        if (path / "run.json").exists() and not (path / "result.json").exists():
            step = saved.metadata["progress"]["step"]
            log.info("The run in %s has not finished. This is its step %s.", source, f"{step:,}")
        return saved
    if path.suffix.lower() == ".safetensors":
        return published.read(path)
    if path.suffix.lower() == ".keras":
        machine.import_tensorflow()
        return keras_file.read(path)
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(
            f"{source} is a pickle, which can run code when it is opened. In PyTorch, save the "
            "model's state_dict with safetensors.torch.save_file."
        )
    if path.suffix.lower() != ".npz" or not (saved := checkpoint.read(path, optimizer=False)):
        raise InputError(f"{source} is not a whole checkpoint. --weights takes {FORMS}.")
    return saved
