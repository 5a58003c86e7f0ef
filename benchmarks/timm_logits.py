"""Our networks beside timm's of the same names: python -m benchmarks.timm_logits

Random weights go through `--format=safetensors`. timm loads them into its named network, and also
as a folder. It prints timm's logits, which are `tests/timm_logits.json`.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness
from pipeline.images.settings import Preprocessing
from pipeline.runtime import machine

NAMES = ("resnet18d", "seresnet18", "resnet50d", "seresnext50_32x4d", "wide_resnet50_2")
SHAPE, CLASSES = (2, 37, 50, 3), ("a", "b", "c", "d")


def ours(name: str, folder: str) -> list[float]:
    """Writes the folder and the input, and returns the logits of what is read back from it."""
    machine.import_tensorflow()
    from trainer.config.networks import NETWORKS
    from trainer.inference import folding
    from trainer.inference.formats import timm_folder
    from trainer.models.blocks import by_name
    from trainer.models.builder import build_model
    from trainer.tasks.classification import Classification
    from trainer.weights import published
    from trainer.weights.trained import TrainedModel

    rng, network = np.random.default_rng(0), NETWORKS[name]
    arrays = {
        key: x.numpy()
        if key.endswith("kernel")
        else rng.uniform(0.4, 0.9, x.shape) - 0.65 * key.endswith(("beta", "mean", "bias"))
        for key, x in by_name(build_model(network, 32, 3, len(CLASSES)).weights).items()
    }
    own = Preprocessing(
        image_size="37x50", channels=3, center_crop=0, mean=(0,), std=(1,), interpolation="bilinear"
    )
    (path := Path(folder)).mkdir()
    timm_folder.write(TrainedModel(network, own, 255, Classification(CLASSES), arrays), path, {})
    np.save(path / "input.npy", x := rng.standard_normal(SHAPE, np.float32))
    trained = TrainedModel.of(published.read(path / published.WEIGHTS), {})
    assert trained.network == network
    return folding.forward(trained)(x).numpy().ravel().tolist()


def main(names: list[str]) -> None:
    found = {}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            own = ours(name, folder := f"{scratch}/folder")
            found[name], loaded = harness.call(
                "torch", "benchmarks.peers.timm_inference:of_folder", name, folder
            )
        differences = (
            np.abs(np.subtract(x, own)).max() / np.abs(own).max() for x in (found[name], loaded)
        )
        print(name, *(f"{x:.1e}" for x in differences), file=sys.stderr)
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:] or list(NAMES))
