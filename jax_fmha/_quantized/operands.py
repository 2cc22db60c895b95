"""The operands and options of the product's primitive."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax_fmha._backends import BackendOptions
from jax_fmha._quantized.layout import Layout


class Operands(NamedTuple):
    """Each has a leading batch dim, of size 1 where one serves every batch. The last three may be None."""

    x: Any  # [batch, ..., depth]
    codes: Any
    scales: Any
    offsets: Any
    table: Any
    bias: Any

    @property
    def batches(self) -> int:
        return next((x.shape[0] for x in self if x is not None and x.shape[0] != 1), 1)

    @property
    def tokens(self) -> int:
        return math.prod(self.x.shape[1:-1])


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    layout: Layout
    transposed: bool  # Multiplies by the weight's transpose, as the gradient of x does.
    present: tuple[bool, ...] = ()  # For each of the Operands; the primitive gets only these.

    @property
    def results(self) -> int:
        return self.layout.inputs if self.transposed else self.layout.outputs

    def named(self, present: Sequence[Any]) -> Operands:
        """Names the primitive's operands, or anything that there is one of for each."""
        rest = iter(present)
        return Operands(*(next(rest) if is_present else None for is_present in self.present))
