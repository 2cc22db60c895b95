"""The attention call that the user describes, and random inputs for it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._measure.arrays import noise

Arrays = dict[str, Array]  # By the names of `attention`'s arguments.
OPERANDS = "query", "key", "value"


@dataclasses.dataclass(frozen=True)
class Problem:
    """The fields have the names of the command's flags."""

    batch: int
    length: int
    key_length: int
    heads: int
    key_heads: int
    head_dim: int
    value_dim: int
    dtype: str
    causal: bool
    window: tuple[int, int] | None
    segments: int | None
    padding: float
    bias: bool
    alibi: bool
    softcap: float | None
    sinks: bool
    dropout: float
    precision: str | None
    reproducible: bool

    def __post_init__(self) -> None:
        if self.heads % self.key_heads:
            raise ValueError(
                f"--heads must be a multiple of --key-heads, {self.key_heads}, but got {self.heads}"
            )
        if self.uses_positions and self.length > self.key_length:
            raise ValueError(
                "with --causal, --window or --alibi the queries are the keys' last positions, so "
                "--key-length must be at least --length"
            )
        if self.segments and self.length != self.key_length:
            raise ValueError("--segments packs one sequence for self-attention, so leave --key-length out")

    @property
    def uses_positions(self) -> bool:
        return self.causal or self.window is not None or self.alibi

    @property
    def has_offset(self) -> bool:
        """Whether the queries follow cached keys."""
        return self.uses_positions and self.length < self.key_length

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.length * self.key_length

    def options(self) -> dict[str, Any]:
        """The arguments of `attention` that are not arrays."""
        return {
            "is_causal": self.causal,
            "local_window_size": self.window,
            "softcap": self.softcap,
            "dropout_rate": self.dropout,
            "precision": self.precision,
            "reproducible": self.reproducible,
        }

    def arrays(self) -> Arrays:
        keys = self.batch, self.key_length, self.key_heads
        arrays = {
            "query": noise(0, self.dtype, self.batch, self.length, self.heads, self.head_dim),
            "key": noise(1, self.dtype, *keys, self.head_dim),
            "value": noise(2, self.dtype, *keys, self.value_dim),
            **{name: jnp.asarray(x, jnp.int32) for name, x in self._positions().items()},
        }
        if self.bias:
            arrays["bias"] = noise(3, self.dtype, 1, self.heads, self.length, self.key_length)
        if self.alibi:
            arrays["alibi_slopes"] = jnp.float32(2 ** (-8 * np.arange(1, self.heads + 1) / self.heads))
        if self.sinks:
            arrays["sinks"] = noise(4, "float32", self.heads)
        if self.dropout:
            arrays["dropout_rng"] = jax.random.key(5)
        return arrays

    def output_gradient(self) -> Array:
        return noise(6, self.dtype, self.batch, self.length, self.heads, self.value_dim)

    def _positions(self) -> dict[str, np.ndarray]:
        # The examples' shares of padding are spread evenly around their mean, as widely as fits from 0 to 1.
        spread = (2 * np.arange(self.batch) + 1) / self.batch - 1
        shares = self.padding + spread * min(self.padding, 1 - self.padding)
        lengths = np.round((1 - shares) * self.key_length).clip(self.length if self.has_offset else 1)
        found = {}
        if self.padding:
            found["key_value_seq_lengths"] = lengths
            if self.length == self.key_length:
                found["query_seq_lengths"] = lengths
        if self.has_offset:
            found["query_offset"] = lengths - self.length
        if self.segments:
            found["segment_ids"] = np.tile(
                np.arange(self.length) * self.segments // self.length, (self.batch, 1)
            )
        return found

    def __str__(self) -> str:
        """As the flags that give it."""
        words = []
        for name, x in dataclasses.asdict(self).items():
            value = "" if x is True else f" {','.join(map(str, x)) if isinstance(x, tuple) else x}"
            words += [f"--{name.replace('_', '-')}{value}"] * bool(x)
        return " ".join(words)
