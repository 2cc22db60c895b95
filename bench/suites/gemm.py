"""The dense product for each dtype, against XLA's own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.checked_rows import Checked, Row, check_and_time, record_rows
from bench.harness.settings import Settings
from bench.harness.table import print_table
from bench.suites.attention.contenders import OURS

CHECKED_ROWS = 32
# Of the norm of the error. TF32 has float16's digits.
TOLERANCES = {"float16": 1e-3, "bfloat16": 8e-3, "float32": 1e-3, "float64": 1e-13, "int8": 0.0}


@dataclasses.dataclass(frozen=True)
class GemmCase:
    dtype: str
    transpose_b: bool
    precision: str = "default"
    size: int = 4096
    transpose_a: bool = False
    atom: str = ""  # Forced, with the shared memory and the copies of the oldest GPU that has it.

    @property
    def name(self) -> str:
        precision = "" if self.precision == "default" else f" {self.precision}"
        product = f"a{'.T' * self.transpose_a}@b{'.T' * self.transpose_b}"
        return f"{self.dtype}{precision} {product} {self.size}^3 {self.atom}".rstrip()

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.precision == "highest" else TOLERANCES[self.dtype]

    def upright(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.T if self.transpose_a else a, b.T if self.transpose_b else b


CASES = [
    GemmCase(dtype, transpose_b, precision)
    for dtype, precision in (*((x, "default") for x in TOLERANCES), ("float32", "highest"))
    for transpose_b in (False, True)
]
CASES += [GemmCase("bfloat16", transpose_b, transpose_a=True) for transpose_b in (False, True)]
CASES += [GemmCase("int8", True, atom="dp4a"), GemmCase("float64", False, atom="fma")]


def _ours(case: GemmCase, a: Array, b: Array) -> Array:
    forced: Any = f"cuda:{case.atom}" if case.atom else None
    return jax_fmha.gemm(
        a,
        b,
        transpose_a=case.transpose_a,
        transpose_b=case.transpose_b,
        precision=case.precision,
        implementation=forced,
    )


def _xla(case: GemmCase, a: Array, b: Array) -> Array:
    sums = jnp.int32 if case.dtype == "int8" else None
    return jnp.dot(*case.upright(a, b), precision=case.precision, preferred_element_type=sums)


def _row(case: GemmCase, settings: Settings) -> Row:
    noise = jax.random.normal(jax.random.key(0), (2, case.size, case.size), jnp.float32)
    a, b = (30 * noise if case.dtype == "int8" else noise).astype(case.dtype)
    rows = slice(None, None, max(case.size // CHECKED_ROWS - 1, 1))
    left, right = case.upright(a, b)
    want = np.asarray(left[rows], np.float64) @ np.asarray(right, np.float64)

    def check(multiply: Callable[[GemmCase, Array, Array], Array]) -> Checked:
        compiled = jax.jit(functools.partial(multiply, case)).lower(a, b).compile()

        def repeat(calls: int) -> None:
            for _ in range(calls):
                result = compiled(a, b)
            result.block_until_ready()

        error = np.linalg.norm(np.asarray(compiled(a, b)[rows], np.float64) - want) / np.linalg.norm(want)
        return Checked(float(error), repeat, 1, a.nbytes + b.nbytes)

    checks = {name: functools.partial(check, multiply) for name, multiply in ((OURS, _ours), ("xla", _xla))}
    return check_and_time(case.name, checks, case.tolerance, settings.rounds)


def _race(cases: Sequence[GemmCase], settings: Settings) -> Iterator[Row]:
    for case in cases:
        with jax.enable_x64(case.dtype == "float64"):
            row = _row(case, settings)
        yield row


def _print(cases: Sequence[GemmCase], rows: Sequence[Row]) -> None:
    def cells(case: GemmCase, row: Row) -> list[str]:
        rates = (
            row.cell(name, lambda x: f"{2 * case.size**3 / x.seconds / 1e12:,.1f}") for name in (OURS, "xla")
        )
        return [row.case, *rates, row.time_ratio("xla", OURS)]

    print_table(["10^12 operations a second", OURS, "xla", "speed-up"], list(map(cells, cases, rows)))


def run(cases: Sequence[GemmCase], settings: Settings) -> bool:
    return record_rows("gemm", _race(cases, settings), functools.partial(_print, cases), settings)
