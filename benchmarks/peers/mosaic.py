"""MosaicML Streaming, with torchvision's quicker decoder and a worker for each core."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import timing
from benchmarks.peers.loaders import CORES, SIZE


def write(photos: str, folder: str, copies: int) -> None:
    """Shards of its default size, each `copies` times over."""
    from streaming import MDSWriter

    with MDSWriter(out=folder, columns={"image": "bytes", "label": "int"}) as writer:
        for path in sorted(Path(photos).glob("*/*"), key=lambda path: int(path.stem)):
            writer.write({"image": path.read_bytes(), "label": int(path.parent.name)})
    index, shards = json.loads(Path(folder, "index.json").read_text()), []
    for number, shard in enumerate(index["shards"] * copies):
        os.link(f"{folder}/{shard['raw_data']['basename']}", f"{folder}/{number}.mds")
        shards.append(shard | {"raw_data": shard["raw_data"] | {"basename": f"{number}.mds"}})
    Path(folder, "index.json").write_text(json.dumps(index | {"shards": shards}))


def measure(
    url: str, cache: str, nodes: int, batch: int, step: int, epochs: int, options: dict, size: int
) -> dict[str, float]:
    """As the first of `nodes`, from `step` on."""
    import boto3  # noqa: F401
    import torch
    from streaming import StreamingDataset
    from torchvision import io
    from torchvision.transforms import v2

    steps = v2.Compose([v2.RandomResizedCrop(SIZE), v2.RandomHorizontalFlip()])
    os.environ |= {"WORLD_SIZE": str(nodes), "LOCAL_WORLD_SIZE": "1", "RANK": "0"}
    os.environ["S3_ENDPOINT_URL"] = os.environ["AWS_ENDPOINT_URL"]

    class Images(StreamingDataset):
        def get_item(self, *arguments: Any) -> Any:
            encoded = bytearray(super().get_item(*arguments)["image"])
            return steps(io.decode_image(torch.frombuffer(encoded, dtype=torch.uint8), "RGB"))

    def batches() -> Iterator[Any]:
        with mock.patch("streaming.base.dataset.maybe_init_dist", return_value=False):
            data = Images(
                remote=url, local=cache, batch_size=batch // nodes, shuffle=True, **options
            )
        if step:
            data.load_state_dict(data.state_dict(step * batch, True))
        loader = torch.utils.data.DataLoader(
            data, batch // nodes, num_workers=CORES, persistent_workers=True
        )
        while True:
            yield from loader

    found = timing.streamed(batches, size // batch, epochs)
    for child in torch.multiprocessing.active_children():
        child.kill()
    return found
