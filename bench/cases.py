"""An attention problem: its shapes, its inputs and the work that it counts for."""

import dataclasses
import enum
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

_USUAL_DTYPE = "bfloat16"

Inputs = tuple[Array, ...]  # Query, key, value, and the output's cotangent.


class Pass(enum.StrEnum):
    FORWARD = "forward"
    TRAINING = "training"  # Forward and backward, with all three gradients.


@functools.partial(jax.jit, static_argnames=("size", "dtype"))
def noise(seed: int, size: int, dtype: str) -> Array:
    # Drawn in float32: a bfloat16 draw has few distinct values, and a GPU's speed depends on the bits.
    return jax.random.normal(jax.random.key(seed), (size,), jnp.float32).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    length: int
    query_heads: int
    key_heads: int
    head_dim: int
    causal: bool
    value_dim: int | None = None  # None means the head dim.
    dtype: str = _USUAL_DTYPE  # By name, so that a case can be written as JSON.
    label: str = ""
    fused_yardstick: bool = False  # Peers that store the scores are shown, but the ratio leaves them out.

    @property
    def output_dim(self) -> int:
        return self.value_dim or self.head_dim

    @property
    def name(self) -> str:
        parts = (
            self.label,
            self.dtype if self.dtype != _USUAL_DTYPE else "",
            f"H{self.head_dim}",
            f"Hv{self.output_dim}" if self.output_dim != self.head_dim else "",
            f"T{self.length}-B{self.batch}-N{self.query_heads}",
            f"K{self.key_heads}" if self.key_heads != self.query_heads else "",
            "causal" if self.causal else "full",
        )
        return "-".join(filter(None, parts))

    def flops(self, pass_: Pass) -> float:
        """Two products forward and five more backward, over the visible pairs only."""
        pairs = self.length * (self.length + 1) // 2 if self.causal else self.length**2
        forward = 2 * self.batch * pairs * self.query_heads * (self.head_dim + self.output_dim)
        return forward * (3.5 if pass_ is Pass.TRAINING else 1.0)

    def input_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        heads = (self.query_heads, self.key_heads, self.key_heads, self.query_heads)
        dims = (self.head_dim, self.head_dim, self.output_dim, self.output_dim)
        return tuple(
            jax.ShapeDtypeStruct((self.batch, self.length, n, dim), jnp.dtype(self.dtype))
            for n, dim in zip(heads, dims, strict=True)
        )

    def inputs(self) -> Inputs:
        # Drawn flat, so that cases of one size share a compiled generator.
        return tuple(
            noise(seed, math.prod(x.shape), self.dtype).reshape(x.shape)
            for seed, x in enumerate(self.input_types())
        )
