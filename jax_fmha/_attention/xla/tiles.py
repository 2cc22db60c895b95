"""The forward pass in plain JAX, for one tile of one example's queries at a time.

It reads pages where they lie, and its work follows the lengths. No shape in it depends on the batch, so
neither do an example's bits.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.operands import (
    BIASES,
    MAX_OFFSET,
    batch_of,
    key_count,
    result_types,
    value_dim_of,
    window_of,
)
from jax_fmha._attention.options import Options
from jax_fmha._attention.xla import portable
from jax_fmha._attention.xla.blocks import Axis, Grid
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, varying_alike

# An example with few queries takes one small tile, and any other takes large ones.
SMALL_TILE, LARGE_TILE, KEY_BLOCK = 4, 64, 256
_FILLS = {"output": 0, "lse": -jnp.inf, "max_score": -jnp.inf}
# These keep their batch dims, since an example's part would be a large copy.
_READ_IN_PLACE = "query", "key", "value", "query_segments", "key_segments", "mask", *BIASES


@dataclasses.dataclass(frozen=True)
class _KeyAxis(Axis):
    @property
    def size(self) -> int:
        return KEY_BLOCK


def _index(x: Array, example: Sequence[Array]) -> tuple[Array | int, ...]:
    """Of an example, in an array whose batch dims may have size 1."""
    return tuple(0 if size == 1 else i for size, i in zip(x.shape, example, strict=False))


class _Example(Grid):
    """Its blocks have no batch dims. Their rows and columns may run past the arrays' ends."""

    def __init__(self, arrays: Named, example: Sequence[Array], options: Options) -> None:
        own = {name: x if name in _READ_IN_PLACE else x[_index(x, example)] for name, x in arrays.items()}
        super().__init__(own, options)
        self.example, self.cell_rank = example, 4
        self.keys = _KeyAxis(key_count(arrays, options.page_size))
        self.first_row = own.get("query_starts", jnp.int32(0))
        self.end_row, self.end_column = (
            own[name].clip(0, axis.length) if name in own else jnp.asarray(axis.length, jnp.int32)
            for name, axis in (("query_lengths", self.queries), ("key_lengths", self.keys))
        )

    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        i, j = (
            jnp.zeros(1, jnp.int32) if n == 1 else at
            for at, n in zip((rows, columns), x.shape[-2:], strict=True)
        )
        # The first index puts the heads last, with or without batch dims.
        block = x[None].at[0, *_index(x, self.example), :, i[:, None], j[None, :]].get(mode="clip")
        return self.grouped(jnp.moveaxis(block, -1, 0))

    def _rows_of(self, name: str, rows: Array) -> Array:
        x = self.arrays[name]
        return x.at[*_index(x, self.example), rows].get(mode="clip")

    def _columns_in_reach(self, first_row: Array, last_row: Array) -> tuple[Array, Array]:
        """From the first up to the end."""
        offset = self.arrays.get("query_offset", jnp.int32(0)).clip(-MAX_OFFSET, MAX_OFFSET)
        left, right = window_of(self.arrays, self.options)
        last = last_row + offset + (0 if self.options.causal else right)
        return jnp.maximum(first_row + offset - left, 0), jnp.minimum(last, self.end_column - 1) + 1

    def key_blocks(self, rows: Array) -> tuple[Array, Array]:
        first, end = self._columns_in_reach(rows[0], jnp.minimum(rows[-1], self.end_row - 1))
        return first // KEY_BLOCK, -(-end // KEY_BLOCK)

    def _load(self, block: Array) -> tuple[Array, Array]:
        columns = rows = self.keys.indices(block)
        if size := self.options.page_size:
            pages = self.arrays["page_table"].at[columns // size].get(mode="clip")
            rows = pages.clip(0, self.arrays["key"].shape[-3] // size - 1) * size + columns % size
        key = self._rows_of("key", rows).astype(self.dtype)
        value_dim = self.options.value_dim
        value = key[..., :value_dim] if value_dim else self._rows_of("value", rows).astype(self.dtype)
        # Other rows may hold NaN, which a weight of zero would not stop.
        first, end = self._columns_in_reach(self.first_row, self.end_row - 1)
        value = jnp.where(((first <= columns) & (columns < end))[:, None, None], value, 0)
        return key.swapaxes(0, 1), value.swapaxes(0, 1)

    def store_tile(self, size: int, tile: Array, results: Named) -> Named:
        rows = self.first_row + jnp.asarray(tile, jnp.int32) * size + jnp.arange(size, dtype=jnp.int32)
        query = self.grouped(self._rows_of("query", rows).swapaxes(0, 1))
        sink = self.for_each_head(self.arrays["sinks"]) if "sinks" in self.arrays else -jnp.inf
        sink = jnp.full((*query.shape[:-1], 1), sink, self.sum_dtype)
        value_dim = value_dim_of(self.arrays, self.options)
        output, _, row_max, log_total, top = portable.attend_rows(
            self, rows, query, sink, self._load, value_dim
        )
        found = {"output": output, "lse": (row_max + log_total)[..., 0], "max_score": top[..., 0]}
        rows = jnp.where(rows < self.end_row, rows, rows + self.queries.length)
        return {
            name: x.at[*_index(x, self.example), rows].set(
                lax.collapse(found[name], 0, 2).swapaxes(0, 1), mode="drop", unique_indices=True
            )
            for name, x in results.items()
        }


def forward(arrays: Named, wanted: Sequence[str], options: Options) -> Named:
    """Any of the output, the LSE and the max score."""
    batch, queries = batch_of(arrays), arrays["query"].shape[-3]

    def store_example(number: Array, results: Named) -> Named:
        example = [number // math.prod(batch[axis + 1 :]) % size for axis, size in enumerate(batch)]
        grid = _Example(arrays, example, options)
        count = grid.end_row - grid.first_row
        tiles = {SMALL_TILE: ((count > 0) & (count <= SMALL_TILE)).astype(jnp.int32)}
        if jax.export.is_symbolic_dim(queries) or queries > SMALL_TILE:
            tiles[LARGE_TILE] = jnp.where(count > SMALL_TILE, -(-count // LARGE_TILE), 0)
        for size, end in tiles.items():
            results = lax.fori_loop(0, end, functools.partial(grid.store_tile, size), results)
        return results

    types, dtype = result_types(arrays, wanted, options), sum_dtype(arrays["query"].dtype)
    results = {name: jnp.full(x.shape, _FILLS[name], dtype) for name, x in types.items()}
    return lax.fori_loop(0, math.prod(batch), store_example, varying_alike(results, arrays))
