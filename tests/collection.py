"""Writes small collections of images, and remembers each one's label to check a reading by."""

import functools
import itertools
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pipeline.errors import InputError
from pipeline.runtime import schema
from pipeline.sources import datasets
from pipeline.sources.settings import DataSettings
from tests import support

NAMES = ("elm", "fir", "oak")


@functools.cache
def picture(number):
    """Smooth, and unlike any other."""
    coarse = np.random.default_rng(number).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize((24, 24), Image.Resampling.BICUBIC)


class Collection:
    def __init__(self, root="d"):
        self.root, self.truth, self._numbers = Path(root).absolute(), {}, itertools.count()

    def add(self, pattern, counts=(6, 5, 4), names=NAMES):
        """Returns (path, class name, class number) for each image.

        In `pattern`, `n` counts all images, `i` those of a class, and `half` is 0 and 1 in turn.
        """
        rows = []
        for k, count in enumerate(counts):
            for i in range(count):
                n = len(rows)
                path = pattern.format(name=names[k], k=k, n=n, i=i, half=n % 2)
                image = picture(next(self._numbers))
                self.truth[self.save(path, image)] = names[k]
                rows.append((path, names[k], k))
        return rows

    def save(self, path, image):
        data = support.encode(image, "PNG" if path.endswith(".png") else "JPEG")
        support.write(self.root / path, data)
        return data

    def derive(
        self, rows, rename, change=lambda image: image.convert("L").point(lambda x: 255 * (x > 128))
    ):
        """By default, a mask for each image."""
        for path, *_ in rows:
            self.save(rename(path), change(Image.open(self.root / path)))

    def text(self, path, *lines, encoding="utf-8"):
        flat = [x for line in lines for x in ([line] if isinstance(line, str) else line)]
        support.write(self.root / path, "".join(f"{x}\n" for x in flat).encode(encoding))

    def read(self, **flags):
        settings = schema.parse(DataSettings, {"data": self.root} | flags)
        datasets.check(dataset := datasets.read(settings), settings)
        return dataset

    def check(self, train=15, validation=0, classes=NAMES, unused=0, **flags):
        """The counts, and that every image has its true label. `classes` stand for NAMES."""
        dataset = self.read(**flags)
        left_out = sum(part.images for part in dataset.reading.unused)
        assert (len(dataset.train), len(dataset.validation), left_out) == (
            train,
            validation,
            unused,
        )
        assert sorted(dataset.classes) == sorted(classes)
        spelling = (
            dict(zip(NAMES, classes, strict=False))
            if set(self.truth.values()) <= set(NAMES)
            else {}
        )
        for split in dataset.splits.values():
            for target, data in support.content(split):
                assert dataset.classes[target] == spelling.get(self.truth[data], self.truth[data])
        return dataset

    def refusal(self, cause, **flags):
        """The flags that the message offers, each as a dict."""
        with pytest.raises(InputError, match=cause) as caught:
            self.read(**flags)
        offers = re.findall(r"--(\w+)=('[^']*'|[^\s']*[^\s'.,])", str(caught.value))
        return [{name: shlex.split(value)[0]} for name, value in offers if "NAME" not in value]
