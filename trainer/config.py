"""Every setting of a run. A field is at once a flag, a YAML key and its help."""

from dataclasses import dataclass
from typing import Literal

from pipeline.schema import setting
from pipeline.settings import InputSettings
from trainer.networks import Network


@dataclass(frozen=True, kw_only=True)
class Config(InputSettings):
    """The input settings and those below. `defaults.resolve` fills in what is left at None."""

    model: str | Network = setting(
        "resnet34", "A network's name, or a YAML file that describes one. See docs/models.md."
    )
    zero_init_residual: bool = setting(False, "Start each residual branch at zero.")

    epochs: float | None = setting(
        None,
        "Passes over the training split. By default 90 from 100,000 images on, else 30.",
        above=0,
        at_most=10**6,
    )
    steps: int | None = setting(
        None, "The run's whole length in steps, instead of epochs.", at_least=1, at_most=10**10
    )
    optimizer: Literal["sgd", "adam", "adamw"] | None = setting(
        None, "The update rule. By default sgd for classes and adam for regression."
    )
    learning_rate: float | None = setting(
        None, "The peak rate. By default 0.1 x batch_size / 256 for sgd, else 0.001.", above=0
    )
    momentum: float = setting(0.9, "SGD's momentum, and Adam's beta 1.", at_least=0, below=1)
    nesterov: bool = setting(False, "Nesterov momentum for SGD.")
    beta2: float = setting(0.999, "Adam's beta 2.", at_least=0, below=1)
    epsilon: float = setting(1e-8, "Adam's epsilon.", above=0)
    schedule: Literal["cosine", "linear", "step", "constant"] = setting(
        "cosine", "How the rate falls after the warm-up."
    )
    warmup: float = setting(
        0.05, "Share of the run over which the rate rises from zero.", at_least=0, at_most=1
    )
    decay_at: tuple[float, ...] = setting(
        (0.5, 0.75), "Shares of the run at which the step schedule drops.", above=0, below=1
    )
    decay_factor: float = setting(0.1, "What each drop multiplies the rate by.", above=0, at_most=1)
    weight_decay: float | None = setting(
        None,
        "As in PyTorch: times the weight, added to the gradient for sgd and adam, and decoupled "
        "for adamw. By default 0.0001 for sgd, 0 for adam and 0.05 for adamw.",
        at_least=0,
    )
    weight_decay_on: Literal["kernels", "conv_kernels", "all"] = setting(
        "kernels", "Which weights decay. Only `all` includes batch norm and biases."
    )
    label_smoothing: float = setting(
        0.0, "Share of each label that is spread over all classes.", at_least=0, below=1
    )
    clip_norm: float = setting(0.0, "Largest global gradient norm; 0 for no limit.", at_least=0)
    sync_bn: bool = setting(False, "Normalise by the statistics of all replicas together.")
    precision: Literal["float32", "bfloat16", "float16"] | None = setting(
        None,
        "Type of the activations; weights stay float32. By default bfloat16 on GPUs that have "
        "it, float16 on other GPUs and float32 on CPUs.",
    )

    strategy: Literal["auto", "one_device", "mirrored", "multi_worker"] = setting(
        "auto", "Where to run. All but one_device use every device of every worker.", resumable=True
    )
    cpu_replicas: int = setting(
        1, "Logical CPU devices, where there is no GPU.", at_least=1, at_most=256, resumable=True
    )
    accumulation_steps: int = setting(
        1,
        "Passes that a batch is split into, to save memory. The batch size stays the same.",
        at_least=1,
        resumable=True,
    )
    xla: bool | None = setting(
        None,
        "Compile the forward and backward pass. By default on GPUs, unless sync_bn is set.",
        resumable=True,
    )

    hang_timeout: float = setting(
        600.0,
        "Seconds without progress after which all workers exit. Start-up gets ten times as long.",
        at_least=1,
        resumable=True,
    )
    join_timeout: float | None = setting(
        None,
        "Seconds to wait for the other workers. By default hang_timeout.",
        above=0,
        resumable=True,
    )

    model_dir: str | None = setting(
        None, "The run's folder, or gs://BUCKET/PATH. By default runs/<recipe>.", resumable=True
    )
    log_steps: int | None = setting(
        None,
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
    checkpoint_steps: int = setting(
        0, "Steps between checkpoints; 0 to go by time alone.", at_least=0, resumable=True
    )
    checkpoint_seconds: float = setting(
        120.0, "Seconds between checkpoints; 0 to go by steps alone.", at_least=0, resumable=True
    )
