"""The operands and options of `quantized_matmul`'s primitive."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_fmha._core.backends import BackendOptions
from jax_fmha._core.sharding import Labels, Shape
from jax_fmha._quantized.layout import Layout

M, INPUTS, OUTPUTS = "m", "inputs", "outputs"


class Operands(NamedTuple):
    """All have equally many batch dims, any of which may have size 1. The last three may be None."""

    x: Any  # [*batch, *m_dims, K]
    codes: Any
    scales: Any
    offsets: Any
    table: Any
    bias: Any

    @property
    def batch(self) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.codes.ndim - 2] for x in self if x is not None))

    @property
    def m_dims(self) -> Shape:
        return self.x.shape[self.codes.ndim - 2 : -1]

    @property
    def m(self) -> int:
        return math.prod(self.m_dims)

    def present(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if x is not None}


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    layout: Layout
    transposed: bool  # Multiplies by the weight's transpose, as the gradient of x does.
    present: tuple[bool, ...] = ()  # For each of the Operands; the primitive gets only these.

    @property
    def n(self) -> int:
        return self.layout.inputs if self.transposed else self.layout.outputs

    def named(self, present: Sequence[Any]) -> Operands:
        """Names the primitive's positional operands, or their avals or tangents."""
        rest = iter(present)
        return Operands(*(next(rest) if is_present else None for is_present in self.present))

    def labels(self, operands: Operands) -> dict[str, Labels]:
        """The axis labels of each operand, and of the result, "y"."""
        batch, m = range(len(operands.batch)), [(M, i) for i in range(len(operands.m_dims))]
        n = INPUTS if self.transposed else OUTPUTS
        return {
            "x": (*batch, *m, self.k_label),
            **dict.fromkeys(("codes", "scales", "offsets"), (*batch, INPUTS, OUTPUTS)),
            "table": (*batch, None),
            "bias": (*batch, n),
            "y": (*batch, *m, n),
        }

    @property
    def k_label(self) -> str:
        return OUTPUTS if self.transposed else INPUTS

    def result_type(self, operands: Operands) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*operands.batch, *operands.m_dims, self.n), operands.x.dtype)
