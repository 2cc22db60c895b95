"""Plots, as PNG files."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from bench.rows import Row

_WRONG_HATCH = "xxxx"


def _draw_bars(axes: Axes, rows: Sequence[Row], colors: Mapping[str, str]) -> None:
    height = 0.8 / len(colors)
    for position, row in enumerate(rows):
        for slot, (name, color) in enumerate(colors.items()):
            if entry := row.entries.get(name):
                hatch = _WRONG_HATCH if entry.wrong_results else None
                axes.barh(
                    position - 0.4 + (slot + 0.5) * height, entry.tflops, height, color=color, hatch=hatch
                )
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.set(title=rows[0].pass_, xlabel="TFLOP/s", ylim=(len(rows) - 0.5, -0.5), axisbelow=True)
    axes.grid(axis="x", alpha=0.3)


def plot_race(rows: Sequence[Row], path: Path) -> None:
    passes = dict.fromkeys(row.pass_ for row in rows)
    names = dict.fromkeys(name for row in rows for name in row.entries)
    colors = {name: f"C{index}" for index, name in enumerate(names)}
    figure = Figure(figsize=(7 * len(passes), 2 + 0.45 * len(rows) / len(passes)), layout="constrained")
    for index, pass_ in enumerate(passes, start=1):
        _draw_bars(figure.add_subplot(1, len(passes), index), [r for r in rows if r.pass_ is pass_], colors)
    legend = [Patch(color=color, label=name) for name, color in colors.items()]
    if any(entry.wrong_results for row in rows for entry in row.entries.values()):
        legend.append(Patch(facecolor="white", edgecolor="black", hatch=_WRONG_HATCH, label="wrong result"))
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend))
    figure.suptitle(jax.devices()[0].device_kind)
    figure.savefig(path, dpi=120)


def plot_losses(losses: Mapping[str, Sequence[float]], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="loss, nats a byte", title=jax.devices()[0].device_kind)
    for index, (name, curve) in enumerate(losses.items()):
        # Dashed, or the last curve would hide the ones that it follows.
        axes.plot(range(1, len(curve) + 1), curve, label=name, linestyle=("-", "--", ":")[index % 3])
    axes.legend()
    figure.savefig(path, dpi=120)
