"""Opens `--weights`: a run folder, a checkpoint or published weights, wherever they lie."""

import contextlib
import json
import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from pipeline import cache, datasets, schema, staging, storage
from pipeline.errors import InputError
from pipeline.holdout import History
from pipeline.index import Split
from pipeline.schema import setting
from pipeline.settings import CacheSettings
from pipeline.survey import Preprocessing
from trainer import checkpoint, published
from trainer.checkpoint import Checkpoint, Checkpoints
from trainer.networks import Network, check_size
from trainer.run_folder import is_record

log = logging.getLogger(__name__)

FORMS = "a run folder, a checkpoint, a .safetensors file or hf:OWNER/NAME"


@dataclass(frozen=True, kw_only=True)
class WeightsSettings(CacheSettings):
    """Which trained model a command uses, and how images are fitted to it."""

    weights: str | None = setting(None, f"The model: {FORMS}.")
    image_size: int | None = setting(
        None, "Side of the square that it sees. By default its own.", at_least=1, at_most=4096
    )
    center_crop: float | None = setting(
        None,
        "Share of the short side that is kept; 0 stretches the whole image. By default its own.",
        at_least=0,
        at_most=1,
    )


class Augmentation(NamedTuple):
    """The crops and flips that a model was trained with, at its training size."""

    crop: str
    flip: bool
    min_crop_area: float
    crop_padding: int
    image_size: int

    @classmethod
    def of(cls, settings: dict[str, Any]) -> Self:
        return cls(*(settings[name] for name in cls._fields))


@dataclass(frozen=True)
class Trained:
    """A model, and all that using it takes. For regression, `classes` is empty.

    Published weights have no `augmentation`, and an empty `history`. A checkpoint of format 1 has
    no `history`, but may have the `record` of its run: the content of `run.json`.
    """

    network: Network
    view: Preprocessing
    white: float | None  # See `survey.white`.
    classes: tuple[str, ...]
    target_mean: tuple[float, ...]
    target_std: tuple[float, ...]
    arrays: dict[str, np.ndarray]
    augmentation: Augmentation | None = None
    history: History | None = None
    record: dict[str, Any] | None = None

    @classmethod
    def of(cls, saved: Checkpoint, record: dict[str, Any] | None = None) -> Self:
        facts = saved.facts
        view: dict[str, Any] = facts["preprocessing"]
        view = view | {key: tuple(view[key]) for key in ("mean", "std")}
        augmentation = facts.get("augmentation") or (record or {}).get("settings")
        if not augmentation and facts.get("format") == 1:  # Only what cannot harm is assumed.
            crop = "resized" if view["center_crop"] else "none"
            augmentation = Augmentation(crop, False, 0.0, 0, view["image_size"])._asdict()
        return cls(
            schema.parse(Network, facts["network"]),
            Preprocessing(**view),
            facts["white"] if "white" in facts else _likely_white(view["mean"], view["std"]),
            tuple(facts.get("classes", ())),
            tuple(facts.get("target_mean", ())),
            tuple(facts.get("target_std", ())),
            {name.removeprefix("model/"): array for name, array in saved.arrays.items()},
            Augmentation.of(augmentation) if augmentation else None,
            saved.history if "format" in facts else History(),
            record,
        )

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_mean)

    def trained_on(self, split: Split) -> np.ndarray:
        """A mask of the examples that the model is known to have been trained on."""
        return np.isin(split.hashes(), (self.history or History()).trained)

    def has_seen(self, split: Split) -> bool:
        return bool(self.trained_on(split).any())

    def for_pixels(self, white: float | None) -> Self:
        """The same model, for images in which a white pixel has the value `white`."""
        if white == self.white:
            return self
        if not (white and self.white):
            odd = "The images are" if self.white else "The weights were trained on"
            raise InputError(
                f"{odd} floats that run neither from 0 to 1 nor from 0 to 255, so the two scales "
                "cannot be matched. Use plain pixel values: the trainer normalises them itself."
            )
        factor = white / self.white
        mean, std = (tuple(factor * x for x in part) for part in (self.view.mean, self.view.std))
        return replace(self, white=white, view=replace(self.view, mean=mean, std=std))


def locate(source: str) -> str:
    """`--weights` in a form that means the same from any working folder."""
    return source if source.startswith(published.SCHEME) else datasets.locate_path(source)


def open_weights(settings: WeightsSettings) -> Trained:
    """The model that a command's flags name, with their changes to its preprocessing."""
    if not settings.weights:
        raise InputError(f"No model was given. Pass --weights with {FORMS}.")
    trained = load(settings.weights, settings)
    size, crop = settings.image_size or trained.view.image_size, settings.center_crop
    check_size(trained.network, trained.view.image_size, size)
    view = replace(trained.view, image_size=size)
    return replace(trained, view=view if crop is None else replace(view, center_crop=crop))


def load(source: str, settings: CacheSettings) -> Trained:
    """Of a run folder, the newest checkpoint, which is what its `result.json` scored."""
    source = locate(source)
    if source.startswith(published.SCHEME):
        return Trained.of(published.read(published.download(source)))
    if not source.startswith(storage.SCHEME):
        return _open(Path(source), source)
    with cache.held(folder := cache.place(settings, "weights", source)):
        return _open(_fetch(source, folder), source)


def _open(path: Path, source: str) -> Trained:
    saved = _read(path, source)
    if saved.facts.get("format") == 1:
        inner = path if path.is_dir() else path.parent
        run = inner.parent if inner.name == "checkpoints" else inner
        with contextlib.suppress(FileNotFoundError, ValueError):
            if is_record(record := json.loads((run / "run.json").read_bytes())):
                return Trained.of(saved, record)
    return Trained.of(saved)


def _fetch(url: str, folder: Path) -> Path:
    """Copies only what `_read` needs from a bucket: not the logs, and not the older checkpoints."""
    parent, _, name = url.rpartition("/")
    is_file = name.endswith((".npz", ".safetensors")) and url.count("/") > 2
    remote = storage.Folder(parent if is_file else url)
    if is_file:
        names = [name, published.CONFIG]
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
            step = saved.facts["progress"]["step"]
            log.info("The run in %s has not finished. This is its step %s.", source, f"{step:,}")
        return saved
    if path.suffix.lower() == ".safetensors":
        return published.read(path)
    if path.suffix.lower() in (".pt", ".pth", ".bin", ".ckpt"):
        raise InputError(
            f"{source} is a pickle, which can run code when it is opened. In PyTorch, save the "
            "model's state_dict with safetensors.torch.save_file."
        )
    if path.suffix.lower() != ".npz" or not (saved := checkpoint.read(path, optimizer=False)):
        raise InputError(f"{source} is not a whole checkpoint. --weights takes {FORMS}.")
    return saved


def _likely_white(mean: tuple[float, ...], std: tuple[float, ...]) -> float | None:
    """For checkpoints that do not say. Values in [0, 1] have a variance of at most m(1 - m)."""
    if max(std) > 2:
        return 255.0
    return 1.0 if np.all(np.square(std) <= np.multiply(mean, np.subtract(1.01, mean))) else None
