"""The Keras side of the race: a stock ResNet-20 under `fit`, from MNIST's four IDX files."""

import gzip
from pathlib import Path
from typing import Any

import keras
import numpy as np

from benchmarks.peers.keras_fit import resnet, set_precision
from benchmarks.timing import Length


def train(folder: str, options: dict[str, Any]) -> float:
    """The top-1 on the test images, or in a trial on a sixth of the others that it leaves out."""
    keras.utils.set_random_seed(options["seed"])
    set_precision(options["precision"])
    (x, y), (x_test, y_test) = _read(folder, "train"), _read(folder, "t10k")
    if "seconds" in options:
        (x, x_test), (y, y_test) = (np.split(a, [len(x) * 5 // 6]) for a in (x, y))
    mean, std, batch, size = x.mean(), x.std(), options["batch"], options["size"]
    x, x_test = (
        keras.ops.image.resize((images - mean) / std, (size, size), antialias=size < 28).numpy()
        for images in (x, x_test)
    )
    model, (optimizer, peak) = resnet([3, 3, 3], size, 10, True, 1), _optimizer(options)
    loss = keras.losses.CategoricalCrossentropy(True, label_smoothing=options["smoothing"])
    model.compile(optimizer, loss)
    rates = Length(options, -(-len(x) // batch)).rates()

    def set_rate(batch: int, logs: object) -> None:
        share = next(rates, 0.0)
        optimizer.learning_rate, model.stop_training = share * peak, not share

    schedule = keras.callbacks.LambdaCallback(on_train_batch_begin=set_rate)
    model.fit(x, keras.utils.to_categorical(y), batch, 10**6, verbose=0, callbacks=[schedule])
    return float(np.mean(model.predict(x_test, 250, verbose=0).argmax(1) == y_test))


def _optimizer(options: dict[str, Any]) -> tuple[keras.Optimizer, float]:
    """With its peak rate. Keras's Muon takes only matrices, and gives convolutions to AdamW."""
    name, rate = options["optimizer"]
    if name == "muon":
        return keras.optimizers.Muon(rate), rate
    # Keras's decay bypasses the momentum, so this is the customary 0.0005.
    optimizer = keras.optimizers.SGD(rate, 0.9, nesterov=True, weight_decay=0.005)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    return optimizer, rate


def _read(folder: str, split: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=header)
        for name, header in (
            (f"{split}-images-idx3-ubyte.gz", 16),
            (f"{split}-labels-idx1-ubyte.gz", 8),
        )
    )
    return images.reshape(-1, 28, 28, 1).astype(np.float32), labels
