"""Keras models of the kinds that users write, for `--model=tests.keras_models:NAME`."""

import keras
from keras import layers


def stock(input_shape, outputs):
    """With dropout, batch norm, a regulariser, a constraint and a frozen layer."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.GaussianNoise(0.1),
            layers.Conv2D(8, 3, 2, activation="relu", trainable=False, name="frozen"),
            layers.Conv2D(16, 3, 2, kernel_regularizer=keras.regularizers.L2(1e-4), name="free"),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.DepthwiseConv2D(2, depthwise_constraint="non_neg", name="bounded"),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(outputs),
        ]
    )


class Pull(layers.Layer):
    """Its own loss draws its weight towards 3, which nothing else uses."""

    def build(self, shape):
        self.level = self.add_weight((), "zeros", name="level")
        self.unused = self.add_weight((2,), "ones", name="unused")

    def call(self, x):
        self.add_loss(keras.ops.square(self.level - 3))
        return x


def custom(input_shape, outputs):
    images = keras.Input(input_shape)
    return keras.Model(images, layers.Dense(outputs)(Pull()(layers.Flatten()(images))))


class Subclassed(keras.Model):
    def __init__(self, outputs):
        super().__init__()
        self.drop, self.dense = layers.Dropout(0.2), layers.Dense(outputs)

    def call(self, x, training=False):
        return self.dense(self.drop(keras.ops.reshape(x, (-1, 16 * 16 * 3)), training=training))


def subclassed(input_shape, outputs):
    return Subclassed(outputs)


def too_wide(input_shape, outputs):
    return stock(input_shape, outputs + 1)
