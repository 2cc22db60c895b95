"""The dense GEMM for each dtype, against XLA's own."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.harness.race import Checked, Settings, race
from bench.harness.report import TFLOPS, Line, table, versus
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite

CHECKED_ROWS = 32
# Of the norm of the error. TF32 has float16's digits.
TOLERANCES = {
    "float16": 1e-3,
    "bfloat16": 8e-3,
    "float32": 1e-3,
    "float64": 1e-13,
    "int8": 0.0,
    "float8_e4m3fn": 8e-3,
}
RESULT_DTYPES = {"int8": jnp.int32, "float8_e4m3fn": jnp.bfloat16}  # Otherwise the operands'.


@dataclasses.dataclass(frozen=True)
class GemmCase:
    dtype: str
    transpose_b: bool
    precision: str = "default"
    size: int = 4096  # M, N and K.
    transpose_a: bool = False
    atom: str = ""  # An MMA atom to force, with the shared memory and copies of the oldest GPU that has it.

    @property
    def name(self) -> str:
        precision = "" if self.precision == "default" else f" {self.precision}"
        operands = f"a{'.T' * self.transpose_a}@b{'.T' * self.transpose_b}"
        return f"{self.dtype}{precision} {operands} {self.size}^3 {self.atom}".rstrip()

    @property
    def tolerance(self) -> float:
        return 1e-5 if self.precision == "highest" else TOLERANCES[self.dtype]

    def untransposed(self, a: Array, b: Array) -> tuple[Array, Array]:
        return a.T if self.transpose_a else a, b.T if self.transpose_b else b


_CASES = [
    GemmCase(dtype, transpose_b, precision)
    for dtype, precision in (*((x, "default") for x in TOLERANCES), ("float32", "highest"))
    for transpose_b in (False, True)
]
_CASES += [
    GemmCase(dtype, transpose_b, transpose_a=True)
    for dtype in ("bfloat16", "float32", "int8", "float8_e4m3fn")
    for transpose_b in (False, True)
]
_CASES += [GemmCase("int8", True, atom="dp4a"), GemmCase("float64", False, atom="fma")]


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
    result = RESULT_DTYPES.get(case.dtype)
    return jnp.dot(*case.untransposed(a, b), precision=case.precision, preferred_element_type=result)


def _race(case: GemmCase, settings: Settings) -> Row:
    noise = jax.random.normal(jax.random.key(0), (2, case.size, case.size), jnp.float32)
    a, b = (30 * noise if case.dtype == "int8" else noise).astype(case.dtype)
    rows = slice(None, None, max(case.size // CHECKED_ROWS - 1, 1))
    left, right = case.untransposed(a, b)
    want = np.asarray(left[rows], np.float64) @ np.asarray(right, np.float64)
    field = {OURS: _ours, "xla": _xla}

    def check(name: str) -> Checked:
        compiled = jax.jit(functools.partial(field[name], case)).lower(a, b).compile()

        def repeat(calls: int) -> None:
            for _ in range(calls):
                result = compiled(a, b)
            result.block_until_ready()

        error = np.linalg.norm(np.asarray(compiled(a, b)[rows], np.float64) - want) / np.linalg.norm(want)
        return Checked(repeat, {"result": float(error)}, {"flops": 2 * case.size**3})

    return race(Row(case.name, dataclasses.asdict(case), case.tolerance), field, check, settings.rounds)


def _measure(cases: Sequence[GemmCase], settings: Settings) -> Iterator[Row]:
    for case in cases:
        with jax.enable_x64(case.dtype == "float64"):
            row = _race(case, settings)
        yield row


def _line(row: Row) -> Line:
    case = GemmCase(**row.params)
    details = (
        f"`{case.precision}`" if case.precision != "default" else "TF32" if case.dtype == "float32" else "",
        "with `a.T`" if case.transpose_a else "",
        f"forced to `{case.atom}`" if case.atom else "",
    )
    column = "`a @ b.T`" if case.transpose_b else "`a @ b`"
    return {"operands": ", ".join([case.dtype, *filter(None, details)])}, {column: versus(row, TFLOPS)}


GEMM = Suite(_CASES, _measure, TFLOPS, lambda rows: [table(map(_line, rows))])
