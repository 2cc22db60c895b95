"""Products of float16 activations and quantized weights, against the same products in float16."""

import dataclasses
from collections.abc import Sequence

from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.settings import Settings
from bench.suites.quantized_matmul import report
from bench.suites.quantized_matmul.cases import Format, Product, QuantizedCase, Shape
from bench.suites.quantized_matmul.race import race
from bench.suites.quantized_matmul.rows import Row, geometric_means

FORMATS = (Format("dynamic8", 8, 64), Format("nf4", 4, 64), Format("int8", 8, 128))

_LISTED = [
    Product(shape, rows)
    for shape in (Shape(4096, 4096), Shape(4096, 14336), Shape(8192, 28672))
    for rows in (1, 16, 64, 256, 4096)
]
_NEIGHBOURS = [
    Product(Shape(inputs, outputs), rows, listed=False)
    for inputs, outputs, rows in (
        (4096, 14336, 1024),
        (4096, 14336, 2048),
        (5120, 13824, 4),
        (5120, 13824, 128),
        (7392, 8192, 32),  # No whole number of blocks.
        (4096, 1024, 1),  # Too few outputs to fill the GPU.
        (768, 50257, 8),  # An odd number of outputs.
    )
]
CASES = [QuantizedCase(format, product) for product in _LISTED + _NEIGHBOURS for format in FORMATS]


def run(cases: Sequence[QuantizedCase], settings: Settings) -> bool:
    record = Record("quantized", settings)
    rows: list[Row] = []
    try:
        for row in race(cases, settings):
            rows.append(row)
            means = [dataclasses.asdict(mean) for mean in geometric_means(rows)]
            record.add(row.to_json(), copy_bytes_a_second=row.copy_bandwidth, geometric_means=means)
            progress(f"{len(rows)}/{len(cases)} {report.one_line(row)}")
    finally:
        if rows:
            report.print_race(rows)
            report.plot_race(rows, record.path.with_suffix(".png"))
            progress(f"wrote {record.path} and its plot")
    return all(row.passed for row in rows)
