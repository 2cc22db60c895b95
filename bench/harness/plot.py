"""Plots, as PNG files."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness.results import Result, Row

_WRONG_HATCH = "xxxx"

Draw = Callable[[Sequence[Row]], Figure]
Panel = Mapping[str, Mapping[str, tuple[float, bool]]]  # By case and contender: a length, and if it is wrong.


def _draw_panel(axes: Axes, panel: Panel, colors: Mapping[str, str]) -> None:
    height = 0.8 / max([1, *map(len, panel.values())])
    for position, bars in enumerate(panel.values()):
        for index, (name, (length, wrong)) in enumerate(bars.items()):
            y = position - 0.4 + (index + 0.5) * height
            axes.barh(y, length, height, color=colors[name], hatch=_WRONG_HATCH if wrong else None)
    axes.set_yticks(range(len(panel)), list(panel))
    axes.set(ylim=(len(panel) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="x", alpha=0.3)


def draw_bars(panels: Mapping[str, Panel], unit: str) -> Figure:
    """Draws the panels side by side, under their titles."""
    groups = [bars for panel in panels.values() for bars in panel.values()]
    names = dict.fromkeys(name for bars in groups for name in bars)
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    figure = Figure(figsize=(7 * len(panels), 2 + 0.45 * len(groups) / len(panels)), layout="constrained")
    for index, (title, panel) in enumerate(panels.items(), start=1):
        _draw_panel(figure.add_subplot(1, len(panels), index, title=title, xlabel=unit), panel, colors)
    legend = [Patch(color=color, label=name) for name, color in colors.items()]
    if any(wrong for bars in groups for _, wrong in bars.values()):
        legend.append(Patch(facecolor="white", edgecolor="black", hatch=_WRONG_HATCH, label="wrong result"))
    if legend:
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    return figure


def digest(result: Result) -> str:
    """A PNG's bytes vary with matplotlib's version, so its metadata names the result that it shows."""
    return hashlib.sha256(result.to_json().encode()).hexdigest()


def save_plot(result: Result, draw: Draw, path: Path) -> None:
    figure = draw(result.rows)
    figure.suptitle(result.environment["device"])
    figure.savefig(path, dpi=120, metadata={"Source": digest(result)})
