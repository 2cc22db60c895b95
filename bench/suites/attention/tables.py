"""The docs' tables and plots of the attention races."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from matplotlib.figure import Figure

from bench.harness.plot import draw_bars
from bench.harness.race import Pass
from bench.harness.report import TFLOPS, Line, cell, groups, mean, paragraphs, table, times, title, versus
from bench.harness.results import OURS, Row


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
    several_peers = len({name for row in rows for name in row.peers}) > 1

    def text(row: Row) -> str:
        return ", ".join([versus(row, TFLOPS), *map(title, row.peers[:1] if several_peers else ())])

    sentences = [f"The geometric mean over the {len({row.case for row in rows})} cases is {means(rows)}."]
    # The head dim of most language models.
    training = (row for row in rows if (row.params["head_dim"], row.params["pass"]) == (128, Pass.TRAINING))
    if ratios := [ratio for row in training if (ratio := row.speedup())]:
        sentences.append(
            f"Over the {len(ratios)} training cases at head dim 128 it is **{times(mean(ratios))}**, "
            f"and the lowest ratio is {times(min(ratios))}."
        )
    return [paragraphs(size_table(rows, text), "\n".join(sentences))]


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
        return {title(name): (TFLOPS.of(x), bool(row.wrong_results(name))) for name, x in row.entries.items()}

    panels = {group: {row.case: bars(row) for row in some} for group, some in groups(rows).items()}
    return draw_bars(panels, TFLOPS.title)


def draw_versus(rows: Sequence[Row]) -> Figure:
    """Ours and each case's fastest peer."""

    def leaders(row: Row) -> Row:
        entries = {name: x for name, x in row.entries.items() if name in (OURS, row.fastest_peer)}
        return dataclasses.replace(row, entries=entries)

    return draw([leaders(row) for row in rows])
