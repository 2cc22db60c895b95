"""Matmuls with `precision="8bit"`, against cuBLAS in bfloat16 and in FP8. Ours round x as they run."""

import functools
from collections.abc import Sequence

from bench.harness.report import MICROSECONDS, Line, cell, table, times
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.quantized_matmul.cases import NF4, Format, Matmul, QuantizedCase
from bench.suites.quantized_matmul.contenders import CUBLAS, CUBLAS_FP8, cublas, cublas_fp8
from bench.suites.quantized_matmul.imported import IMPORTED
from bench.suites.quantized_matmul.race import race_matmuls

_ALL_INPUTS = 2**30
# As `quantize` makes them by default, and as checkpoints load. FP8 in blocks of 128 is "fp8" among those.
_DEFAULTS = [Format("int8", 8, 64), Format("fp8-64", 8, 64, "fp8"), Format("int4", 4, 64)]
_OTHERS = [Format(f"{x}-channel", 8, _ALL_INPUTS, x) for x in ("int8", "fp8")] + [*IMPORTED, NF4]


def _cases(formats: Sequence[Format], m: int, k: int, n: int) -> list[QuantizedCase]:
    return [QuantizedCase(x, Matmul(m, k, n, dtype="bfloat16", precision="8bit")) for x in formats]


_CASES = _cases(_DEFAULTS + _OTHERS, 4096, 4096, 14336)
for _sizes in (4096, 4096, 4096), (4096, 14336, 4096), (1024, 4096, 14336), (256, 4096, 14336):
    _CASES += _cases(_DEFAULTS, *_sizes)


def _lines(row: Row) -> list[Line]:
    size = f"{row.params['m']} x {row.params['k']} x {row.params['n']}"
    names = {"cuBLAS, FP8": CUBLAS_FP8} | {f"`{x}`": f"{OURS} {x}" for x in row.params["formats"]}
    cells = {"cuBLAS, bfloat16, us": cell(row, CUBLAS, MICROSECONDS)}
    cells |= {label: times(row.speedup(name, CUBLAS)) for label, name in names.items()}
    return [({"M x K x N": label}, {size: text}) for label, text in cells.items()]


def _tables(rows: Sequence[Row]) -> list[str]:
    return [table(line for row in rows for line in _lines(row))]


_measure = functools.partial(race_matmuls, peers={CUBLAS: cublas, CUBLAS_FP8: cublas_fp8})
W8A8 = Suite(_CASES, _measure, MICROSECONDS, _tables)
