"""Decides, once, the settings that depend on the data, the weights, the devices or each other.

Each function lays values under those that are already decided, so what the user gave always wins.
"""

import logging
from dataclasses import dataclass, field

from pipeline.errors import InputError
from pipeline.images import sizes
from pipeline.images.settings import Preprocessing
from pipeline.index.dataset import Dataset, pixel_max
from pipeline.loading import survey
from pipeline.runtime import schema
from pipeline.runtime.schema import Values
from pipeline.sources import datasets
from pipeline.storage import store
from trainer.config import batch_size, keras_defaults, networks, precision, recipes
from trainer.config.hardware import Hardware
from trainer.config.networks import KerasNetwork, Network
from trainer.config.plan import Plan
from trainer.config.settings import GROUPS, LossSettings, OptimizerSettings, Settings

log = logging.getLogger(__name__)

FEWEST_FOR_BATCH_NORM = 8
FEWEST_STEPS_TO_GROW = 100
# Staged depth wins short runs, and costs long ones accuracy. In steps at the usual batch size.
SHORT_RUN, LONG_RUN = 1500, 3500
LONGEST_WARMUP = 0.2
CLASSIC: Values = {
    "defaults": "classic",
    "model": "resnet34",
    "zero_init_residual": False,
    "head_rate": 1.0,
    "momentum": 0.9,
    "schedule": "cosine",
    "warmup": 0.05,
    "label_smoothing": 0.0,
    "start_size": 1.0,
    "resize_at": (0.5, 0.8),
    "shallow_until": 0.0,
    "gentle_crops": False,
    "interpolation": "bilinear",
    "accumulation_steps": 1,
}
_BEFORE_THEY_EXISTED = {"reduce_precision": "float32", "shuffle": "global"}
# Each optimizer's rate and weight decay. SGD's rate is for a batch of 256.
_RATES = {
    "sgd": (0.1, 1e-4),
    "adam": (0.001, 0.0),
    "adamw": (0.001, 0.05),
    "lamb": (0.005, 0.02),
    "muon": (0.05, 0.02),
}
# Measured, or chosen for the devices, so a resume keeps the run's own values.
_INHERITED = (
    *("defaults", "precision", "mean", "std"),
    *("sync_bn", "batch_size", "warmup", "shuffle", "image_size", "shallow_until"),
)
# A resume does not need the weights that the run began with.
_OF_THE_WEIGHTS = (
    *("model", "channels", "center_crop", "interpolation"),
    *("crop", "flip", "min_crop_area", "crop_padding"),
)
# What the recipe `further` takes over from the run that made the weights.
_FURTHER = (
    *schema.fields(OptimizerSettings, LossSettings),
    *("learning_rate", "reference_batch", "base_batch_size", "balance", "stochastic_depth"),
    *("randaugment", "randaugment_ops", "color_jitter", "random_erasing", "mixup", "cutmix"),
)
FURTHER_RATE = 0.1


@dataclass(frozen=True)
class StartingPoint:
    """What `--weights` means for the settings.

    `keeps_statistics` says that the mean and std suit this data's pixels. `crops` holds the crops
    and flips of the run that made the weights, and its image size, if they suit this data. `recipe`
    is from `for_going_further`, if that run learned the same from some of these images.
    """

    network: Network | KerasNetwork
    preprocessing: Preprocessing
    keeps_statistics: bool
    crops: Values
    recipe: Values = field(default_factory=dict)


def for_going_further(run: Settings) -> Values:
    """A run at its full rate would first undo what it has learned. A frozen one has no rate."""
    share, batch = 1 if run.recipe.defaults == "further" else FURTHER_RATE, run.sampling.batch_size
    values = run.plain() | {"reference_batch": batch, "base_batch_size": batch}
    values["learning_rate"] *= share
    return {} if run.model.freeze else {name: values[name] for name in _FURTHER}


def model_dir(given: Values) -> str:
    """The run's folder, in a form that means the same from any working folder."""
    usual = "runs/finetune" if "weights" in given else "runs/default"
    return store.locate(given.get("model_dir", usual))


def stored(settings: Values) -> Settings:
    """A run's recorded settings. One that the record lacks had its classic value."""
    return Settings.of(CLASSIC | _BEFORE_THEY_EXISTED | schema.check(GROUPS, settings))


def inherited(given: Values, earlier: Settings, everything: bool, hardware: Hardware) -> Values:
    """`given`, and what a resume keeps: `everything` where the run began under other defaults."""
    values = schema.check(GROUPS, earlier.plain())
    names = {*_INHERITED, *(_OF_THE_WEIGHTS if "weights" in given else ())}
    if earlier.recipe.defaults == "further":
        names |= values.keys() & _FURTHER
    if isinstance(network := earlier.model.network, KerasNetwork) and network.is_code:
        names -= {"model"}  # Only the user ever names code.
    if everything:
        names |= schema.fixed(values, *GROUPS).keys() - {"weights", "epochs", "steps"}
    if not precision.is_native(earlier.model.precision, hardware):
        names -= {"precision"}
    # It may be that there is none.
    also: Values = {"pixel_range": earlier.preprocessing.pixel_range}
    passes, pairs = earlier.devices.accumulation_steps, earlier.augmentation.mixes
    if batch_size.divides(earlier.sampling.batch_size, hardware.replicas, passes, pairs):
        also["accumulation_steps"] = passes  # Batch norm then sees the same images at a time.
    return {name: values[name] for name in names} | also | given


