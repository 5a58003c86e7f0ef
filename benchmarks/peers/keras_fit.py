"""Models of stock Keras layers, trained by `fit`."""

import itertools
import time
from typing import Any

import keras
import numpy as np
from keras import layers


def resnet(
    blocks: list[int], size: int, classes: int, small: bool, channels: int = 3
) -> keras.Model:
    """With `small`, the paper's CIFAR network. Layers are named as our checkpoints name them."""

    def conv_norm(x: Any, name: str, suffix: str, width: int, kernel: int, stride: int) -> Any:
        same = stride == 1 or kernel == 1  # At stride 2, `same` is not the published padding.
        x = x if same else layers.ZeroPadding2D(kernel // 2)(x)
        padding = "same" if same else "valid"
        x = layers.Conv2D(
            width, kernel, stride, padding, use_bias=False, name=f"{name}.conv{suffix}"
        )(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=f"{name}.norm{suffix}")(x)

    images, first = keras.Input((size, size, channels)), 16 if small else 64
    x = layers.ReLU()(conv_norm(images, "stem", "", first, *((3, 1) if small else (7, 2))))
    x = x if small else layers.MaxPool2D(3, 2)(layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate(blocks):
        for block in range(count):
            name, width = f"stage{stage + 1}_block{block + 1}", first << stage
            stride = 2 if stage and not block else 1
            y = layers.ReLU()(conv_norm(x, name, "1", width, 3, stride))
            y = conv_norm(y, name, "2", width, 3, 1)
            if stride > 1 and small:
                x = layers.AveragePooling2D(1, 2)(x)
                x = keras.ops.pad(x, [(0, 0), (0, 0), (0, 0), (width // 4, width // 4)])
            elif stride > 1:
                x = conv_norm(x, name, "_shortcut", width, 1, stride)
            x = layers.ReLU()(x + y)
    pooled = layers.GlobalAveragePooling2D()(x)
    return keras.Model(images, layers.Dense(classes, name="head.dense")(pooled))


def convnet(shape: tuple[int, int, int], classes: int) -> keras.Model:
    """That of Keras's first example."""
    body = [
        x for n in (32, 64) for x in (layers.Conv2D(n, 3, activation="relu"), layers.MaxPool2D())
    ]
    head = layers.Flatten(), layers.Dropout(0.5), layers.Dense(classes)
    return keras.Sequential([keras.Input(shape), *body, *head])


def set_precision(precision: str) -> None:
    keras.config.set_dtype_policy(precision if precision == "float32" else f"mixed_{precision}")


def step_times(
    name: str, size: int, batch: int, classes: int, seconds: float, precision: str = "float32"
) -> list[float]:
    """`name` is as `--model` takes it."""
    set_precision(precision)
    if name.startswith("keras:"):
        application = getattr(keras.applications, name.removeprefix("keras:"))
        model = application(
            weights=None, input_shape=(size, size, 3), classes=classes, classifier_activation=None
        )
    elif name.endswith(":convnet"):
        model = convnet((size, size, 3), classes)
    else:
        model = resnet(
            [3, 3, 3] if name == "resnet20" else [3, 4, 6, 3], size, classes, name == "resnet20"
        )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.01, 0.9), loss)
    ends: list[float] = []

    def on_batch_end(batch: int, logs: object) -> None:
        ends.append(time.perf_counter())
        model.stop_training = len(ends) > 4 and ends[-1] - ends[1] > seconds

    # One long epoch, so that no time goes to starting epochs.
    count = batch * max(int(2e7 / size**2 / batch), 8)
    images = np.random.default_rng(0).standard_normal((count, size, size, 3), np.float32)
    timer = keras.callbacks.LambdaCallback(on_train_batch_end=on_batch_end)
    model.fit(images, np.arange(count) % classes, batch, verbose=0, callbacks=[timer])
    return [later - earlier for earlier, later in itertools.pairwise(ends[1:])]
