from pathlib import Path

import numpy as np
import pytest

import trainer
from pipeline.errors import InputError
from tests import support
from trainer import load_config
from trainer.config import recipes


def test_flags_override_the_recipe_which_overrides_the_defaults():
    config = load_config("imagenet", batch_size="512", steps="7")
    assert (config.batch_size, config.schedule, config.seed) == (512, "step", 0)
    assert (config.steps, config.epochs, config.model_dir) == (7, None, "runs/imagenet")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_as_people_type_them(encoding):
    text = (
        "learning_rate: 1e-3  # peak\r\nsteps: 1e4\r\nseed: 010\r\nflip: No\r\ncrop: none\r\n"
        "optimizer: SGD\r\nmodel_dir: 2027-01-02\r\ndecay_at: 0.3, 0.6\r\nprecision: auto\r\n"
    )
    Path("r.yaml").write_bytes(text.encode(encoding))
    assert load_config("r.yaml") == trainer.Config(
        defaults="classic",
        learning_rate=0.001,
        steps=10_000,
        seed=10,
        flip=False,
        crop="none",
        optimizer="sgd",
        model_dir="2027-01-02",
        decay_at=(0.3, 0.6),
    )


def test_a_network_in_yaml():
    Path("tiny.yaml").write_text(support.TINY_YAML)
    assert load_config(model="tiny.yaml").model == support.TINY


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lerning_rate: 1", "no setting 'lerning_rate'. Did you mean learning_rate"),
        ("batch_size: 0", "batch_size must be at least 1"),
        ("batch_size: 2.5", "batch_size must be a whole number"),
        ("learning_rate: nan", "learning_rate must be a number"),
        ("learning_rate: 0,1", "learning_rate must be a number, not '0,1'"),
        ("momentum: 1", "momentum must be below 1"),
        ("beta2:", "beta2 needs a value"),
        ("epochs: [1, 2]", "epochs must be a number"),
        ("optimizer: adamm", "Did you mean adam"),
        ("model: resnet35", "no model 'resnet35'"),
        ("model: absent.yaml", "Cannot read absent.yaml"),
        ("model: {stages: [[1, 8]]}", r"model.stages must be \[blocks, width, stride\]"),
        ("model: {shortcut: skip}", "model.shortcut cannot be 'skip'"),
        ("seed: 1\nseed: 2", "line 2: seed is set twice"),
        ("seed: 1\n\tepochs: 2", "line 2"),
        ("- seed", "setting: value"),
        pytest.param("#" * 2**21, "over 1 MiB", id="huge"),
    ],
)
def test_mistakes_are_named(text, message):
    Path("r.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config("r.yaml")


@pytest.mark.parametrize("name", recipes.names())
def test_every_recipe_runs(name):
    x, y = support.fashion(4)
    own_model = name in ("mnist", "regression")
    smaller = {} if own_model else {"model": support.TINY, "image_size": 16}
    config = load_config(name, steps=2, batch_size=4, **smaller)
    result = trainer.train(config, (x, y + 0.5 if config.task == "regression" else y))
    assert result["step"] == 2 and np.isfinite(result["loss"])
    assert Path(f"runs/{name}/result.json").exists()