def resolve(
    given: Values,
    dataset: Dataset,
    of_task: Values,
    hardware: Hardware,
    start: StartingPoint | None = None,
    kept: Values | None = None,
) -> Settings:
    """`of_task` holds the task's defaults, and `kept` what `inherited` gives a resumed run."""
    examples = len(dataset.train)
    values = _with_weights(kept or given, start) if start else kept or given
    if isinstance(network := _network(CLASSIC | values), KerasNetwork):
        of_task = keras_defaults.usual_recipe(of_task, network)
    goes_on = (
        start and start.recipe and (isinstance(network, KerasNetwork) or network == start.network)
    )
    usual = "further" if goes_on else "finetune" if "weights" in given else of_task["defaults"]
    values = _with_recipe(values, usual, start.recipe if start else {})
    if isinstance(network, KerasNetwork):
        values = keras_defaults.apply(values, kept or given, network, pixel_max(dataset.train))
    values = CLASSIC | of_task | {"epochs": 90.0 if examples >= 100_000 else 30.0} | values
    base = values.get("base_batch_size") or survey.batch_size(examples)
    values = {"batch_size": batch_size.suited(values, base, hardware.replicas, examples)} | values
    plan = Plan.of(values["epochs"], values.get("steps", 0), values["batch_size"], examples)
    epochs = plan.epoch(plan.steps)
    # A batch that the user gives beside no recipe has no usual size to be compared with.
    has_grown = plan.batch_size >= 2 * base and (
        "base_batch_size" in values or "batch_size" not in given
    )
    if has_grown and "warmup" not in (kept or given):
        long_warmup = round(min(batch_size.WARMUP_EPOCHS / epochs, LONGEST_WARMUP), 4)
        values["warmup"] = max(values["warmup"], long_warmup)
    if "shallow_until" not in (kept or given):
        values["shallow_until"] = _faded(values["shallow_until"], epochs * examples / base)
    # Batch norm's statistics would not catch up, or the run might stop before it has grown.
    if plan.steps < FEWEST_STEPS_TO_GROW or "patience" in values:
        values |= {k: (kept or given).get(k, CLASSIC[k]) for k in ("start_size", "shallow_until")}
    if start and start.crops:
        values = _with_crops(values, start, is_area_given="min_crop_area" in given)
    strength = min(epochs / 100, 1) ** 0.25 if values["gentle_crops"] else 1
    center_crop = (start and start.preprocessing.center_crop) or survey.CENTER_CROP
    usual_size = start.preprocessing.image_size if start else 0
    values = survey.defaults_for(dataset, values, strength, center_crop, usual_size)
    if isinstance(network, KerasNetwork) and network.takes_any_size and "image_size" not in given:
        values["image_size"] = keras_defaults.large_enough(values["image_size"], network)
    values = _with_rates(values, grown_from=base if has_grown else 0)
    values = {"log_steps": min(max(plan.steps // 100, 1), 100), "task": dataset.task} | values
    return _checked(Settings.of(_for_hardware(_in_stored_form(values), hardware)), dataset)


def check_devices(settings: Settings, replicas: int, begun: bool) -> None:
    """Refuses a batch that does not divide, and warns of one that starves batch norm."""
    batch, passes = settings.sampling.batch_size, settings.devices.accumulation_steps
    batch_size.check(batch, replicas, passes, settings.augmentation.mixes, begun)
    model, together = settings.model, batch // passes
    seen = together if model.sync_bn else together // replicas
    if model.network.normalize and not model.freeze and seen < FEWEST_FOR_BATCH_NORM:
        log.warning(
            "Batch norm sees only %d images at a time, which costs accuracy. In a new run, raise "
            "--batch_size%s.",
            seen,
            ", or pass --sync_bn --noxla" if seen < together else "",
        )


def _faded(share: float, steps: float) -> float:
    """All of `share` in a short run, falling evenly to none in a long one."""
    return round(share * min(max((LONG_RUN - steps) / (LONG_RUN - SHORT_RUN), 0.0), 1.0), 2)


def _with_weights(values: Values, start: StartingPoint) -> Values:
    own = start.preprocessing
    values = {"model": networks.as_setting(start.network)} | values
    networks.check_deepening(start.network, _network(values))
    if values.get("channels", own.channels) != own.channels:
        raise InputError(f"channels is {values['channels']}, but the weights take {own.channels}.")
    names = ["channels", "interpolation"] + ["mean", "std"] * start.keeps_statistics
    # Other images may have another shape, of the same area.
    names += ["image_size"] * bool(start.recipe or start.crops or not start.network.takes_any_size)
    names += ["pixel_range"] * bool(own.pixel_range)
    return {name: getattr(own, name) for name in names} | values


def _with_recipe(values: Values, usual: str, of_the_weights: Values) -> Values:
    name = values.get("defaults", usual)
    recipe = {} if name == "classic" else recipes.shipped(name)
    recipe = (schema.check(GROUPS, of_the_weights) if name == "further" else {}) | recipe
    if values.get("optimizer") not in (None, recipe.get("optimizer")):
        recipe = {k: v for k, v in recipe.items() if k not in recipes.TUNED_FOR_OPTIMIZER}
    if "learning_rate" in values:  # A rate that is given is meant as it is.
        recipe.pop("reference_batch", None)
    return recipe | {"defaults": name} | values


def _with_crops(values: Values, start: StartingPoint, is_area_given: bool) -> Values:
    own = start.crops
    new, old = (min(sizes.sides(x["image_size"])) for x in (values, own))
    padding = own["crop_padding"] * new // old
    values = {"crop": own["crop"], "flip": own["flip"], "crop_padding": padding} | values
    if not is_area_given and own["min_crop_area"] > values.get("min_crop_area", 0):
        values["min_crop_area"] = own["min_crop_area"]  # It is gentler than the recipe's.
    same = {"center_crop": start.preprocessing.center_crop} if values["crop"] == own["crop"] else {}
    return same | values


def _with_rates(values: Values, grown_from: int) -> Values:
    """The rate follows the batch, from the one that it was meant for."""
    usual_rate, usual_decay = _RATES[values["optimizer"]]
    is_sgd, batch = values["optimizer"] == "sgd", values["batch_size"]
    rate, reference = values.get("learning_rate"), values.get("reference_batch")
    if not rate:
        rate, reference = usual_rate, reference or (256 if is_sgd else grown_from)
    if reference and reference != batch:
        rate = rate * batch / reference if is_sgd else rate * (batch / reference) ** 0.5
    scaled = {"reference_batch": batch} if "reference_batch" in values else {}
    return {"weight_decay": usual_decay} | values | {"learning_rate": rate} | scaled


def _in_stored_form(values: Values) -> Values:
    """Paths and files mean the same from anywhere, and what has no effect is not recorded."""
    values = values | {"model": recipes.load_model(values["model"]), "model_dir": model_dir(values)}
    if "steps" in values:
        del values["epochs"]
    for name in values.keys() & {"data", "validation_data"}:
        values[name] = datasets.locate(values[name])
    if values.keys() >= {"data", "labels"}:
        values["labels"] = datasets.locate_labels(values["labels"], values["data"])
    if "weights" in values:
        values["shallow_until"] = 0.0  # It would skip trained blocks.
    return values


def _for_hardware(values: Values, hardware: Hardware) -> Values:
    each = values["batch_size"] // values["accumulation_steps"] // hardware.replicas
    starves = _network(values).normalize and not values["freeze"] and each < FEWEST_FOR_BATCH_NORM
    values = {"sync_bn": starves and hardware.replicas > 1 and not values.get("xla")} | values
    values = {
        "precision": precision.quickest(_network(values), hardware),
        "xla": hardware.on_gpu and not values["sync_bn"],
    } | values
    return {"reduce_precision": values["precision"] if hardware.workers > 1 else "float32"} | values


def _network(values: Values) -> Network | KerasNetwork:
    return networks.find(recipes.load_model(values["model"]))


def refuse_contradictions(values: Values) -> None:
    """Those that show without the data and the devices."""
    if values.get("xla") and values.get("sync_bn"):
        raise InputError("XLA cannot compile the all-reduce inside sync_bn. Pass --noxla.")
    if values.get("freeze") and not values.get("weights"):
        raise InputError("--freeze keeps trained weights as they are, so it needs --weights.")
    if len(values.get("resize_at", ())) > 8:
        raise InputError("resize_at takes at most 8 values, since each size is compiled anew.")
    if values.get("patience") and values.get("eval_freq") == 0:
        raise InputError("--patience counts validations, so --eval_freq must be at least 1.")
    if (
        values.get("model")
        and isinstance(values["model"], str)
        and values["model"] not in networks.NETWORKS
    ):
        keras_defaults.refuse_resnet_methods(values)


def _checked(settings: Settings, dataset: Dataset) -> Settings:
    model, size = settings.model, settings.preprocessing.image_size
    refuse_contradictions(settings.plain())
    networks.check_size(model.network, size, settings.schedule.test_size or size)
    if settings.schedule.patience and not len(dataset.validation):
        raise InputError("--patience goes by a validation split, and the data has none.")
    if settings.sampling.balance and not dataset.classes:
        raise InputError("--balance is for classes, but the data has values.")
    return settings
