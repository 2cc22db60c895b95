"""The options of an attention call that are fixed when it is traced."""

import dataclasses
from collections.abc import Hashable

import numpy as np

from jax_fmha._attention.mods.trace import Mods
from jax_fmha._core.backends import BackendOptions


@dataclasses.dataclass(frozen=True)
class Options(BackendOptions):
    """A parameter of every attention primitive."""

    scale: float
    causal: bool
    reproducible: bool
    window: tuple[int, int] | None = None  # Keeps keys from `left` before a row's position to `right` after.
    softcap: float | None = None
    dropout_rate: float = 0.0
    ring_axis: Hashable | None = None  # The axis of `shard_map` that the sequence is sharded over.
    mods: Mods = dataclasses.field(default_factory=Mods)
    page_size: int = 0  # With the operand `page_table`, the key and the value are pools of such pages.
    # The batch and head axes, from the end, that the bias's gradient is summed over.
    bias_sums: tuple[int, ...] = ()
    table_sums: tuple[int, ...] = ()  # Likewise for the tables of `mods`.

    @property
    def dropout_threshold(self) -> int:
        """A weight is kept if its 16 random bits are at least this."""
        return min(int(np.round(self.dropout_rate * 65536)), 65535)

    @property
    def dropout_scale(self) -> float:
        """What a kept weight is multiplied by."""
        return 1 / (1 - self.dropout_rate) if self.dropout_rate < 1 else 0.0
