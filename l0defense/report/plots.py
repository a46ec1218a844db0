"""Plots. They do not use pyplot, so no global backend is selected."""

import io
import math
import textwrap
from collections.abc import Sequence
from statistics import median_low
from typing import Any

from matplotlib import colormaps, rc_context
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from matplotlib.transforms import offset_copy
from torch import Tensor

from l0defense.evaluation.results import EvaluationResult
from l0defense.evaluation.sparsity import SparsityChoice
from l0defense.report.collection import Reports, collect_results
from l0defense.report.curves import BOUNDS, UNAWARE_LOSS, Curve, Panel, iterate_curves, list_panels
from l0defense.threats import create_threat

CORRECT_COLOUR, WRONG_COLOUR = "#146c2e", "#b3261e"
PANEL_WIDTH, PANEL_HEIGHT, LEGEND_LINE_HEIGHT = 4.6, 3.4, 0.19  # Inches.
MAX_COLUMN_COUNT = 3
MAX_LINEAR_RATIO = 10  # Of the largest budget to the median one. Above it, the budget axis is logarithmic.
MAX_LEGEND_LINE_LENGTH = 50
INTERVAL_SPACING, MAX_INTERVAL_SPREAD = 4.0, 24.0  # Points.


def render_figure(figure: Figure, file_format: str, metadata: dict[str, str] | None = None, dpi: int = 120) -> bytes:
    """Text stays text in an SVG, and a PDF embeds TrueType fonts, because publishers reject Type 3."""
    file = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "pdf.fonttype": 42}):
        figure.savefig(file, format=file_format, dpi=dpi, metadata=metadata)
    return file.getvalue()


def _style_axes(axes: Any, x_label: str, y_label: str, as_percent: bool = True) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    if as_percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))


def get_model_colour(index: int) -> str:
    """The ten dark colours of ``tab20``, then the ten light ones."""
    return to_hex(colormaps["tab20"](2 * index % 20 + index // 10 % 2))


def _get_panel_labels(panel: Panel) -> tuple[str, str, str]:
    """The title and the labels of the x and y axes."""
    title = "Bounds on the robust accuracy" if panel.kind == BOUNDS else "Attacker unaware of the defence"
    return title, create_threat(panel.norm, 1).axis_label, "Loss" if panel.kind == UNAWARE_LOSS else "Accuracy"


def describe_panel(panel: Panel) -> str:
    title, x_label, y_label = _get_panel_labels(panel)
    return f"{title}. Vertical axis: {y_label}. Horizontal axis: {x_label}."


def _draw_panel(axes: Any, panel: Panel, curves: Sequence[tuple[int, Curve]]) -> None:
    """Intervals at one budget are spread sideways. ``curves`` pairs each curve with the index of its model."""
    intervals: dict[float, list[tuple[str, list[float]]]] = {}
    for index, curve in curves:
        axes.plot(*zip(*curve.points, strict=True), color=get_model_colour(index), **curve.style)
        for budget, score in curve.scores:
            axes.plot(budget, score.accuracy, marker="o", markersize=3.5, color=get_model_colour(index))
            intervals.setdefault(budget, []).append((get_model_colour(index), score.interval))
    for budget, group in intervals.items():
        spacing = min(INTERVAL_SPACING, MAX_INTERVAL_SPREAD / len(group))
        for position, (colour, interval) in enumerate(group):
            offset = spacing * (position - (len(group) - 1) / 2)
            transform = offset_copy(axes.transData, axes.figure, offset, units="points")
            axes.plot([budget, budget], interval, "_-", markersize=3.5, linewidth=1, color=colour, transform=transform)
    title, x_label, y_label = _get_panel_labels(panel)
    budgets = [budget for _, curve in curves for budget, _ in curve.points if budget] or [1]
    _style_axes(axes, x_label, y_label, panel.kind != UNAWARE_LOSS)
    axes.update_datalim([(0, 0)])  # The margin above the largest loss is then relative to 0.
    axes.set_title(title, fontsize=10)
    axes.set_ylim(0, None if panel.kind == UNAWARE_LOSS else 1.02)
    is_integer = isinstance(create_threat(panel.norm, 1).budget, int)
    if is_integer and max(budgets) > MAX_LINEAR_RATIO * median_low(budgets):
        axes.set_xscale("symlog", linthresh=1, linscale=0.3, subs=range(2, 10))
        axes.set(xlim=(0, 1.3 * max(budgets)), xlabel=f"{x_label} (logarithmic)")
        axes.xaxis.set_major_formatter("{x:,.0f}")
    else:
        axes.set_xlim(-0.02 * max(budgets), 1.07 * max(budgets))
        axes.xaxis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10], integer=is_integer))


