"""Variants of attention that no built-in option gives, defined densely for the reference.

`b`, `p` and `j` are arrays of sequences, queries and keys that broadcast together.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array


@dataclasses.dataclass(frozen=True)
class T5Bias:
    """An encoder's: the second half of the buckets is for later keys."""

    buckets: int = 32
    max_distance: int = 128
    is_trained: bool = False  # The table is then an input, and training includes its gradient.

    def table(self, heads: int) -> np.ndarray:
        return np.random.default_rng(0).standard_normal((self.buckets, heads), np.float32)

    def bucket(self, p: Array, j: Array) -> Array:
        half, exact = self.buckets // 2, self.buckets // 4
        # On the host and in base 2, where the edges that are powers of two are exact.
        far = np.log2(np.arange(exact, self.max_distance + 1) / exact) / np.log2(self.max_distance / exact)
        by_distance = np.r_[:exact, np.minimum(exact + (far * (half - exact)).astype(int), half - 1)]
        return jnp.asarray(by_distance)[jnp.minimum(abs(j - p), self.max_distance)] + half * (j > p)


@dataclasses.dataclass(frozen=True)
class PrefixLM:
    lengths: tuple[int, ...]

    def keeps(self, b: Array, p: Array, j: Array) -> Array:
        return j <= jnp.maximum(p, jnp.array(self.lengths)[b] - 1)


@dataclasses.dataclass(frozen=True)
class Neighbourhood:
    height: int
    width: int
    size: int

    def keeps(self, b: Array, p: Array, j: Array) -> Array:
        down = j // self.width - jnp.clip(p // self.width - self.size // 2, 0, self.height - self.size)
        across = j % self.width - jnp.clip(p % self.width - self.size // 2, 0, self.width - self.size)
        return (jnp.minimum(down, across) >= 0) & (jnp.maximum(down, across) < self.size)


@dataclasses.dataclass(frozen=True)
class BlockSparse:
    """A block sees itself, its neighbours, the first block and a random share of the rest."""

    blocks: int
    block_size: int
    random_share: float

    def layout(self) -> np.ndarray:
        rows, columns = np.indices((self.blocks, self.blocks))
        drawn = np.random.default_rng(0).random(rows.shape) < self.random_share
        return (abs(rows - columns) <= 1) | (columns == 0) | drawn

    def keeps(self, b: Array, p: Array, j: Array) -> Array:
        return jnp.asarray(self.layout())[p // self.block_size, j // self.block_size]


@dataclasses.dataclass(frozen=True)
class Chunked:
    size: int

    def keeps(self, b: Array, p: Array, j: Array) -> Array:
        return p - p % self.size == j - j % self.size


Mask = PrefixLM | Neighbourhood | BlockSparse | Chunked
