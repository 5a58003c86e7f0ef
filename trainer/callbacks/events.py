"""Writes TensorBoard's event files.

`tf.summary` cannot mark where a resume begins, and its histogram builds an N x 30 matrix.
"""

import io
import math
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary
from tensorboard.plugins.pr_curve import summary as pr_curve
from tensorboard.plugins.text.summary_v2 import text_pb

from pipeline.errors import Failure
from pipeline.storage import files

BINS, THRESHOLDS = 64, 101


class EventFile:
    """Events that supersede what earlier files hold from `first_step` on.

    They go on in a new file whenever one has `most_bytes`.
    """

    def __init__(self, folder: Path, first_step: int, most_bytes: int) -> None:
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
        self._folder, self._most_bytes, self._lock = folder, most_bytes, threading.RLock()
        self._begin()
        self._write(first_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, step: int, group: str, values: Mapping[str, float]) -> None:
        self._summary(step, [{"tag": f"{group}/{k}", "simple_value": v} for k, v in values.items()])

    def histograms(self, step: int, group: str, arrays: Mapping[str, np.ndarray]) -> None:
        self._summary(
            step, [{"tag": f"{group}/{k}", "histo": histogram(a)} for k, a in arrays.items()]
        )

    def image(self, step: int, tag: str, image: Image.Image) -> None:
        png = io.BytesIO()
        image.save(png, "PNG", compress_level=1)
        encoded = Summary.Image(
            height=image.height, width=image.width, encoded_image_string=png.getvalue()
        )
        self._summary(step, [{"tag": tag, "image": encoded}])

    def text(self, step: int, tag: str, text: str) -> None:
        """As an indented code block, which nothing in `text` can break out of."""
        block = "\n".join(f"    {line}" for line in text.splitlines())
        self.summary(step, text_pb(tag, block))

    def pr_curve(self, step: int, tag: str, truths: np.ndarray, probabilities: np.ndarray) -> None:
        self.summary(step, pr_curve.pb(tag, truths, probabilities, THRESHOLDS))

    def summary(self, step: int, made: Summary) -> None:
        """A plugin's, which may be of TensorFlow's copy of the class."""
        self._write(step, summary=Summary.FromString(made.SerializeToString()))

    def graph(self, graph: tf.Graph) -> None:
        self._write(0, graph_def=graph.as_graph_def().SerializeToString())

    def close(self) -> None:
        self._writer.close()

    def _begin(self) -> None:
        # Readers take the files in the order of their names.
        self.path = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        self._writer, self._bytes = tf.io.TFRecordWriter(str(self.path)), 0
        self._write(0, file_version="brain.Event:2")

    def _summary(self, step: int, values: list[dict[str, object]]) -> None:
        self._write(step, summary=Summary(value=[Summary.Value(**value) for value in values]))

    def _write(self, step: int, **content: object) -> None:
        event = Event(wall_time=time.time(), step=step, **content).SerializeToString()
        try:
            with self._lock:
                if self._bytes >= self._most_bytes:
                    self._writer.close()
                    self._begin()
                self._bytes += len(event)
                self._writer.write(event)
                self._writer.flush()
        except tf.errors.OpError as error:
            raise Failure(f"Cannot write {self.path}: {error.message}") from error


def histogram(array: np.ndarray) -> HistogramProto:
    """Of the finite values, in equal bins."""
    values = array.ravel()
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(low + high):
        finite = values[np.isfinite(values)]
        return histogram(finite) if finite.size else HistogramProto()
    # The floor keeps the scale within float32 for constant or vanishing values.
    width = max(high - low, 1e-30) / BINS
    bins = ((values - low) * (1 / width)).astype(np.uint8)
    counts = np.bincount(bins, minlength=BINS + 1)
    counts[BINS - 1] += counts[BINS]  # The maximum itself.
    limits = np.minimum(low + width * np.arange(1, BINS + 1), high)
    return HistogramProto(
        min=low, max=high, num=values.size, bucket_limit=limits, bucket=counts[:BINS]
    )
