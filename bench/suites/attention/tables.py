"""The docs' tables and plots of the attention races."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from matplotlib.figure import Figure

from bench.harness.plot import draw_bars
from bench.harness.report import TFLOPS, Line, cell, groups, mean, paragraphs, table, times, title, versus
from bench.harness.results import Row


def cost(row: Row) -> str:
    """What our time adds to the other contender's."""
    return f"{1 / speedup - 1:.0%}" if (speedup := row.speedup()) else "-"


def means(rows: Sequence[Row]) -> str:
    by_group = groups(rows).values()
    return " and ".join(f"**{times(mean(map(Row.speedup, x)))}** {x[0].params['pass']}" for x in by_group)


def size_table(rows: Sequence[Row], text: Callable[[Row], str]) -> str:
    """A line for each head dim and length, and a column for each pass and mask."""

    def line(row: Row) -> Line:
        case = row.params
        grouped = ", GQA" if case["key_heads"] != case["query_heads"] else ""
        column = case["pass"] + (", causal" if "causal" in case else "")
        return {"H": f"{case['head_dim']}{grouped}", "T": case["length"]}, {column: text(row)}

    return table(map(line, sorted(rows, key=lambda row: (row.group, "causal" in row.params))))


def by_size(rows: Sequence[Row]) -> list[str]:
    def count(rows: Sequence[Row]) -> int:
        return len({row.case for row in rows})

    sentences = [f"The geometric mean over the {count(rows)} cases is {means(rows)}."]
    for peer in sorted({name for row in rows for name in row.peers}):
        if count(some := [row for row in rows if peer in row.entries]) < count(rows):
            sentences.append(f"Over the {count(some)} cases with {title(peer)} it is {means(some)}.")
    return [paragraphs(size_table(rows, lambda row: versus(row, TFLOPS)), "\n".join(sentences))]


def _case_lines(row: Row) -> Iterator[Line]:
    label = row.params.get("label", row.params["dtype"])
    variants = {label: dataclasses.replace(row, unranked=[])}
    if row.unranked:
        variants[f"{label}, fused peers only"] = row
    for label, shown in variants.items():
        peers = [name for name in shown.peers if name not in shown.unranked]
        others = (f"{title(name)} {cell(row, name, TFLOPS)}" for name in peers[1:])
        text = ", ".join([versus(shown, TFLOPS), *map(title, peers[:1])])
        yield {"case": label, "shape": row.params["shape"]}, {row.group: "; ".join([text, *others])}


def by_case(rows: Sequence[Row]) -> list[str]:
    return [table(line for row in rows for line in _case_lines(row))]


def draw(rows: Sequence[Row]) -> Figure:
    def bars(row: Row) -> dict[str, tuple[float, bool]]:
        return {name: (TFLOPS.of(x), bool(row.wrong_results(name))) for name, x in row.entries.items()}

    panels = {group: {row.case: bars(row) for row in some} for group, some in groups(rows).items()}
    return draw_bars(panels, TFLOPS.title)
