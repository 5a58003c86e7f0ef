"""What differs in the settings of a Keras model that is not ours."""

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.sizes import Size
from pipeline.runtime.schema import Values
from trainer.config import networks
from trainer.config.networks import KerasNetwork

# The methods that reach into our ResNet, each with the value that leaves it out.
WITHOUT_RESNET_METHODS: Values = {
    "shallow_until": 0.0,
    "start_size": 1.0,
    "stochastic_depth": 0.0,
    "zero_init_residual": False,
    "sync_bn": False,
    "test_size": None,
}
_SMALLEST_SIDES = {"Xception": 71, "InceptionV3": 75, "InceptionResNetV2": 75}  # Else 32.


def usual_recipe(of_task: Values, network: KerasNetwork) -> Values:
    """The user's code may bring trained weights, which the large steps of `fast` would wipe out."""
    if not network.is_code:
        return of_task | {"optimizer": "adamw"}
    return of_task | {"defaults": "classic", "optimizer": "adamw", "gentle_crops": True}


def apply(values: Values, given: Values, network: KerasNetwork, white: float | None) -> Values:
    """`values` without the methods that the user has not `given`. `white` is a pixel's largest."""
    values = {k: v for k, v in values.items() if k in given or k not in WITHOUT_RESNET_METHODS}
    if not network.takes_any_size:
        return {"sync_bn": False} | values
    if values.get("channels", 3) not in (1, 3):
        raise InputError(f"{network.source} takes grey or colour images.")
    middle = (white * networks.APPLICATION_MEAN / 255,) if white else None
    return (
        {"sync_bn": False, "channels": 3}
        | ({"mean": middle, "std": middle} if middle else {})
        | values
    )


def large_enough(size: Size, network: KerasNetwork) -> Size:
    least = _SMALLEST_SIDES.get(network.source.removeprefix(networks.APPLICATION), 32)
    return sizes.of(*(max(side, least) for side in sizes.sides(size)))


def refuse_resnet_methods(values: Values) -> None:
    for name, without in WITHOUT_RESNET_METHODS.items():
        if values.get(name) not in (None, without):
            raise InputError(
                f"{name} needs one of this package's own networks, and the model is "
                f"{values['model']}. Pass --{name}={'auto' if without is None else without}."
            )
