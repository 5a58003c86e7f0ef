"""The precision to compute in. It follows from the devices and the network, never from a timing."""

import logging

from trainer.config import networks
from trainer.config.hardware import Hardware
from trainer.config.networks import KerasNetwork, Network

log = logging.getLogger(__name__)

_NARROWEST = 64  # With fewer channels, the casts cost more than the products save.
# The other applications have depthwise convolutions, which a CPU runs slower in bfloat16.
_DENSE = tuple(networks.APPLICATION + x for x in ("DenseNet", "Inception", "ResNet", "VGG"))


def quickest(network: Network | KerasNetwork, hardware: Hardware) -> str:
    """A GPU always gains by 16 bits. A CPU that has them gains on wide, dense convolutions."""
    if isinstance(network, KerasNetwork):
        gains = network.source.startswith(_DENSE)
    else:
        gains = max(stage.width for stage in network.stages) >= _NARROWEST and network.groups == 1
    return hardware.precision if hardware.on_gpu or gains else "float32"


def is_native(precision: str, hardware: Hardware) -> bool:
    """Whether the devices have instructions for it. Every GPU has those for float16."""
    return precision in ("float32", hardware.precision) or (
        precision == "float16" and hardware.on_gpu
    )


def comment(precision: str, earlier: str | None, hardware: Hardware) -> None:
    """`earlier` is the precision in which a resumed run has trained so far."""
    if not is_native(precision, hardware):
        log.warning(
            "These devices have no instructions for %s, so it is slow. Leave out --precision.",
            precision,
        )
    elif earlier and not is_native(earlier, hardware):
        log.info("These devices lack %s, so the run goes on in %s.", earlier, precision)
