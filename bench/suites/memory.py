"""Training at long lengths: the temporary memory that XLA sets aside, beside cuDNN's, and the time."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.race import Checked, Pass, Settings, race
from bench.harness.report import MIB, MILLISECONDS, TFLOPS, cell, table, title
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite, each_case
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case
from jax_fmha._measure.timing import temporary_bytes

_CASES = [
    Case(batch=1, length=length, query_heads=16, key_heads=16, head_dim=128, causal=True)
    for length in (32_768, 65_536, 131_072)
]


@jax.jit
def _all_finite(results: Sequence[Array]) -> Array:
    return jnp.stack([jnp.isfinite(x).all() for x in results]).all()


def _race(case: Case, settings: Settings) -> Row:
    field = {OURS: contenders.ours} | settings.chosen({"cudnn": contenders.cudnn})
    inputs = case.inputs()

    def check(name: str) -> Checked:
        program = field[name](case, Pass.TRAINING)
        runner = program.bind(inputs)
        errors = {"results": 0.0 if _all_finite(runner.results()) else math.inf}  # There is no reference.
        figures = {"temporary_bytes": temporary_bytes(program.compiled), "flops": case.flops(Pass.TRAINING)}
        return Checked(runner.repeat, errors, figures)

    return race(Row(case.name, case.params, tolerance=0), field, check, settings.rounds)


def _tables(rows: Sequence[Row]) -> list[str]:
    lines = (
        ({"T": f"{row.params['length']:,}"}, {f"{title(name)}, {unit.title}": cell(row, name, unit)})
        for row in rows
        for unit in (MIB, MILLISECONDS)
        for name in row.entries
    )
    return [table(lines)]


MEMORY = Suite(_CASES, each_case(_race), TFLOPS, _tables)
