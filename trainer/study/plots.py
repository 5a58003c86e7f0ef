"""One picture for each of the study's four experiments."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from trainer.study import table
from trainer.study.runs import Outcome, Outcomes

COLOURS = {"plain": "#d55e00", "residual": "#0072b2"}


def save_all(outcomes: Outcomes, folder: Path) -> None:
    for draw in (degradation, gradients, identity, speed):
        figure = Figure((9, 3.4), dpi=90, layout="constrained")
        draw(figure, outcomes)
        entries = figure.axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=4, frameon=False)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.savefig(folder / f"{draw.__name__}.png")


def degradation(figure: Figure, outcomes: Outcomes) -> None:
    """Error by depth: a dot for each seed, and a line through their means."""
    groups = table.by_depth(outcomes)
    depths = sorted({depth for _, depth in groups})
    for axes, split in zip(figure.subplots(1, 2, sharey=True), ("training", "test"), strict=True):
        for kind, colour in COLOURS.items():
            errors = [[getattr(run, f"{split}_error") for run in groups[kind, d]] for d in depths]
            axes.plot(depths, np.mean(errors, 1), color=colour, label=kind)
            axes.plot(depths, errors, ".", color=colour)
        axes.set(title=f"{split.capitalize()} error, %", xlabel="layers", xticks=depths)


def gradients(figure: Figure, outcomes: Outcomes) -> None:
    """The norm of each kernel's gradient in the deepest networks, at three moments."""
    runs = table.deepest(outcomes)
    steps = sorted({step for run in runs for step in run.gradient_norms}) or [1]
    moments = sorted({steps[0], steps[:2][-1], steps[-1]})
    panels = figure.subplots(1, len(moments), sharey=True, squeeze=False)[0]
    for axes, step in zip(panels, moments, strict=True):
        for run in runs:
            norms, trial = run.gradient_norms.get(step, []), run.trial
            label = trial.kind + ("" if trial.normalize else ", no batch norm")
            style = "-" if trial.normalize else ":"
            axes.plot(
                range(1, len(norms) + 1), norms, style, color=COLOURS[trial.kind], label=label
            )
        axes.set(title=f"Gradient norm at step {step}", xlabel="layer", yscale="log")


def identity(figure: Figure, outcomes: Outcomes) -> None:
    """Test error of a shallow network, the moment that it is deepened, and its training on."""
    for axes, family in zip(
        figure.subplots(1, 2, sharey=True), ("convolutional", "dense"), strict=True
    ):
        for trial, run in outcomes.items():
            if trial.base and trial.family == family:
                before = _errors(outcomes[trial.base])
                joined = max(before, default=0)
                after = {joined + step: error for step, error in _errors(run).items()}
                steps = [*before, joined, *after]
                errors = [*before.values(), run.error_at_start, *after.values()]
                axes.plot(steps, errors, ".-", color=COLOURS[trial.kind], label=trial.kind)
                title = f"{family.capitalize()}, from {trial.base.depth} layers to {trial.depth}"
                axes.set(title=title, xlabel="step", ylabel="test error, %")


def speed(figure: Figure, outcomes: Outcomes) -> None:
    """Training loss for each depth, with a line for each seed."""
    groups = table.by_depth(outcomes)
    depths = sorted({depth for _, depth in groups})
    panels: dict[int, Axes] = dict(
        zip(depths, figure.subplots(1, len(depths), sharey=True), strict=True)
    )
    for (kind, depth), runs in groups.items():
        for run in runs:
            steps, losses = ([line[key] for line in run.training] for key in ("step", "loss"))
            label = None if run.trial.seed else kind
            panels[depth].plot(steps, losses, color=COLOURS[kind], linewidth=1, label=label)
    for depth, axes in panels.items():
        axes.axhline(table.target_loss(outcomes), color="grey", linestyle=":")
        axes.set(title=f"Training loss, {depth} layers", xlabel="step")


def _errors(run: Outcome) -> dict[int, float]:
    return {line["step"]: 100 - 100 * line["top1"] for line in run.validation}
