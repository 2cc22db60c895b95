"""An attention problem: its shapes, its inputs and the work that it counts for."""

import dataclasses
import enum
import functools
import math

import jax
import jax.numpy as jnp
from jax import Array

DTYPE = jnp.bfloat16

Inputs = tuple[Array, ...]  # Query, key, value, and the output's cotangent.


class Pass(enum.StrEnum):
    FORWARD = "forward"
    TRAINING = "training"  # Forward and backward, with all three gradients.


@functools.partial(jax.jit, static_argnames="size")
def _noise(seed: int, size: int) -> Array:
    # Drawn in float32: a bfloat16 draw has few distinct values, and a GPU's speed depends on the bits.
    return jax.random.normal(jax.random.key(seed), (size,), jnp.float32).astype(DTYPE)


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    length: int
    query_heads: int
    key_heads: int
    head_dim: int
    causal: bool

    @property
    def name(self) -> str:
        grouped = f"-K{self.key_heads}" if self.key_heads != self.query_heads else ""
        mask = "causal" if self.causal else "full"
        return f"H{self.head_dim}-T{self.length}-B{self.batch}-N{self.query_heads}{grouped}-{mask}"

    def flops(self, pass_: Pass) -> float:
        """Two products forward and five more backward, over the visible pairs only."""
        pairs = self.length * (self.length + 1) // 2 if self.causal else self.length**2
        forward = 2 * self.batch * pairs * self.query_heads * 2 * self.head_dim
        return forward * (3.5 if pass_ is Pass.TRAINING else 1.0)

    def input_types(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        heads = (self.query_heads, self.key_heads, self.key_heads, self.query_heads)
        return tuple(jax.ShapeDtypeStruct((self.batch, self.length, n, self.head_dim), DTYPE) for n in heads)

    def inputs(self) -> Inputs:
        # Drawn flat, so that cases of one size share a compiled generator.
        shapes = [x.shape for x in self.input_types()]
        return tuple(_noise(seed, math.prod(shape)).reshape(shape) for seed, shape in enumerate(shapes))
