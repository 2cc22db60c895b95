"""The race as text and as a plot."""

import collections
from collections.abc import Sequence
from pathlib import Path

from bench.harness.plot import Bar, plot_bars
from bench.harness.report import print_skips
from bench.harness.table import print_table
from bench.suites.attention.contenders import OURS
from bench.suites.quantized_matmul.contenders import SIXTEEN_BIT
from bench.suites.quantized_matmul.rows import TOLERANCE, Row, geometric_means


def _microseconds(row: Row, name: str) -> str:
    if name not in row.entries:
        return "FAILED" if name == OURS else "-"
    entry = row.entries[name]
    return f"{entry.seconds * 1e6:.1f}" + ("" if entry.correct else " WRONG")


def _our_figures(row: Row) -> dict[str, str]:
    speed_up, share = row.speed_ups.get(OURS), row.bandwidth_share
    return {
        "speed-up": "-" if speed_up is None else f"{speed_up:.2f}x",
        "bandwidth": "-" if share is None else f"{share:.0%}",
        "temporary bytes": f"{row.entries[OURS].temporary_bytes:,}" if OURS in row.entries else "-",
    }


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([OURS, *(name for row in rows for name in row.entries)]))


def _by_format(rows: Sequence[Row]) -> dict[str, list[Row]]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.case.format.name].append(row)
    return groups


def one_line(row: Row) -> str:
    times = "  ".join(f"{name} {_microseconds(row, name)}" for name in _names([row]))
    outcome = row.skipped.get(OURS) or f"speed-up {_our_figures(row)['speed-up']}"
    return f"{row.case.name}, us: {times}  {outcome}"


def _print_means(rows: Sequence[Row]) -> None:
    means = geometric_means(rows)
    if not means:
        return
    shapes, counts = max(mean.shapes for mean in means), sorted({mean.rows for mean in means})
    lines: dict[str, dict[int, str]] = collections.defaultdict(dict)
    for mean in sorted(means, key=lambda mean: mean.contender != OURS):
        fewer = f" (of {mean.shapes})" if mean.shapes < shapes else ""
        lines[f"{mean.contender}, {mean.format}"][mean.rows] = f"{mean.speed_up:.2f}x{fewer}"
        if mean.contender == OURS:
            lines[f"{OURS}, {mean.format}, over cuBLAS"][mean.rows] = f"{mean.over_cublas:.2f}x{fewer}"
    print_table(
        [f"speed-up, geometric mean of {shapes} listed", *(f"M = {count}" for count in counts)],
        [[title, *(cells.get(count, "-") for count in counts)] for title, cells in lines.items()],
    )


def print_race(rows: Sequence[Row]) -> None:
    for format_name, group in _by_format(rows).items():
        names = _names(group)
        cells = [
            [
                row.case.product.name,
                *(_microseconds(row, name) for name in names),
                *_our_figures(row).values(),
            ]
            for row in group
        ]
        print_table([f"{format_name}, microseconds", *names, *_our_figures(group[0])], cells)
    _print_means(rows)
    print(f"\nspeed-up is over the faster of {' and '.join(SIXTEEN_BIT)}")
    print(f"bandwidth is a share of the {rows[0].copy_bandwidth / 1e9:,.0f} GB/s of a copy")
    print_skips([row.skipped for row in rows])
    for row in rows:
        for name, entry in row.entries.items():
            if not entry.correct:
                print(
                    f"WRONG: {name} in {row.case.name}: relative error {entry.error:.2g} (limit {TOLERANCE})"
                )


def _bars(row: Row) -> dict[str, Bar]:
    quantized = {name: speed_up for name, speed_up in row.speed_ups.items() if name not in SIXTEEN_BIT}
    return {name: Bar(speed_up, not row.entries[name].correct) for name, speed_up in quantized.items()}


def plot_race(rows: Sequence[Row], path: Path) -> None:
    panels = {
        format_name: {row.case.product.name: _bars(row) for row in group}
        for format_name, group in _by_format(rows).items()
    }
    plot_bars(panels, "speed-up over float16", path)
