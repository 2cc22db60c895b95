"""Plain and causal attention at 16,384 tokens, and one grouped-query shape."""

from collections.abc import Sequence

from bench import contenders, report
from bench.cases import Case
from bench.plot import plot_race
from bench.progress import progress
from bench.race import race
from bench.record import Record
from bench.rows import Row, summarize
from bench.settings import Settings

TOKENS = 16_384
WIDTH = 2048

CASES = [
    Case(TOKENS // length, length, WIDTH // head_dim, WIDTH // head_dim, head_dim, causal)
    for head_dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16_384)
] + [Case(batch=2, length=8192, query_heads=32, key_heads=8, head_dim=128, causal=True)]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    record, field = Record("dense", settings), contenders.load(settings.peers)
    rows: list[Row] = []
    try:
        for row in race(cases, field, settings):
            rows.append(row)
            record.add(row.to_json(), summary=summarize(rows))
            progress(f"{len(rows)}/{len(cases) * len(settings.passes)} {report.one_line(row)}")
    finally:
        if rows:
            report.print_race(rows, list(field))
            plot_race(rows, record.path.with_suffix(".png"))
            progress(f"wrote {record.path} and its plot")
    return not any(row.entries[contenders.OURS].wrong_results for row in rows)
