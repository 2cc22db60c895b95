"""The extra time of a kernel's first call: with an empty disk cache, and with the cache that this left."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.suites.attention.cases import Case
from bench.suites.attention.first_call import measure_in_new_process

CASES = [
    Case(batch=2, length=2048, query_heads=8, key_heads=8, head_dim=head_dim, causal=True)
    for head_dim in (64, 128, 256)
]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    record = Record("startup", settings)
    for case in cases:
        with tempfile.TemporaryDirectory() as cache:
            progress(f"{case.name}: cold")
            cold = measure_in_new_process(case, Path(cache))
            progress(f"{case.name}: from the disk cache")
            cached = measure_in_new_process(case, Path(cache))
        for pass_ in cold:
            record.add({"case": case.name, "pass": pass_, "cold": cold[pass_], "cached": cached[pass_]})

    header = ["first call", "pass", "cold, s", "kernels compiled", "cached, ms", "kernels compiled"]
    cells = [
        [
            row["case"],
            row["pass"],
            f"{row['cold']['seconds']:.2f}",
            str(row["cold"]["kernels"]),
            f"{row['cached']['seconds'] * 1e3:.1f}",
            str(row["cached"]["kernels"]),
        ]
        for row in record.rows
    ]
    print_table(header, cells)
    return True
