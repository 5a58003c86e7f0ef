"""Other libraries' training input: shuffled, random resized crops of 8 to 100 %, flipped, 224 px.

None normalises, unless it cannot be told not to. Each gets as many workers as there are cores.
"""

import os
from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.loading.rate import images_per_second

BATCH, SIZE = 128, 224
CORES = len(os.sched_getaffinity(0))


def _endless(epoch: Iterable[Any]) -> Iterator[Any]:
    while True:
        yield from (images for images, _ in epoch)


def torchvision(folder: str, seconds: float) -> float:
    """The quicker of its two decoders. Tensors stay uint8."""
    import torch
    from torchvision import datasets, io
    from torchvision.transforms import v2

    steps = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip(), v2.PILToTensor()])
    rates = []
    for read in (datasets.folder.pil_loader, lambda path: io.decode_image(path, "RGB")):
        data = datasets.ImageFolder(folder, steps, loader=read)
        loader = torch.utils.data.DataLoader(
            data, BATCH, True, num_workers=CORES, persistent_workers=True
        )
        rates.append(images_per_second(_endless(loader), seconds))
        del loader
    return max(rates)


def dali(folder: str, seconds: float) -> float:
    """On the CPU, with the fused decode and crop, the fast transform and no antialiasing."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=CORES, device_id=None)
    def graph() -> Any:
        encoded, labels = fn.readers.file(file_root=folder, random_shuffle=True)
        crops = fn.decoders.image_random_crop(encoded, random_area=[0.08, 1.0], use_fast_idct=True)
        images = fn.resize(crops, size=[SIZE, SIZE], antialias=False)
        return fn.flip(images, horizontal=fn.random.coin_flip()), labels

    pipeline = graph()
    return images_per_second(iter(lambda: pipeline.run()[0], None), seconds)


def write_ffcv(folder: str, path: str) -> None:
    """FFCV reads only its own file, so it encodes the images again, at quality 90."""
    from ffcv import fields, writer
    from torchvision.datasets import ImageFolder

    columns = {"image": fields.RGBImageField("jpg", jpeg_quality=90), "label": fields.IntField()}
    writer.DatasetWriter(path, columns, num_workers=CORES).from_indexed_dataset(ImageFolder(folder))


def ffcv(path: str, seconds: float) -> float:
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption
    from ffcv.transforms import RandomHorizontalFlip

    steps = {
        "image": [decoders.RandomResizedCropRGBImageDecoder((SIZE, SIZE)), RandomHorizontalFlip()],
        "label": [decoders.IntDecoder()],
    }
    loader = Loader(path, BATCH, CORES, os_cache=True, order=OrderOption.RANDOM, pipelines=steps)
    return images_per_second(_endless(loader), seconds)


def model_garden(pattern: str, seconds: float) -> float:
    """Its ImageNet input, on TFRecords, with the fused decode and crop."""
    from official.vision.configs.image_classification import DataConfig
    from official.vision.dataloaders import classification_input, input_reader

    keys = {"image_field_key": "image", "label_field_key": "label"}
    parser = classification_input.Parser([SIZE, SIZE], 1000, decode_jpeg_only=True, **keys)
    reader = input_reader.input_reader.InputReader(
        DataConfig(
            input_path=pattern, global_batch_size=BATCH, is_training=True, shuffle_buffer_size=1000
        ),
        decoder_fn=classification_input.Decoder(**keys).decode,
        parser_fn=parser.parse_fn(True),
    )
    return images_per_second(_endless(reader.read()), seconds)
