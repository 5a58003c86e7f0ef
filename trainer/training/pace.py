"""How many steps go into one call to the devices. All workers must agree on that."""

import time

from pipeline.runtime import machine
from trainer.distributed.team import Team
from trainer.training.run import Run

CALL_SECONDS = 0.25  # A stop waits for the call that is under way.
MOST = 32
WARM, TIMED = 2, 3  # The single steps with which a phase begins.


class Pace:
    """For one phase. The chief times its first steps, and tells the others what follows from that.

    The results do not depend on it.
    """

    def __init__(self, run: Run, team: Team, step_bytes: int) -> None:
        self.run, self.team, self.first = run, team, run.progress.step
        self.steps, self._began = 1, 0.0
        # The batches of two calls are held ready.
        self._most = min(machine.memory() // 16 // (2 * step_bytes), MOST)
        self._most = 1 if run.extras.callbacks else self._most  # The user's see every step.

    def update(self) -> None:
        """Call it before each call."""
        run, done = self.run, self.run.progress.step - self.first
        if run.settings.logging.profile or not run.step.loops or done not in (WARM, WARM + TIMED):
            return
        waited = time.perf_counter()
        run.step.done.numpy()  # It waits for the device.
        seconds = run.timing.seconds - run.timing.waiting + time.perf_counter() - waited
        if done == WARM:
            self._began = run.timing.seconds - run.timing.waiting
        else:
            steps = int(CALL_SECONDS * TIMED / (seconds - self._began))
            self.steps = self.team.broadcast(max(min(steps, self._most), 1))[0]


def until_pause(run: Run) -> int:
    """The steps up to the next one after which some callback has work to do."""
    step, plan, own = run.progress.step, run.plan, run.settings.logging
    pauses = [
        (step // every + 1) * every for every in (own.log_steps, own.checkpoint_steps) if every
    ]
    pauses += [plan.next_completing(step, n) for n in (own.eval_freq, own.histogram_freq) if n]
    return min(pauses) - step
