"""The tool-call benchmark as one picture: for each condition, valid calls, right calls and time."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from bench.report.summary import LABELS, Figures

OURS, THEIRS, INK = "#0b6fb8", "#b4bcc4", "#24292f"
PANELS = (("validates", "Valid calls", "{:.0%}"), ("is_right", "Right calls", "{:.0%}"))
TIME_PANEL = ("p50_seconds", "Median time of a request", "{:.2f} s")


def draw(path: Path, title: str, conditions: dict[str, Figures]) -> None:
    heights = [len(figures) for figures in conditions.values()]
    figure = Figure(
        figsize=(10, 0.8 + 0.7 * len(heights) + 0.33 * sum(heights)),
        layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08),
        facecolor="white",
    )
    figure.suptitle(title, fontsize=13, fontweight="bold", color=INK)
    figure.supxlabel(
        "Lines are 95% confidence intervals; each row ran the first n of the same requests.", fontsize=8, color=INK
    )
    ratios = {"height_ratios": heights, "width_ratios": [1, 1, 1.4]}
    bands = figure.subplots(len(conditions), 3, sharey="row", squeeze=False, gridspec_kw=ratios)
    times = [row[TIME_PANEL[0]] for figures in conditions.values() for row in figures.values()]
    longest = max((time.high for time in times if time), default=1)
    for panels, (condition, figures) in zip(bands, conditions.items(), strict=True):
        panels[0].annotate(condition, (0, 1), (0, 22), "axes fraction", "offset points", weight="bold", color=INK)
        for axes, panel, limit in zip(panels, [*PANELS, TIME_PANEL], [1, 1, longest], strict=True):
            _bars(axes, figures, *panel, limit)
        labels = [f"{LABELS[row]} (n={measures['num_requests']})" for row, measures in figures.items()]
        panels[0].set_yticks(range(len(figures)), labels, color=INK)
        panels[0].set_ylim(len(figures) - 0.5, -0.5)
    figure.savefig(path, dpi=160)


def _bars(axes: Any, figures: Figures, measure: str, title: str, form: str, limit: float) -> None:
    for place, (row, measures) in enumerate(figures.items()):
        if estimate := measures[measure]:
            is_ours = row == "cgen"
            axes.barh(place, estimate.value, height=0.68, color=OURS if is_ours else THEIRS)
            axes.hlines(place, estimate.low, estimate.high, color=INK, linewidth=1)
            label, weight = form.format(estimate.value), "bold" if is_ours else "normal"
            axes.text(estimate.high + 0.02 * limit, place, label, va="center", fontsize=9, color=INK, weight=weight)
    axes.set_title(title, loc="left", fontsize=10, color=INK)
    axes.set(xlim=(0, 1.25 * limit), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(THEIRS)