def plot_panels(results: Sequence[EvaluationResult], panels: Sequence[Panel], name_models: bool = True) -> Figure:
    """A colour identifies the model, and a line style the kind of measurement."""
    curves = [(index, x) for index, result in enumerate(results) for x in iterate_curves(result) if x.panel in panels]
    legend: list[tuple[str, dict[str, Any]]] = [
        (textwrap.fill(result.name, MAX_LEGEND_LINE_LENGTH), {"color": get_model_colour(index), "linewidth": 6})
        for index, result in enumerate(results if name_models else ())
    ]
    legend += {curve.label: {"color": "0.2", **curve.style} for _, curve in curves}.items()
    column_count = min(MAX_COLUMN_COUNT, len(panels))
    row_count, line_count = math.ceil(len(panels) / column_count), sum(text.count("\n") + 1 for text, _ in legend)
    height = PANEL_HEIGHT * row_count + LEGEND_LINE_HEIGHT * math.ceil(line_count / column_count)
    figure = Figure((PANEL_WIDTH * column_count, height), layout="constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(row_count, column_count, number)
        _draw_panel(axes, panel, [(index, curve) for index, curve in curves if curve.panel == panel])
    handles = [Line2D([], [], **style) for _, style in legend]
    legend_box = figure.legend(
        handles, ["-"] * len(legend), loc="outside lower center", ncols=column_count, frameon=False, fontsize=9
    )
    # The labels are set afterwards, because matplotlib before 3.10 drops one that starts with an underscore.
    for text, (label, _) in zip(legend_box.get_texts(), legend, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return figure


def plot_results(reports: Reports) -> Figure:
    """Accuracy against budget with one panel per norm, and the accuracy and loss under an unaware attacker."""
    results = collect_results(reports)
    return plot_panels(results, list_panels(results))


def plot_certificates(result: EvaluationResult, audit: EvaluationResult, clean: Tensor, attacked: Tensor) -> Figure:
    """The grey images of ``audit`` before and after its attack, beside the certified accuracy of ``result``."""
    figure, run = Figure((11.5, 3.5), layout="constrained"), audit.adaptive[0]
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=[2.1, 1])[0]
    radii = audit.certified.radii if audit.certified else []
    for index, (top, bottom) in enumerate(left.subplots(2, len(clean), squeeze=False).T):
        top.set_title(f"{audit.get_class_name(audit.clean.predictions[index])}\nradius {radii[index]}", fontsize=10)
        colour = CORRECT_COLOUR if run.predictions[index] == audit.labels[index] else WRONG_COLOUR
        bottom.set_title(audit.get_class_name(run.predictions[index]), fontsize=10, color=colour)
        for axes, images, label in ((top, clean, "original"), (bottom, attacked, f"{run.threat} changed")):
            axes.imshow(images[index, 0].numpy(), cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[], ylabel="" if index else label)
    axes, curve = right.subplots(), next(iterate_curves(result))
    axes.plot(*zip(*curve.points, strict=True), **curve.style)
    axes.set(ylim=(0, 1), title=f"Proved correct, of {len(result.labels)} images")
    _style_axes(axes, run.threat.to_threat().axis_label, "")
    return figure


def plot_sparsity_choice(choice: SparsityChoice) -> Figure:
    """Energy kept against k, and clean accuracy and recovery error against k for each t."""
    figure = Figure((12, 3.8), layout="constrained")
    y_labels = {
        "energy": "Energy kept",
        "accuracy": "Clean accuracy",
        "error": f"Error with {choice.pixels} random pixels",
    }
    k_values, t_values = sorted({cell.k for cell in choice.cells}), sorted({cell.t for cell in choice.cells})
    for axes, (metric, y_label) in zip(figure.subplots(1, 3), y_labels.items(), strict=True):
        for t in t_values[: 1 if metric == "energy" else None]:
            points = [(cell.k, getattr(cell, metric)) for cell in choice.cells if cell.t == t]
            axes.semilogx(*zip(*points, strict=True), "o-", label=f"t = {t}")
        axes.plot(choice.suggestion.k, getattr(choice.suggestion, metric), "k*", ms=14, label="suggested")
        axes.minorticks_off()
        axes.set_xticks(k_values, map(str, k_values))
        if metric == "accuracy":
            axes.axhline(choice.bare_accuracy, color="grey", ls=":", label="no defence")
            axes.legend(frameon=False)
        _style_axes(axes, "k", y_label)
    return figure
