"""The study's figures as Markdown tables, and the groupings that the plots share."""

import math
from collections.abc import Sequence

import numpy as np

from pipeline.runtime.text import markdown_table
from trainer.study.runs import Outcome, Outcomes


def by_depth(outcomes: Outcomes) -> dict[tuple[str, int], list[Outcome]]:
    """The main runs: for each kind and depth, those of all seeds."""
    groups: dict[tuple[str, int], list[Outcome]] = {}
    for trial, outcome in outcomes.items():
        if trial.normalize and trial.family == "convolutional" and not trial.base:
            groups.setdefault((trial.kind, trial.depth), []).append(outcome)
    return dict(sorted(groups.items()))


def deepest(outcomes: Outcomes) -> list[Outcome]:
    """One run of the greatest depth for each kind, with batch norm and then without."""
    depth = max(trial.depth for trial in outcomes)
    return [o for t, o in outcomes.items() if t.depth == depth and not t.seed and not t.base]


def target_loss(outcomes: Outcomes) -> float:
    """The training loss that the runs of the least depth have a third of the way through."""
    groups = by_depth(outcomes)
    least = min(depth for _, depth in groups)
    runs = [run for (_, depth), group in groups.items() if depth == least for run in group]
    losses = [run.training[len(run.training) // 3]["loss"] for run in runs if not run.diverged]
    return float(np.mean(losses)) if losses else math.nan


def report(outcomes: Outcomes) -> str:
    target = target_loss(outcomes)
    depth_rows = (
        [
            kind,
            depth,
            _spread([run.training_error for run in runs]),
            _spread([run.test_error for run in runs]),
            _steps_to(target, runs),
        ]
        for (kind, depth), runs in by_depth(outcomes).items()
    )
    gradient_rows = (
        [
            run.trial.kind,
            "yes" if run.trial.normalize else "no",
            *_first_and_last_layers(run),
            _spread([run.test_error]),
        ]
        for run in deepest(outcomes)
    )
    deepening_rows = (
        [
            trial.family,
            trial.kind,
            f"{trial.base.depth} to {trial.depth}",
            *(
                _spread([x])
                for x in (outcomes[trial.base].test_error, run.error_at_start, run.test_error)
            ),
        ]
        for trial, run in outcomes.items()
        if trial.base
    )
    errors = ["Training error, %", "Test error, %"]
    norms = [
        "First layer's gradient, step 1",
        "Last layer's",
        "First layer's, at the end",
        "Last layer's",
    ]
    moments = ["Test error before, %", "Once deepened", "Trained on"]
    return "\n".join(
        [
            markdown_table(
                ["Network", "Depth", *errors, f"Steps to a loss of {target:.2f}"], depth_rows
            ),
            markdown_table(["Deepest network", "Batch norm", *norms, errors[1]], gradient_rows),
            markdown_table(["Layers", "Network", "Depth", *moments], deepening_rows),
        ]
    )


def _first_and_last_layers(run: Outcome) -> list[str]:
    steps = sorted(run.gradient_norms)
    if not steps:
        return ["diverged"] * 4
    start, end = (
        [f"{run.gradient_norms[step][layer]:.3g}" for layer in (0, -1)]
        for step in (steps[0], steps[-1])
    )
    return start + (["diverged"] * 2 if run.diverged else end)


def _steps_to(target: float, runs: list[Outcome]) -> str:
    firsts = [next((x["step"] for x in run.training if x["loss"] <= target), None) for run in runs]
    reached = [step for step in firsts if step]
    missed = f"never in {len(runs) - len(reached)} of {len(runs)}" if None in firsts else ""
    return ", ".join(filter(None, [_spread(reached, 0) if reached else "", missed]))


def _spread(values: Sequence[float], digits: int = 1) -> str:
    """The mean, and the standard deviation if there are several."""
    finite = [value for value in values if math.isfinite(value)]
    if not finite:
        return "diverged"
    text = f"{np.mean(finite):.{digits}f}"
    text += f" ± {np.std(finite, ddof=1):.{digits}f}" if len(finite) > 1 else ""
    return text + (f", {len(values) - len(finite)} diverged" if len(finite) < len(values) else "")
