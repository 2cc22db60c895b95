"""The requests of one step of a server."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from bench.suites.kv_cache import DTYPE
from jax_fmha._measure.arrays import noise


class Request(NamedTuple):
    queries: int  # Its last so many positions.
    keys: int


@dataclasses.dataclass(frozen=True)
class Step:
    requests: tuple[Request, ...]
    query_heads: int = 32
    key_heads: int = 8
    head_dim: int = 128
    value_dim: int | None = None  # If given, the values are the keys' first columns.
    held_keys: int = 0  # If given, each request has so many in the pool, and reads a choice of them.

    @property
    def longest(self) -> int:
        return max(x.keys for x in self.requests)

    @property
    def lengths(self) -> np.ndarray:
        return np.array([x.keys for x in self.requests], np.int32)

    @property
    def query_starts(self) -> np.ndarray:
        return np.cumsum([0, *(x.queries for x in self.requests)], dtype=np.int32)

    @property
    def runs(self) -> list[slice]:
        """The stretches of requests with equally many queries."""
        sizes = (len(list(run)) for _, run in itertools.groupby(x.queries for x in self.requests))
        return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0))))

    @property
    def flops(self) -> int:
        pairs = sum(queries * keys - queries * (queries - 1) // 2 for queries, keys in self.requests)
        return 2 * pairs * self.query_heads * (self.head_dim + (self.value_dim or self.head_dim))

    def cache_bytes(self, dtype: str) -> int:
        row = self.key_heads * self.head_dim * jnp.dtype(dtype).itemsize
        return sum(x.keys for x in self.requests) * row * (1 if self.value_dim else 2)

    def query(self, index: int) -> Array:
        return noise(3 * index, DTYPE, int(self.query_starts[-1]), self.query_heads, self.head_dim)


def alike(count: int, queries: int, keys: int) -> tuple[Request, ...]:
    return (Request(queries, keys),) * count


def uneven(count: int, queries: int, most_keys: int) -> tuple[Request, ...]:
    """Lengths whose logarithms are evenly spread over a factor of 32, in random order."""
    lengths = np.random.default_rng(0).permutation(np.geomspace(most_keys / 32, most_keys, count))
    return tuple(Request(queries, max(queries, round(x))) for x in lengths)
