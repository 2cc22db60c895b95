"""The portable path's view of attention: a grid of blocks, each small enough to hold as scores."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.options import Options

MAX_BLOCK = 512

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class Axis:
    """A length cut into equal blocks, with as little padding as that allows."""

    length: int

    @property
    def count(self) -> int:
        return -(-self.length // MAX_BLOCK)

    @property
    def size(self) -> int:
        return -(-self.length // self.count)

    def positions(self, block: Array) -> Array:
        return jnp.asarray(block, jnp.int32) * self.size + jnp.arange(self.size, dtype=jnp.int32)

    def split(self, x: Array) -> Array:
        """[..., length, dim] -> [count, ..., size, dim], padded with zeros."""
        padding = [(0, 0)] * (x.ndim - 2) + [(0, self.count * self.size - self.length), (0, 0)]
        blocks = jnp.pad(x, padding).reshape(*x.shape[:-2], self.count, self.size, x.shape[-1])
        return jnp.moveaxis(blocks, -3, 0)

    def join(self, blocks: Array) -> Array:
        x = jnp.moveaxis(blocks, 0, -3)
        return x.reshape(*x.shape[:-3], self.count * self.size, x.shape[-1])[..., : self.length, :]


class Grid:
    """Blocks of queries are [..., K, N / K, rows, dim], and blocks of keys are [..., K, rows, dim]."""

    def __init__(self, query: Array, key: Array, options: Options) -> None:
        self.queries, self.keys = Axis(query.shape[-3]), Axis(key.shape[-3])
        self.key_heads = key.shape[-2]
        self.dtype = query.dtype
        self.options = options

    def split_queries(self, x: Array) -> Array:
        grouped = x.reshape(*x.shape[:-2], self.key_heads, -1, x.shape[-1])
        return self.queries.split(jnp.moveaxis(grouped, -4, -2))

    def join_queries(self, blocks: Array) -> Array:
        grouped = jnp.moveaxis(self.queries.join(blocks), -2, -4)
        return grouped.reshape(*grouped.shape[:-3], -1, grouped.shape[-1])

    def split_keys(self, x: Array) -> Array:
        return self.keys.split(jnp.moveaxis(x, -3, -2))

    def join_keys(self, blocks: Array) -> Array:
        return jnp.moveaxis(self.keys.join(blocks), -2, -3)

    def _product(self, subscripts: str, a: Array, b: Array) -> Array:
        """Operands are rounded to the input dtype and sums are float32, as in the kernels."""
        # A CPU has no float16 product. TF32 and better hold every float16 exactly.
        half = self.dtype == jnp.float16
        a, b = (x.astype(jnp.float32 if half else self.dtype) for x in (a, b))
        precision = {"float16": lax.Precision.HIGH, "bfloat16": lax.Precision.DEFAULT}.get(
            self.dtype.name, self.options.precision
        )
        return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)

    def pairs(self, query_side: Array, key_side: Array) -> Array:
        """The dot product of each query's row with each key's."""
        return self._product("...gth,...sh->...gts", query_side, key_side)

    def sum_over_keys(self, pairs: Array, key_side: Array) -> Array:
        return self._product("...gts,...sh->...gth", pairs, key_side)

    def sum_over_queries(self, pairs: Array, query_side: Array) -> Array:
        return self._product("...gts,...gth->...sh", pairs, query_side)

    def visible(self, rows: Array, columns: Array) -> Array:
        """Which keys (columns) each query (row) sees, by position."""
        rows, columns = rows[:, None], columns[None, :]
        inside = (rows < self.queries.length) & (columns < self.keys.length)
        return inside & (columns <= rows) if self.options.causal else inside

    def scores(self, query: Array, key: Array, visible: Array) -> Array:
        scores = self.pairs(query, key) * self.options.scale
        return jnp.where(jnp.broadcast_to(visible, scores.shape), scores, -jnp.inf)

    def scan_queries(
        self,
        body: Callable[[Carry, Array, Tree], tuple[Carry, tuple[Array, ...]]],
        carry: Carry,
        blocks: Tree,
    ) -> tuple[Carry, tuple[Array, ...]]:
        """Scans `body(carry, rows, blocks)` over the blocks of queries."""

        def step(carry: Carry, item: tuple[Array, Tree]) -> tuple[Carry, tuple[Array, ...]]:
            return body(carry, self.queries.positions(item[0]), item[1])

        return lax.scan(step, carry, (jnp.arange(self.queries.count), blocks))

    def fold_keys(self, body: Callable[[Carry, Array, Array], Carry], carry: Carry, rows: Array) -> Carry:
        """Folds `body(carry, block, visible)` over the blocks of keys of which `rows` see any."""

        def step(block: Array, carry: Carry) -> Carry:
            visible = self.visible(rows, self.keys.positions(block))
            return lax.cond(visible.any(), lambda c: body(c, block, visible), lambda c: c, carry)

        return lax.fori_loop(0, self.keys.count, step, carry)
