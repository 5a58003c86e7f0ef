"""Reads recipes and network descriptions from YAML, and lays flags over them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import InputError
from pipeline.runtime import schema
from pipeline.runtime.schema import Values, optional, setting
from trainer.config import networks
from trainer.config.networks import NETWORKS, Network
from trainer.config.settings import GROUPS, Config

FOLDER = Path(__file__).parents[2] / "configs"
MAX_BYTES = 2**20
# A shipped recipe's values of these suit only its own optimizer.
TUNED_FOR_OPTIMIZER = ("learning_rate", "reference_batch", "momentum", "weight_decay")
_SUFFIXES = (".yaml", ".yml")


def names() -> list[str]:
    """The recipes that ship with the package."""
    return sorted(path.stem for path in FOLDER.glob("*.yaml"))


@dataclass(frozen=True, kw_only=True)
class CommandFlags:
    """The recipe, and whether to train."""

    config: str = optional("", f"A YAML file of settings, or one of: {', '.join(names())}.")
    dry_run: bool = setting(
        False, "Check the data, settings, memory and write access, print the plan, and stop."
    )


FLAGS = (CommandFlags, *GROUPS)  # Of `trainer.main`.


def load_config(recipe: str | Path | None = None, **overrides: object) -> Config:
    """The defaults, then a recipe's name or file, then `overrides`."""
    values: Values = {}
    if recipe is not None:
        path = require(recipe)
        values = {"model_dir": f"runs/{path.stem}"} | read_yaml(path)
    if recipe == "fast" == overrides.get("defaults", "fast") and not overrides.get("weights"):
        values |= {"defaults": "fast", "shallow_until": None}  # Its depth follows the run's length.
    if "epochs" in overrides or "steps" in overrides:
        values |= {"epochs": None, "steps": None}
    if "learning_rate" in overrides:  # A rate that is given beside a recipe is meant as it is.
        values |= {"reference_batch": None}
    optimizer = schema.check(GROUPS, overrides).get("optimizer")
    if recipe in names() and optimizer not in (None, values.get("optimizer", optimizer)):
        values = {name: value for name, value in values.items() if name not in TUNED_FOR_OPTIMIZER}
    values = schema.check(GROUPS, values | overrides)
    if recipe is not None and "weights" not in values:
        values.setdefault("defaults", "classic")
    if "model" in values:
        values["model"] = load_model(values["model"])
    return Config(**values)


def require(recipe: str | Path) -> Path:
    """The file of a recipe's name or path."""
    path = FOLDER / f"{recipe}.yaml" if recipe in names() else Path(recipe).expanduser()
    if not path.exists():
        hint = "" if path.suffix else schema.suggest(recipe, names())
        raise InputError(f"The recipe {recipe} does not exist. {hint}".strip())
    return path


def shipped(name: str) -> Values:
    """Just what a shipped recipe sets."""
    return schema.check(GROUPS, read_yaml(FOLDER / f"{name}.yaml"))


def recipe_of(flags: Values) -> str | None:
    """Takes `--config` out of a command's flags. With no data or weights, it is the sample's."""
    return flags.pop("config", None if flags.keys() & {"data", "weights"} else "sample")


def load_model(model: str | Network) -> str | Network:
    """A name, a function's place or a description as it is, and a YAML file as its description."""
    if isinstance(model, Network) or model in NETWORKS:
        return model
    if model.startswith(networks.APPLICATION):
        known, name = networks.applications(), model.removeprefix(networks.APPLICATION)
        if not (found := [x for x in known if x.lower() == name.lower()]):
            raise InputError(f"keras.applications has no {name}. {schema.suggest(name, known)}")
        return networks.APPLICATION + found[0]
    if not model.lower().endswith(_SUFFIXES):
        if model in (networks.GIVEN, networks.STORED) or re.fullmatch(r".+:[A-Za-z_][\w.]*", model):
            return model
        raise InputError(f"There is no model {model!r}. {schema.suggest(model, NETWORKS)}")
    return schema.parse(Network, read_yaml(Path(model).expanduser()), "model.")


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that a setting's own type decides what `1e-3` or `no` is."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value} is set twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Values:
    """A mapping of settings, or InputError with the file and the line."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise InputError(f"{path} is over 1 MiB, which no recipe is.")
        values = yaml.load(text, _Loader)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise InputError(f"{path}, line {line}: {error.problem}.") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not YAML text. Save it as UTF-8.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form 'setting: value'.")
    return values
