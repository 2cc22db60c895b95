"""Plots, as PNG files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.harness.rows import Row

_WRONG_HATCH = "xxxx"


class Bar(NamedTuple):
    length: float
    wrong: bool


Panel = Mapping[str, Mapping[str, Bar]]  # By case, then by contender.


def _draw_bars(axes: Axes, panel: Panel, colors: Mapping[str, str]) -> None:
    for position, bars in enumerate(panel.values()):
        for slot, (name, color) in enumerate(colors.items()):
            if bar := bars.get(name):
                height, hatch = 0.8 / len(colors), _WRONG_HATCH if bar.wrong else None
                axes.barh(
                    position - 0.4 + (slot + 0.5) * height, bar.length, height, color=color, hatch=hatch
                )
    axes.set_yticks(range(len(panel)), list(panel))
    axes.set(ylim=(len(panel) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="x", alpha=0.3)


def plot_bars(panels: Mapping[str, Panel], unit: str, path: Path) -> None:
    """Draws the panels side by side, under their titles."""
    groups = [bars for panel in panels.values() for bars in panel.values()]
    names = dict.fromkeys(name for bars in groups for name in bars)
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    figure = Figure(figsize=(7 * len(panels), 2 + 0.45 * len(groups) / len(panels)), layout="constrained")
    for index, (title, panel) in enumerate(panels.items(), start=1):
        _draw_bars(figure.add_subplot(1, len(panels), index, title=title, xlabel=unit), panel, colors)
    legend = [Patch(color=color, label=name) for name, color in colors.items()]
    if any(bar.wrong for bars in groups for bar in bars.values()):
        legend.append(Patch(facecolor="white", edgecolor="black", hatch=_WRONG_HATCH, label="wrong result"))
    if legend:
        figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    figure.suptitle(jax.devices()[0].device_kind)
    figure.savefig(path, dpi=120)


def plot_race(rows: Sequence[Row], path: Path) -> None:
    panels: dict[str, dict[str, dict[str, Bar]]] = {row.pass_: {} for row in rows}
    for row in rows:
        bars = {name: Bar(entry.tflops, bool(entry.wrong_results)) for name, entry in row.entries.items()}
        panels[row.pass_][row.case] = bars
    plot_bars(panels, "TFLOP/s", path)


def plot_losses(losses: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats a byte", title=jax.devices()[0].device_kind)
    for index, (name, curve) in enumerate(losses.items()):
        # Dashed, or the last curve would hide the ones that it follows.
        axes.plot(range(1, len(curve) + 1), curve, label=name, linestyle=("-", "--", ":")[index % 3])
    axes.legend()
    figure.savefig(path, dpi=120)
