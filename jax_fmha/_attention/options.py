"""The options of an attention call that are fixed when it is traced."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from jax_fmha import _extension
from jax_fmha._attention.layout import Layout
from jax_fmha._attention.mods.trace import Mods
from jax_fmha._core.backends import BackendOptions


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    """A parameter of every attention primitive. The kernels' attributes are read from it by name."""

    scale: float
    causal: bool
    reproducible: bool
    # Keeps keys from `left` before a row's position to `right` after. A traced side is unlimited here, and
    # the operand `window` then has both.
    window: tuple[int, int] | None = None
    softcap: float = 0.0  # Zero for none.
    dropout_rate: float = 0.0
    eight_bit: bool = False  # The forward kernel may multiply Q and K in int8.
    ring_axis: Hashable | None = None  # The axis of `shard_map` that the sequence is sharded over.
    mods: Mods = dataclasses.field(default_factory=Mods)
    layout: Layout = dataclasses.field(default_factory=Layout)
    page_size: int = 0  # With the operand `page_table`, the key and the value are pools of such pages.
    value_dim: int = 0  # Unless it is zero, both are one pool, whose first so many columns are the values.
    # For each bias by name, the batch and head axes, from the end, that its gradient is summed over.
    bias_sums: tuple[tuple[str, tuple[int, ...]], ...] = ()
    table_sums: tuple[int, ...] = ()  # Those for all the tables of `mods`.

    @property
    def window_left(self) -> int:
        return self.window[0] if self.window else _extension.UNLIMITED_WINDOW

    @property
    def window_right(self) -> int:
        return self.window[1] if self.window else _extension.UNLIMITED_WINDOW

    @property
    def has_unit_slope(self) -> bool:
        """Whether each final score's derivative by its scaled dot product is 1."""
        return not self.softcap and self.mods.slope is None

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its 16 random bits are at least this."""
        return min(int(np.round(self.dropout_rate * 65536)), 65535)

    @property
    def kept_scale(self) -> float:
        """What a kept weight is multiplied by."""
        return 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0
