"""Every setting of a run, by group. A field is at once a flag, a YAML key and its help."""

from dataclasses import dataclass
from typing import Literal, Self

from pipeline.images import sizes
from pipeline.images.settings import Augmentation, Preprocessing
from pipeline.images.sizes import Size
from pipeline.loading.settings import InputSettings, LoaderSettings, Sampling
from pipeline.runtime import schema
from pipeline.runtime.schema import Values, derived, optional, parsed_by, setting
from pipeline.sources.settings import DataSettings
from trainer.config import networks
from trainer.config.networks import KerasNetwork, Network


@dataclass(frozen=True, kw_only=True)
class RecipeSettings:
    """How the settings that you leave open are chosen."""

    defaults: Literal["classic", "fast", "finetune", "further"] = derived(
        "The recipe that decides the settings left open. By default finetune with --weights, or "
        "further if they were trained on this data; else fast for up to 100,000 images, unless a "
        "recipe is given.",
        resumable=True,
    )
    gentle_crops: bool = derived(
        "In runs under 100 epochs, make the default crops the gentler the shorter the run."
    )
    reference_batch: int = optional(
        0,
        "The batch size that learning_rate is meant for. At another, the rate follows: in "
        "proportion for sgd, and by the square root for the rest.",
        at_least=1,
        resumable=True,
    )
    base_batch_size: int = optional(
        0,
        "A recipe's batch on a few devices. Unless batch_size is given, it grows to suit more.",
        at_least=1,
        at_most=2**20,
        resumable=True,
    )


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The model, and how it is computed."""

    model: str | Network = derived(
        "A network's name, a YAML file that describes one, keras:NAME or MODULE:FUNCTION. See "
        "docs/models.md. By default that of --weights, else resnet34.",
    )
    weights: str = optional(
        "",
        "Start from these: a run folder, a checkpoint, a .safetensors or .keras file, "
        "or hf:OWNER/NAME.",
    )
    freeze: bool = setting(False, "With --weights, train only the head.")
    zero_init_residual: bool = derived("Start each residual branch at zero.")
    stochastic_depth: float = setting(
        0.0,
        "How often an image skips the last residual branch. It rises to this from 0 in the first.",
        at_least=0,
        below=1,
    )
    sync_bn: bool = derived(
        "Normalise by the statistics of all replicas together. By default only where each has "
        "fewer than 8 images.",
    )
    precision: Literal["float32", "bfloat16", "float16"] = derived(
        "Type of the activations; weights stay float32. By default the quickest that the devices "
        "have: see docs/training.md.",
        resumable=True,
    )
    reduce_precision: Literal["float32", "bfloat16", "float16"] = derived(
        "Type in which gradients are summed over the replicas. By default the same as precision on "
        "several workers, and float32 on one.",
        resumable=True,
    )
    xla: bool = derived(
        "Compile the forward and backward pass. By default on GPUs, unless sync_bn is set.",
        resumable=True,
    )

    @property
    def network(self) -> Network | KerasNetwork:
        return networks.find(self.model)


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """The loss."""

    loss: Literal["softmax", "binary"] = setting(
        "softmax", "The cross-entropy for classes: over all of them, or for each on its own."
    )
    binary_threshold: float = setting(
        0.0,
        "With the binary loss, a mixed label above this becomes 1, and any other 0; 0 keeps them.",
        at_least=0,
        below=1,
    )
    label_smoothing: float = derived(
        "Share of each label that is spread over all classes. The classic default is 0.",
        at_least=0,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The optimizer."""

    optimizer: Literal["sgd", "adam", "adamw", "lamb", "muon"] = derived(
        "The update rule. The classic default is sgd for classes and adam for regression."
    )
    head_rate: float = derived(
        "Multiplies the learning rate of the head. The classic default is 1.", above=0
    )
    momentum: float = derived(
        "Momentum, or beta 1. The classic default is 0.9.", at_least=0, below=1
    )
    nesterov: bool = setting(False, "Nesterov momentum for SGD.")
    beta2: float = setting(0.999, "Adam's beta 2.", at_least=0, below=1)
    epsilon: float = setting(1e-8, "Adam's epsilon.", above=0)
    weight_decay: float = derived(
        "As in PyTorch: times the weight, added to the gradient for sgd and adam, and decoupled "
        "for the rest. By default by the optimizer: see docs/training.md.",
        at_least=0,
    )
    weight_decay_on: Literal["kernels", "conv_kernels", "all"] = setting(
        "kernels", "Which weights decay. Only `all` includes batch norm and biases."
    )
    clip_norm: float = setting(0.0, "Largest global gradient norm; 0 for no limit.", at_least=0)
    ema_decay: float = setting(
        0.0,
        "Score and save a moving average of the weights, with this decay a step; 0 for none.",
        at_least=0,
        below=1,
    )


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings:
    """The run's length, and the learning rate, size and depth along it."""

    epochs: float = optional(
        0.0,
        "Passes over the training split. By default 10 with --weights, 90 from 100,000 images "
        "on, else 30.",
        above=0,
        at_most=10**6,
    )
    steps: int = optional(
        0, "The run's whole length in steps, instead of epochs.", at_least=1, at_most=10**10
    )
    learning_rate: float = derived(
        "The peak rate. By default the recipe's or the optimizer's: see docs/training.md.", above=0
    )
    schedule: Literal["cosine", "linear", "step", "constant"] = derived(
        "How the rate falls after the warm-up. The classic default is cosine."
    )
    warmup: float = derived(
        "Share of the run over which the rate rises from zero. The classic default is 0.05, or 5 "
        "epochs where the batch has grown.",
        at_least=0,
        at_most=1,
    )
    decay_at: tuple[float, ...] = setting(
        (0.5, 0.75), "Shares of the run at which the step schedule drops.", above=0, below=1
    )
    decay_factor: float = setting(0.1, "What each drop multiplies the rate by.", above=0, at_most=1)
    start_size: float = derived(
        "Progressive resizing: the share of image_size to begin with. The classic default is 1.",
        above=0,
        at_most=1,
    )
    resize_at: tuple[float, ...] = derived(
        "Shares of the run at which the size grows, in equal steps. The classic default is "
        "0.5, 0.8.",
        above=0,
        below=1,
    )
    shallow_until: float = derived(
        "Share of the run in which only each stage's first block trains. The others then join, "
        "as the identity. The classic default is 0.",
        at_least=0,
        below=1,
    )
    test_size: Size = parsed_by(
        sizes.parse,
        optional(0, "Size of the images in validation and afterwards. By default image_size."),
    )
    best_metric: str = optional(
        "",
        "The validation score that best.npz and patience go by. By default top1, "
        "mean_average_precision or loss.",
    )
    patience: int = optional(
        0,
        "Stop after so many validations without a gain, and end with the best weights.",
        at_least=1,
    )


