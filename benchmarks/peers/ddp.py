"""timm's ResNet-34 under PyTorch's DistributedDataParallel, over gloo."""

from typing import Any

import timm
import torch
from torch import distributed
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

from benchmarks.timing import on_slow_links


def step_seconds(
    addresses: list[str], index: int, size: int, each: int, options: dict, *links: Any
) -> list[float]:
    """`options` has `precision`, and `reduce_precision` for the 16-bit hook."""
    torch.set_num_threads(1)
    distributed.init_process_group(
        "gloo", f"tcp://{addresses[0]}", rank=index, world_size=len(addresses)
    )
    network = timm.create_model("resnet34", num_classes=1000).to(memory_format=torch.channels_last)
    model = torch.nn.parallel.DistributedDataParallel(
        network, broadcast_buffers=False, gradient_as_bucket_view=True
    )
    if options["reduce_precision"] != "float32":
        model.register_comm_hook(None, fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9, weight_decay=1e-4, fused=True)
    x, y = torch.randn(each, size, size, 3).permute(0, 3, 1, 2), torch.arange(each)

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cpu", enabled=options["precision"] == "bfloat16"):
            loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()

    found = on_slow_links(step, *links)
    distributed.barrier()
    return found
