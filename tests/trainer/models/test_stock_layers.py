import itertools

import keras
import numpy as np
import tensorflow as tf

from trainer.models import stock_layers


def trained_once(model, x):
    """The outputs, the gradients, and the weights with their moving statistics."""

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            y = model(x, training=True)
            loss = tf.reduce_sum(tf.sin(y))
        return [y, *tape.gradient(loss, model.trainable_weights)]

    kinds = {op.type for op in step.get_concrete_function().graph.get_operations()}
    return [*step(), *model.get_weights()], kinds


def test_stock_layers_compute_what_keras_does_in_float64():
    random = np.random.default_rng(0)
    for size, stride, padding in itertools.product((1, 2, 3, (1, 3)), (1, 2), ("same", "valid")):
        x = random.standard_normal((8, 6, 7, 64 if size == 3 else 8))
        ours, theirs = (
            keras.Sequential(
                [
                    keras.Input(x.shape[1:], dtype=dtype),
                    keras.layers.Conv2D(64, size, stride, padding, use_bias=False, dtype=dtype),
                    keras.layers.BatchNormalization(momentum=0.5, dtype=dtype),
                ]
            )
            for dtype in ("float32", "float64")
        )
        theirs.set_weights(ours.get_weights())
        config = ours.get_config()
        for layer in ours.layers:
            stock_layers.use_our_kernels(layer)
        found, kinds = trained_once(ours, x.astype(np.float32))
        assert "FusedBatchNormV3" in kinds and ours.get_config() == config
        assert ("Conv2D" in kinds) == ((size, stride, padding) != (3, 1, "same"))  # Else Winograd.
        for a, b in zip(found, trained_once(theirs, x)[0], strict=True):
            assert np.abs(np.asarray(a) - b).max() <= 2e-4 * np.abs(b).max(), (
                size,
                stride,
                padding,
            )
