"""Builds the kernels' scalar SSA code; cpp/attention/host/plan/mod_code.h defines its text format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_fmha._attention.mods.program import ARGS

MAX_LINES = 2000
BOOL, INT32, FLOAT32 = np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32)
TYPE_NAMES = {
    "bool": "bool",
    **{f"{kind}{bits}": f"{kind[0]}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f32"},
}


class Scalar(NamedTuple):
    line: int
    dtype: np.dtype  # Every float is held as float32.


Line = tuple[str | int | Scalar, ...]  # An operation's name, its types and numbers, and its operands.


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def too_long(role: str) -> ValueError:
    return ValueError(
        f"{role} can take {MAX_LINES} scalar operations for each score, but takes more; compute the rest "
        "beforehand, as an array that it indexes"
    )


class Code:
    """A list of instructions, with common subexpressions eliminated."""

    def __init__(self, role: str) -> None:
        self.role = role
        self.lines: list[Line] = [(name,) for name in ARGS]
        self.inputs = {name: Scalar(i, FLOAT32 if name == "score" else INT32) for i, name in enumerate(ARGS)}
        self.constants: dict[Scalar, Any] = {}
        self.distances: dict[Scalar, Scalar] = {}  # From `abs(x)` to x, where that is `p - j` or `j - p`.
        self._numbers: dict[Line, int] = {}
        self._from_score = {self.inputs["score"].line}
        # The tangent of a constant. Unlike 0.0, it stays zero when multiplied by infinity.
        self.symbolic_zero = self(FLOAT32, "same", self.constant(0, FLOAT32))

    def __call__(self, dtype: Any, *line: str | int | Scalar) -> Scalar:
        if line not in self._numbers:
            if len(self.lines) == MAX_LINES:
                raise too_long(self.role)
            if any(isinstance(x, Scalar) and self.depends_on_score(x) for x in line):
                self._from_score.add(len(self.lines))
            self._numbers[line] = len(self.lines)
            self.lines.append(line)
        return Scalar(self._numbers[line], FLOAT32 if is_float(dtype) else np.dtype(dtype))

    def depends_on_score(self, x: Scalar) -> bool:
        return x.line in self._from_score

    def constant(self, value: Any, dtype: Any) -> Scalar:
        with np.errstate(over="ignore"):
            held = np.asarray(value).astype(dtype).astype(FLOAT32 if is_float(dtype) else dtype)
        scalar = self(dtype, "constant", TYPE_NAMES[held.dtype.name], int(held.view(f"u{held.itemsize}")))
        self.constants[scalar] = held[()]
        return scalar

    def text(self, results: Sequence[Scalar]) -> str:
        """Serializes the lines that `results` depend on. The code's value is the last result."""
        needed = {x.line for x in results} | set(range(len(ARGS)))
        for number in reversed(range(len(self.lines))):
            if number in needed:
                needed.update(x.line for x in self.lines[number] if isinstance(x, Scalar))
        names = {number: f"v{i}" for i, number in enumerate(sorted(needed))}
        lines = [*(self.lines[number] for number in list(names)[len(ARGS) :]), ("same", results[-1])]
        return ";".join(
            " ".join(names[x.line] if isinstance(x, Scalar) else str(x) for x in line) for line in lines
        )
