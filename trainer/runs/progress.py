"""How far a run has come."""

from dataclasses import dataclass, field

from trainer.tasks.task import Scores


@dataclass(frozen=True)
class Progress:
    """A checkpoint holds it, and `step` is the input's whole state."""

    step: int = 0
    train_seconds: float = 0.0
    learning_rate: float = 0.0
    validation: Scores = field(default_factory=dict)  # The last one, with its step.
    best: Scores = field(default_factory=dict)
    since_best: int = 0  # Validations without a gain.

    @property
    def validated(self) -> int:
        return self.validation.get("step", 0)