@dataclass(frozen=True, kw_only=True)
class DeviceSettings(LoaderSettings):
    """Devices and workers."""

    strategy: Literal["auto", "one_device", "mirrored", "multi_worker"] = setting(
        "auto", "Where to run. All but one_device use every device of every worker.", resumable=True
    )
    cpu_replicas: int = setting(
        1, "Logical CPU devices, where there is no GPU.", at_least=1, at_most=256, resumable=True
    )
    accumulation_steps: int = optional(
        1,
        "Passes that a batch is split into, to save memory. The batch size stays the same. By "
        "default as few as fit.",
        at_least=1,
        resumable=True,
    )
    hang_timeout: float = setting(
        600.0,
        "Seconds without progress after which all workers exit. Start-up gets ten times as long.",
        at_least=1,
        resumable=True,
    )
    join_timeout: float = optional(
        0.0,
        "Seconds to wait for the other workers. By default hang_timeout.",
        above=0,
        resumable=True,
    )


@dataclass(frozen=True, kw_only=True)
class LoggingSettings:
    """The run folder, logs and checkpoints."""

    model_dir: str = derived(
        "The run's folder, which may be in gs:// or s3://. By default runs/<recipe>.",
        resumable=True,
    )
    log_steps: int = derived(
        "Steps between logged lines. By default a hundredth of the run, up to 100.",
        at_least=1,
        resumable=True,
    )
    eval_freq: int = setting(
        1, "Epochs between validations; 0 for the end only.", at_least=0, resumable=True
    )
    histogram_freq: int = setting(
        1, "Epochs between histograms; 0 for none.", at_least=0, resumable=True
    )
    profile: bool = setting(False, "Record ten steps for TensorBoard's profiler.", resumable=True)
    checkpoint_steps: int = setting(
        0, "Steps between checkpoints; 0 to go by time alone.", at_least=0, resumable=True
    )
    checkpoint_seconds: float = setting(
        120.0, "Seconds between checkpoints; 0 to go by steps alone.", at_least=0, resumable=True
    )


@dataclass(frozen=True)
class Settings:
    """A run's settings once `defaults.resolve` has decided them all."""

    data: DataSettings
    model: ModelSettings
    schedule: ScheduleSettings
    optimizer: OptimizerSettings
    loss: LossSettings
    sampling: Sampling
    preprocessing: Preprocessing
    augmentation: Augmentation
    devices: DeviceSettings
    logging: LoggingSettings
    recipe: RecipeSettings

    @classmethod
    def of(cls, values: Values) -> Self:
        return cls(*(schema.build(group, values) for group in GROUPS))

    @property
    def input(self) -> InputSettings:
        return InputSettings(self.sampling, self.preprocessing, self.augmentation)

    def plain(self) -> Values:
        """Flat, as `config.yaml` holds them."""
        return {k: v for group in vars(self).values() for k, v in schema.plain(group).items()}


GROUPS: tuple[type, ...] = tuple(Settings.__annotations__.values())


class Config(schema.flat_class(*GROUPS)):  # type: ignore[misc]
    """What the user gives: a dataclass of every setting, in which those left open are None."""
