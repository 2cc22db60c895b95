"""Rows as text: Markdown tables and their cells, and the report of a run."""

import collections
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from bench.harness.results import OURS, Entry, Row

_TITLES = {
    "cudnn": "cuDNN",
    "cublas": "cuBLAS",
    "cublas-fp8": "cuBLAS in FP8",
    "xla": "XLA",
    "fa2": "FA2",
    "fa3": "FA3",
    "fa4": "FA4",
    "tokamax": "Tokamax",
}

Line = tuple[Mapping[str, object], Mapping[str, str]]  # Its labels and its cells, each by column.


class Unit(NamedTuple):
    title: str
    format: str
    of: Callable[[Entry], float]


TFLOPS = Unit("TFLOP/s", ",.0f", lambda entry: entry.figures["flops"] / entry.seconds / 1e12)
GB_A_SECOND = Unit("GB/s", ",.0f", lambda entry: entry.figures["bytes"] / entry.seconds / 1e9)
MILLISECONDS = Unit("ms", ",.2f", lambda entry: entry.seconds * 1e3)
MICROSECONDS = Unit("microseconds", ",.1f", lambda entry: entry.seconds * 1e6)
MIB = Unit("MiB", ",.0f", lambda entry: entry.figures["temporary_bytes"] / 2**20)


def title(name: str) -> str:
    return _TITLES.get(name, name)


def table(lines: Iterable[Line]) -> str:
    """Lines with equal labels are merged. Lines and columns are in the order in which they first appear."""
    merged: dict[tuple, dict[str, str]] = {}
    aligned: dict[str, Callable[[str, int], str]] = {}
    for labels, cells in lines:
        merged.setdefault(tuple(labels.values()), {key: str(x) for key, x in labels.items()}).update(cells)
        aligned |= dict.fromkeys(labels, str.ljust) | dict.fromkeys(cells, str.rjust)
    columns = []
    for key, align in aligned.items():
        head, *body = key, *(line.get(key, "") for line in merged.values())
        width = max(3, len(head), *map(len, body))
        rule = "-" * width if align is str.ljust else "-" * (width - 1) + ":"
        columns.append([align(x, width) for x in (head, rule, *body)])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def cell(row: Row, name: str, unit: Unit) -> str:
    if name not in row.entries:
        return "FAILED" if name.startswith(OURS) and name in row.skipped else "-"
    return f"{unit.of(row.entries[name]):{unit.format}}" + (" †" if row.wrong_results(name) else "")


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def versus(row: Row, unit: Unit) -> str:
    """Our figure, the fastest peer's, and the speedup."""
    return f"{cell(row, OURS, unit)} / {cell(row, row.fastest_peer or '', unit)} ({times(row.speedup())})"


def mean(ratios: Iterable[float | None]) -> float | None:
    """The geometric mean of those that exist."""
    known = [x for x in ratios if x is not None]
    return statistics.geometric_mean(known) if known else None


def groups(rows: Sequence[Row]) -> dict[str, list[Row]]:
    return {row.group: [other for other in rows if other.group == row.group] for row in rows}


def _group_report(group: str, rows: Sequence[Row], unit: Unit) -> str:
    heading = ", ".join(filter(None, (group, unit.title)))
    names = list(dict.fromkeys(name for row in rows for name in (*row.entries, *row.skipped)))
    lines = [({heading: row.case}, {name: cell(row, name, unit) for name in names}) for row in rows]
    ratios = {row.case: ratio for row in rows if (ratio := row.speedup())}
    lines += [({heading: case}, {"speedup": f"{ratio:.3f}"}) for case, ratio in ratios.items()]
    if not ratios:
        return table(lines)
    summary = f"geometric mean {mean(ratios.values()):.3f}, minimum {min(ratios.values()):.3f}"
    return paragraphs(table(lines), f"ours over the fastest peer in {len(ratios)} cases: {summary}")


def report(rows: Sequence[Row], unit: Unit) -> str:
    """Every contender's figure in every row, and then who was left out or wrong."""
    skips = collections.Counter(skip for row in rows for skip in row.skipped.items())
    notes = [f"skipped {name} in {n} of {len(rows)} rows: {reason}" for (name, reason), n in skips.items()]
    for row in rows:
        case = f"{row.case} {row.group}".rstrip()
        notes += (f"{case}: the speedup leaves out {name}" for name in row.unranked if name in row.entries)
        for name in filter(row.wrong_results, row.entries):
            errors = ", ".join(f"{result} {x:.2g}" for result, x in row.wrong_results(name).items())
            notes.append(f"† WRONG: {name} in {case}: relative error of {errors} (limit {row.tolerance})")
    return paragraphs(*(_group_report(*group, unit) for group in groups(rows).items()), "\n".join(notes))
