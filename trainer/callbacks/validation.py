"""Every `eval_freq` epochs and at the end, all workers score the validation split together."""

from trainer.callbacks.callback import Callback, RunView, Validated
from trainer.config import advice
from trainer.distributed.team import PATIENCE, Team
from trainer.inference.evaluator import Evaluator


class Validation(Callback):
    def __init__(self, evaluator: Evaluator, team: Team) -> None:
        self.evaluator, self.team, self.scored_step = evaluator, team, 0

    def on_start(self, run: RunView) -> Validated | None:
        return self.on_step(run)  # A stop may have cut the last one short.

    def on_step(self, run: RunView) -> Validated | None:
        is_due = run.ended or run.plan.completes(run.step, run.settings.logging.eval_freq)
        if not is_due or run.progress.validated == run.step:
            return None
        team, phase = self.team, f"validating step {run.step}"

        def stops() -> bool:
            team.at(phase)
            return team.cluster.is_chief and team.stop.is_set()

        team.at(phase, PATIENCE)
        if not (scores := self.evaluator(stops)):
            return None
        if run.ended and scores["examples"] and team.cluster.is_chief:
            advice.require_finite(run.settings, run.step, scores["loss"])
        self.scored_step = run.step
        return Validated(scores)

    def on_end(self, run: RunView) -> None:
        """The evaluator's report must be of the weights that the run ends with."""

        def stops() -> bool:
            self.team.at("validating the final weights")
            return False

        if self.scored_step != run.scores["step"]:
            self.team.at("validating the final weights", PATIENCE)
            self.evaluator(stops)
