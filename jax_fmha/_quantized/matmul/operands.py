"""The operands and options of the primitive behind `quantized_matmul` and `quantized_ragged_dot`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters.mlir import LoweringRuleContext

from jax_fmha._core.backends import BackendOptions
from jax_fmha._core.sharding import Labels, Shape
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import MATRIX_FIELDS, Stored, stored_of

M, INPUTS, OUTPUTS = "m", "inputs", "outputs"


class Operands(NamedTuple):
    """All have equally many batch dims, any of which may have size 1. Most may be None.

    In a ragged matmul the last batch dim is that of the groups, and has size 1 in x and in y.
    """

    x: Any  # [*batch, *m_dims, K]
    codes: Any
    scales: Any
    offsets: Any = None
    table: Any = None
    zero_points: Any = None
    output_scales: Any = None
    input_order: Any = None
    group_sizes: Any = None  # [*batch]
    group_starts: Any = None  # Only for a shard of the groups, whose first does not start at row 0.
    bias: Any = None

    @property
    def weight(self) -> Stored:
        return stored_of(self)

    @property
    def is_ragged(self) -> bool:
        return self.group_sizes is not None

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
    format: str
    layout: Layout
    transposed: bool  # Multiplies by the weight's transpose, as the gradient of x does.
    eight_bit: bool = False  # Whether x may be rounded to 8 bits.
    present: tuple[bool, ...] = ()  # For each of the Operands; the primitive gets only these.
    # Known only when lowering, and None for an exported program. It may choose a route, for speed alone.
    on_hopper: bool | None = True

    def for_lowering(self, context: LoweringRuleContext) -> Self:
        """An exported program must suit any GPU. Otherwise it is Hopper unless another GPU is there, so that
        a program that is lowered for `precompile` without one has every kernel that any GPU would call."""
        module: Any = context.module_context
        device = module.backend and module.backend.devices()[0]
        is_hopper = getattr(device, "compute_capability", "9.0") == "9.0"
        on_hopper = None if module.lowering_parameters.for_export else is_hopper
        return dataclasses.replace(super().for_lowering(context), on_hopper=on_hopper)

    @property
    def unrounded(self) -> Self:
        """For derivatives. Rounding is not linear, and its own derivative is zero."""
        return dataclasses.replace(self, eight_bit=False)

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
        rows: Labels = (None,) if operands.is_ragged else tuple(m)  # Groups count the rows from the first.
        n = INPUTS if self.transposed else OUTPUTS
        return {
            "x": (*batch, *rows, self.k_label),
            **dict.fromkeys(MATRIX_FIELDS, (*batch, INPUTS, OUTPUTS)),
            **dict.fromkeys(("group_sizes", "group_starts"), tuple(batch)),
            **dict.fromkeys(("table", "input_order"), (*batch, None)),
            "bias": (*batch, n),
            "y": (*batch, *rows, n),
        }

    @property
    def k_label(self) -> str:
        return OUTPUTS if self.transposed else INPUTS

    def result_type(self, operands: Operands) -> jax.ShapeDtypeStruct:
        batch = (*operands.batch[:-1], 1) if operands.is_ragged else operands.batch
        return jax.ShapeDtypeStruct((*batch, *operands.m_dims, self.n), operands.x.dtype)


Matmul = Callable[[Operands, Options], Array]
