"""Matmuls with the weights of checkpoints, against our own format of as many bits."""

import functools
from collections.abc import Sequence

from bench.harness.report import MICROSECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.quantized_matmul import imported
from bench.suites.quantized_matmul.cases import INT8, NF4, Matmul, QuantizedCase
from bench.suites.quantized_matmul.race import race_matmuls

_BASELINES = {4: NF4, 8: INT8}
_MATMULS = [
    Matmul(m, 4096, n, dtype=dtype)
    for dtype, n in (("float16", 4096), ("float16", 14336), ("bfloat16", 14336))
    for m in (1, 16, 512)
]


def _relative_times(row: Row) -> dict[str, float | None]:
    return {
        format.name: row.speedup(f"{OURS} {_BASELINES[format.bits].name}", over=f"{OURS} {format.name}")
        for format in imported.IMPORTED
        if format.name in row.params["formats"]
    }


def _line(row: Row) -> Line:
    params = row.params
    labels = {"K x N": f"{params['k']} x {params['n']}", "dtype": params["dtype"], "M": params["m"]}
    baselines = [x.name for x in _BASELINES.values() if x.name in params["formats"]]
    cells = {f"`{name}`, us": cell(row, f"{OURS} {name}", MICROSECONDS) for name in baselines}
    return labels, cells | {name: times(x) for name, x in _relative_times(row).items()}


def _tables(rows: Sequence[Row]) -> list[str]:
    known = [(x, name) for row in rows for name, x in _relative_times(row).items() if x]
    highest = {"K x N": "the highest", "dtype": "", "M": ""}, {name: times(x) for x, name in sorted(known)}
    return [table([*map(_line, rows), highest])]


_CASES = [QuantizedCase(x, matmul) for matmul in _MATMULS for x in (NF4, INT8, *imported.IMPORTED)]
IMPORTED = Suite(_CASES, functools.partial(race_matmuls, peers={}), MICROSECONDS, _tables)
