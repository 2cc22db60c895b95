"""Ragged matmuls with a stack of 4-bit experts, against Tokamax's and XLA's."""

from bench.harness.report import MICROSECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.ragged_matmul.cases import Experts, RaggedCase
from bench.suites.ragged_matmul.race import race_experts

_MANY, _FEW = Experts(128, 2048, 768, chosen=8), Experts(8, 4096, 14336, chosen=2)
_CASES = [
    *(RaggedCase(_MANY, rows) for rows in (8, 512, 16384)),
    *(RaggedCase(_MANY, rows, listed=False, skewed=True) for rows in (512, 16384)),
    *(RaggedCase(_FEW, rows, listed=False) for rows in (2, 2048)),
]


def _line(row: Row) -> Line:
    labels = {
        "experts": "{count} of {k} x {n}".format(**row.params["experts"]),
        "routing": "skewed" if row.params["skewed"] else "even",
        "rows": f"{row.params['rows']:,}",
    }
    cells = {OURS: cell(row, OURS, MICROSECONDS), "Tokamax": "-", "speedup": "-"}
    if tokamax := next((name for name in row.peers if name.startswith("tokamax")), None):
        cells["Tokamax"] = f"{cell(row, tokamax, MICROSECONDS)}, {tokamax.split()[1]}"
        cells["speedup"] = times(row.speedup(over=tokamax))
    return labels, cells | {"`jax.lax.ragged_dot`": cell(row, "xla", MICROSECONDS)}


EXPERTS = Suite(_CASES, race_experts, MICROSECONDS, lambda rows: [table(map(_line, rows))])
