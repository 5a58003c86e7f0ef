"""What only Python can give a run: a model, a loss, an augmentation and callbacks of its own."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pipeline.errors import InputError
from pipeline.runtime import lazy
from trainer.callbacks.callback import Callback
from trainer.runs.folder import Record
from trainer.tasks.task import Mix, Task

if TYPE_CHECKING:
    import keras
    import tensorflow as tf
else:
    keras, tf = lazy.Module("keras"), lazy.Module("tensorflow")

making, foreign = lazy.Module("trainer.models.making"), lazy.Module("trainer.models.foreign")


@dataclass(frozen=True)
class Extras:
    """`model` is a function, as `making.Maker` describes it."""

    model: Callable | None = None
    loss: Callable | None = None
    augment: Callable | None = None
    callbacks: tuple[Callback, ...] = ()

    @classmethod
    def of(cls, model: Any, loss: Any, augment: Any, callbacks: Any) -> Extras:
        """From the arguments of `trainer.train`."""
        for name, value in {"model": model, "loss": loss, "augment": augment}.items():
            if not (value is None or callable(value)) or (
                name != "model" and inspect.isclass(value)
            ):
                raise InputError(f"{name}= takes a function or a Keras object, not {value!r}.")
        if hasattr(loss, "get_config") and loss.get_config().get("from_logits") is False:
            raise InputError("The model gives logits, so make the loss with from_logits=True.")
        callbacks = (callbacks,) if isinstance(callbacks, Callback) else tuple(callbacks or ())
        if others := [x for x in callbacks if not isinstance(x, Callback)]:
            raise InputError(f"callbacks= takes instances of trainer.Callback, not {others[0]!r}.")
        return cls(None if model is None else making.as_maker(model), loss, augment, callbacks)

    def record(self) -> Record:
        """Code cannot be stored, but that a run had some can."""
        return {"python": [name for name in ("loss", "augment") if getattr(self, name) is not None]}

    def refuse_changes(self, earlier: Record) -> None:
        before, now = earlier.get("python", []), self.record()["python"]
        for name in sorted({*before} ^ {*now}):
            raise InputError(
                f"The run in {earlier['settings']['model_dir']} was begun "
                f"{'with' if name in before else 'without'} {name}= in Python. Call trainer.train "
                "as before to go on, or choose another model_dir."
            )


NO_EXTRAS = Extras()


def user_losses(
    loss: Callable, task: Task, outputs: tf.Tensor, targets: tf.Tensor, mix: Mix | None
) -> tf.Tensor:
    """[batch]. `loss(targets, outputs)` gives a value for each image, several, or their mean."""
    # A loss object would take its own mean, and then divide that by the replicas.
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss
    wants_rows = getattr(loss, "name", getattr(loss, "__name__", "")).startswith("categorical")

    def against(targets: tf.Tensor) -> tf.Tensor:
        truths, guesses = task.for_user_loss(outputs, targets, wants_rows)
        found = tf.cast(function(truths, guesses), tf.float32)
        if found.shape.rank and found.shape[0] != outputs.shape[0]:
            raise InputError(
                f"loss= must give a value for each image, not the shape {found.shape}."
            )
        means = tf.reduce_mean(found, list(range(1, found.shape.rank)))
        return tf.broadcast_to(means, outputs.shape[:1])

    return mix.blend(against(targets), against(mix.partners)) if mix else against(targets)


class Augmenter:
    """A Keras layer, or a function of the images and perhaps a seed. Build it in the scope."""

    def __init__(self, augment: Callable, shape: tuple[int, int, int]) -> None:
        self.random_states: list[tf.Variable] = []
        if isinstance(augment, keras.Layer):
            layer = making.copy_of_layer(augment, shape)
            self.random_states = foreign.random_states(layer)
            self._call = lambda images, seed: layer(images, training=True)
        elif "seed" in inspect.signature(augment).parameters:
            self._call = lambda images, seed: augment(images, seed=seed)
        else:
            self._call = lambda images, seed: augment(images)

    def __call__(self, images: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        try:
            changed = self._call(tf.cast(images, tf.float32), seed)
            return tf.ensure_shape(tf.cast(changed, tf.float32), images.shape)
        except (AttributeError, NotImplementedError, TypeError, ValueError) as error:
            raise InputError(
                "augment= must turn a batch of images into one of the same shape, with the "
                f"operations of TensorFlow or Keras. It failed: {str(error).strip()[:400]}"
            ) from error
