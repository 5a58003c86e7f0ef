"""The training input in tf.data's own ops, which is the other way to keep Python out of it."""

import glob

from pipeline.loading.rate import images_per_second
from pipeline.runtime import machine


def rate(folder: str, size: int, seconds: float) -> float:
    """Loose JPEGs only: tf.data has no op that reads a range of a shard."""
    machine.import_tensorflow()
    import tensorflow as tf

    def crop(path: tf.Tensor) -> tf.Tensor:
        data, whole = tf.io.read_file(path), tf.zeros([1, 0, 4])
        start, extent, _ = tf.image.sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(data),
            whole,
            area_range=(0.08, 1),
            min_object_covered=0,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        box = tf.concat([start[:2], extent[:2]], 0)
        pixels = tf.io.decode_and_crop_jpeg(
            data, box, 3, fancy_upscaling=False, dct_method="INTEGER_FAST"
        )
        resized = tf.raw_ops.ResizeBilinear(
            images=pixels[None], size=[size, size], half_pixel_centers=True
        )
        return tf.image.random_flip_left_right(tf.cast(resized[0], tf.uint8))

    paths = sorted(glob.glob(f"{folder}/*/*.jpg"))
    dataset = tf.data.Dataset.from_tensor_slices(paths).shuffle(len(paths)).repeat()
    batches = dataset.map(crop, tf.data.AUTOTUNE).batch(128, drop_remainder=True).prefetch(2)
    return images_per_second(iter(batches), seconds)
