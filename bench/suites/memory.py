"""Training at long lengths: the temporary memory that XLA sets aside, beside cuDNN's, and the time."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.progress import progress
from bench.harness.record import Record
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.harness.timing import median_seconds
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import reason_for

CASES = [
    Case(batch=1, length=length, query_heads=16, key_heads=16, head_dim=128, causal=True)
    for length in (32_768, 65_536, 131_072)
]


@jax.jit
def _all_finite(results: Sequence[Array]) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in results]).all()


def _measure(case: Case, settings: Settings) -> dict[str, Any]:
    field = {OURS: contenders.ours} | ({"cudnn": contenders.cudnn} if "cudnn" in settings.peers else {})
    inputs = case.inputs()
    entries: dict[str, dict[str, Any]] = {}
    repeats, skipped = {}, {}
    for name, prepare in field.items():
        try:
            program = prepare(case, Pass.TRAINING)
            runner = program.bind(inputs)
            finite = bool(_all_finite(runner.results()))
        except Exception as error:
            if name == OURS:
                raise
            skipped[name] = reason_for(error)
        else:
            analysis: Any = program.compiled.memory_analysis()
            entries[name] = {"temp_bytes": analysis.temp_size_in_bytes, "finite": finite}
            repeats[name] = runner.repeat
    for name, seconds in median_seconds(repeats, settings.rounds).items():
        entries[name] |= {"seconds": seconds, "tflops": case.flops(Pass.TRAINING) / seconds / 1e12}
    return {"case": case.name, "contenders": entries, "skipped": skipped}


def run(cases: Sequence[Case], settings: Settings) -> bool:
    record = Record("memory", settings)
    for case in cases:
        progress(case.name)
        record.add(_measure(case, settings))

    cells = [
        [
            row["case"],
            name,
            f"{entry['temp_bytes'] / 2**20:,.0f}",
            f"{entry['seconds'] * 1e3:.1f}",
            f"{entry['tflops']:.0f}",
            "yes" if entry["finite"] else "NO",
        ]
        for row in record.rows
        for name, entry in row["contenders"].items()
    ]
    print_table(["training", "contender", "temporary MiB", "ms", "TFLOP/s", "finite"], cells)
    for row in record.rows:
        for name, reason in row["skipped"].items():
            print(f"skipped {name} in {row['case']}: {reason}")
    return all(row["contenders"][OURS]["finite"] for row in record.rows)
