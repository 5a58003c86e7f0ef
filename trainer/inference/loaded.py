"""What `trainer.load` returns."""

import functools
import os
from dataclasses import replace
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps

from pipeline.errors import InputError
from pipeline.images import crops, decode, levels
from pipeline.images.settings import Preprocessing
from pipeline.runtime import lazy, machine, schema
from pipeline.runtime.threads import in_threads
from pipeline.sources import given
from trainer.config.networks import KerasNetwork
from trainer.inference import prediction, scoring
from trainer.inference.prediction import File, Prediction, Predictor
from trainer.inference.settings import InferenceSettings, batch_size
from trainer.tasks.task import Scores
from trainer.weights.opening import open_weights
from trainer.weights.trained import TrainedModel

folding, making = lazy.Module("trainer.inference.folding"), lazy.Module("trainer.models.making")

_FORMS = "predict takes paths, Pillow images and arrays, alone or in a list"


class Loaded:
    """A trained model. It is compiled when it is first used, and then stays ready."""

    def __init__(self, trained: TrainedModel, settings: InferenceSettings) -> None:
        self._trained, self._settings = trained, settings

    @classmethod
    def of(cls, weights: str | os.PathLike, model: Any = None, **values: Any) -> Self:
        named = {"model": model} if isinstance(model, str) else {}
        settings = schema.parse(InferenceSettings, values | {"weights": weights} | named)
        trained = open_weights(settings)
        if model is None or named:
            return cls(trained, settings)
        if not isinstance(trained.network, KerasNetwork):
            raise InputError("model= is only for the weights of a Keras model with custom layers.")
        return cls(replace(trained, given=making.as_maker(model)), settings)

    @property
    def classes(self) -> list[str]:
        """In the order of the outputs. It is empty for regression."""
        return list(self._trained.task.classes)

    @functools.cached_property
    def keras_model(self) -> Any:
        """As an export has it: from uint8 pixels to probabilities or values."""
        machine.import_tensorflow()
        return folding.stock_model(self._trained.for_pixels(255.0))

    def predict(self, images: Any, top: int = 5) -> list[Prediction]:
        """A record for each image, in order, as `trainer.predict --json` prints them."""
        if not isinstance(top, int) or top < 1:
            raise InputError(f"top must be a whole number from 1 on, not {top!r}.")
        items = self._items(images)
        files = [item for item in items if isinstance(item, File)]
        own = (prediction.suited_to(files, self._trained) if files else self._trained).preprocessing
        fitted = in_threads(
            lambda item: self._fitted(item, own), items, prediction.threads_for(files)
        )
        # Powers of two, so that few sizes of batch are ever compiled.
        count = 1 << max(len(items) - 1, 0).bit_length()
        most = batch_size(self._settings, own.image_size, 2**16, machine.has_gpu())
        return list(self._predictor(iter(fitted), min(max(count, 2), most), top))

    def evaluate(self, data: Any, **values: Any) -> Scores:
        """What `trainer.evaluate --json` prints. `data` is a path, arrays or a dataset."""
        is_path = isinstance(data, str | os.PathLike)
        values = schema.plain(self._settings) | values | ({"data": data} if is_path else {})
        settings = schema.parse(scoring.EvaluateSettings, values)
        own = None if is_path else given.of(data, None)
        return scoring.evaluate(settings, self._trained, own)[0]

    @functools.cached_property
    def _predictor(self) -> Predictor:
        return Predictor(self._trained, self._settings)

    def _items(self, images: Any) -> list[File | Image.Image | np.ndarray]:
        if isinstance(images, str | os.PathLike):
            if not (found := list(prediction.files_in(os.fspath(images), self._settings))):
                raise InputError(f"Found no image in {images}.")
            return [*found]
        if isinstance(images, Image.Image):
            return [images]
        if not hasattr(images, "__array__"):
            if isinstance(images, bytes) or not np.iterable(images):
                raise InputError(f"{_FORMS}, and not {type(images).__name__}.")
            return [item for part in images for item in self._items(part)]
        array = np.asarray(images)
        if array.dtype.kind in "OU" and array.ndim == 1:
            return self._items(array.tolist())
        if array.dtype.kind not in "buif" or array.ndim not in (2, 3, 4) or not array.size:
            raise InputError(
                f"An image is [height, width, channels], not {array.dtype} {list(array.shape)}."
            )
        is_one = array.ndim == 2 or (
            array.ndim == 3 and array.shape[2] in (1, 3, 4, self._trained.preprocessing.channels)
        )
        batch = self._in_own_units(array[None] if is_one else array)
        return list(map(np.atleast_3d, batch))

    def _in_own_units(self, batch: np.ndarray) -> np.ndarray:
        """uint8, or else float32 on the scale that the model was trained on."""
        trained, own = self._trained, self._trained.preprocessing
        if batch.dtype == np.uint8 and trained.pixel_max:
            return batch
        if not np.isfinite(batch).all():
            raise InputError("The images hold NaN or infinity.")
        if own.pixel_range:
            return np.stack(
                [
                    levels.to_eight_bits(levels.Raster(np.atleast_3d(x)), own.pixel_range)
                    for x in batch
                ]
            )
        if not trained.pixel_max:
            return batch.astype(np.float32)
        if batch.min() < 0 or batch.max() > 256:
            trained.for_pixels(None)  # It refuses them.
        white = 1 if batch.dtype.kind in "bf" and batch.max() <= 1.01 else 255
        return batch.astype(np.float32) * np.float32(trained.pixel_max / white)

    def _fitted(self, item: Any, own: Preprocessing) -> tuple[str | None, np.ndarray]:
        name = item.name if isinstance(item, File) else None
        if name:
            try:
                item = decode.decode(item.read(), pixel_range=own.pixel_range)
            except (decode.Unreadable, OSError) as error:
                raise InputError(
                    f"Cannot read {name}: {getattr(error, 'strerror', error)}."
                ) from None
        elif isinstance(item, Image.Image):
            item = levels.to_eight_bits(
                decode.from_pillow(ImageOps.exif_transpose(item)), own.pixel_range
            )
        image = crops.fit(item, own, own.image_size).astype(np.float32, copy=False)
        if item.dtype == np.uint8:
            self._trained.for_pixels(255.0)  # It refuses a model whose scale is its own.
            image = image * np.float32((self._trained.pixel_max or 255) / 255)
        return name, image
