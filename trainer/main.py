"""Trains an image model, or resumes the run in --model_dir.

  python -m trainer.main --data=my_photos                       # from a folder for each class
  python -m trainer.main --data=my_photos --weights=hf:timm/resnet34.a1_in1k    # fine-tunes
  python -m trainer.main --config=imagenet --data=/imagenet --strategy=mirrored # a recipe

Flags override the recipe, and the recipe overrides the defaults. Without --data, --weights or
--config, it trains on a built-in sample.
"""

from pipeline.runtime import command
from pipeline.runtime.schema import Values
from trainer import load_config, train
from trainer.config.recipes import FLAGS, recipe_of
from trainer.training.api import plan

COMMON = (
    *("data", "config", "weights", "model", "model_dir", "epochs"),
    *("batch_size", "learning_rate", "image_size", "holdout", "strategy", "seed", "dry_run"),
)


def main(given: Values) -> None:
    is_dry = given.pop("dry_run", False)
    config = load_config(recipe_of(given), **given)
    if is_dry:
        print(plan(config))
    else:
        train(config)


if __name__ == "__main__":
    command.run(main, __doc__, FLAGS, COMMON)
