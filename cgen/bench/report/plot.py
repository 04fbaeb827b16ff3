"""The tool-call benchmark as one picture: for each condition, valid calls, right calls and time."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from cgen.bench.report.summary import LABELS, Figures

OURS, THEIRS, INK = "#0b6fb8", "#b4bcc4", "#24292f"
SHARE = "{0.num_true} of {0.count}"  # each bar has its own count, since not every request has an answer key
SHARE_PANELS = (("validates", "Valid calls", SHARE), ("is_right", "Right calls", SHARE))
DECLINE_PANEL = ("declines", "No call where none is due", SHARE)
TIME_PANEL = ("p50_seconds", "Median time of a request", "{0.value:.2f} s (n={0.count})")


def draw(path: Path, title: str, conditions: dict[str, Figures]) -> None:
    heights = [len(figures) for figures in conditions.values()]
    figure = Figure(
        figsize=(10, 0.8 + 0.7 * len(heights) + 0.33 * sum(heights)),
        layout=ConstrainedLayoutEngine(w_pad=0.1, h_pad=0.08),
        facecolor="white",
    )
    figure.suptitle(title, fontsize=13, fontweight="bold", color=INK, parse_math=False)
    figure.supxlabel(
        "Lines are 95% confidence intervals. All rows ran the same requests, or the first of them.",
        fontsize=8,
        color=INK,
    )
    rows = [row for figures in conditions.values() for row in figures.values()]
    shown = [panel for panel in (*SHARE_PANELS, TIME_PANEL) if any(row[panel[0]] for row in rows)] or [DECLINE_PANEL]
    bands = figure.subplots(len(conditions), len(shown), sharey="row", squeeze=False, height_ratios=heights)
    longest = max((time.high for row in rows if (time := row[TIME_PANEL[0]])), default=1)
    for panels, (condition, figures) in zip(bands, conditions.items(), strict=True):
        panels[0].annotate(condition, (0, 1), (0, 22), "axes fraction", "offset points", weight="bold", color=INK)
        for axes, panel in zip(panels, shown, strict=True):
            _bars(axes, figures, *panel, longest if panel is TIME_PANEL else 1)
        labels = [LABELS[row] for row in figures]
        panels[0].set_yticks(range(len(figures)), labels, color=INK)
        panels[0].set_ylim(len(figures) - 0.5, -0.5)
    figure.savefig(path, dpi=160)


def _bars(axes: Any, figures: Figures, measure: str, title: str, form: str, limit: float) -> None:
    for place, (row, measures) in enumerate(figures.items()):
        if estimate := measures[measure]:
            is_ours = row == "cgen"
            axes.barh(place, estimate.value, height=0.68, color=OURS if is_ours else THEIRS)
            axes.hlines(place, estimate.low, estimate.high, color=INK, linewidth=1)
            label, weight = form.format(estimate), "bold" if is_ours else "normal"
            axes.text(estimate.high + 0.02 * limit, place, label, va="center", fontsize=9, color=INK, weight=weight)
    axes.set_title(title, loc="left", fontsize=10, color=INK)
    axes.set(xlim=(0, 1.5 * limit), xticks=[])
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.spines["left"].set_color(THEIRS)
