"""The portable path's view of attention: a grid of blocks, each small enough to hold as scores."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.mods import mapped
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import MAX_OFFSET, window_of
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past, resized
from jax_fmha._attention.xla import dropout
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, varying_alike

MAX_BLOCK = 512
_PRECISIONS = {
    "float16": lax.Precision.HIGH,
    "bfloat16": lax.Precision.DEFAULT,
    "float64": lax.Precision.HIGHEST,
}

Carry = TypeVar("Carry")
Tree = TypeVar("Tree")
Results = TypeVar("Results")


@dataclasses.dataclass(frozen=True)
class Axis:
    """A length cut into equal blocks, with little padding. Each starts on a tile of the dropout pattern."""

    length: int

    @property
    def count(self) -> int:
        return -(-self.length // MAX_BLOCK)

    @property
    def size(self) -> int:
        if jax.export.is_symbolic_dim(self.length):
            return jax.core.min_dim(self.length, MAX_BLOCK)
        return min(self.length, -(-self.length // (self.count * dropout.SQUARE)) * dropout.SQUARE)

    def indices(self, block: Array) -> Array:
        return jnp.asarray(block, jnp.int32) * self.size + jnp.arange(self.size, dtype=jnp.int32)

    def split(self, x: Array) -> Array:
        """[..., length, dim] -> [count, ..., size, dim], padded with zeros."""
        blocks = resized(x, -2, self.count * self.size).reshape(
            *x.shape[:-2], self.count, self.size, x.shape[-1]
        )
        return jnp.moveaxis(blocks, -3, 0)

    def join(self, blocks: Array) -> Array:
        x = jnp.moveaxis(blocks, 0, -3)
        return resized(x.reshape(*x.shape[:-3], self.count * self.size, x.shape[-1]), -2, self.length)

    def window(self, indices: Array, extent: int) -> tuple[Array, int, Array | None]:
        """Where a block lies on an axis that may be broadcast: its start, its size, and how far it was
        moved back to end inside the array, if any block is. That saves a padded copy of a bias."""
        if extent == 1:
            return jnp.int32(0), 1, None
        start = jnp.minimum(indices[0], self.length - self.size)
        return start, self.size, indices[0] - start if self.count * self.size != self.length else None


class Place(NamedTuple):
    """Where a block of cells lies, and which of them no mask hides."""

    rows: Array
    columns: Array
    visible: Array


def for_each_cell(per_example: Array) -> Array:
    return per_example[..., None, None, None, None]


class Grid:
    """Blocks of queries are [..., K, N / K, rows, dim], blocks of keys are [..., K, rows, dim], and blocks of
    cells, one for each query and key, are [..., K, N / K, rows, columns]."""

    def __init__(self, arrays: Named, options: Options) -> None:
        query, key = arrays["query"], arrays["key"]
        self.queries, self.keys = Axis(query.shape[-3]), Axis(key.shape[-3])
        self.key_heads = key.shape[-2]
        self.dtype, self.sum_dtype = query.dtype, sum_dtype(query.dtype)
        self.cell_rank = query.ndim + 1
        self.arrays, self.options = arrays, options
        self.scale = for_each_cell(arrays["scale"]) if "scale" in arrays else options.scale
        if "key_scale" in arrays:
            self.scale = self.scale * self.for_each_head(arrays["key_scale"])

    def zeros(self, like: Array | jax.ShapeDtypeStruct, dim: int | None = None) -> Array:
        return jnp.zeros(like.shape if dim is None else (*like.shape[:-1], dim), self.sum_dtype)

    def split_queries(self, x: Array) -> Array:
        x = fill_past(self.arrays.get("query_lengths"), x)
        grouped = x.reshape(*x.shape[:-2], self.key_heads, -1, x.shape[-1])
        return self.queries.split(jnp.moveaxis(grouped, -4, -2))

    def join_queries(self, blocks: Array) -> Array:
        grouped = jnp.moveaxis(self.queries.join(blocks), -2, -4)
        return grouped.reshape(*grouped.shape[:-3], -1, grouped.shape[-1])

    def split_keys(self, x: Array) -> Array:
        return self.keys.split(jnp.moveaxis(fill_past(self.arrays.get("key_lengths"), x), -3, -2))

    def join_keys(self, blocks: Array) -> Array:
        return jnp.moveaxis(self.keys.join(blocks), -2, -3)

    def _matmul(self, subscripts: str, a: Array, b: Array) -> Array:
        """Operands are rounded to the input dtype and sums are not, as in the kernels."""
        # A CPU has no float16 matmul. TF32 and better hold every float16 exactly.
        half = self.dtype == jnp.float16
        a, b = (x.astype(jnp.float32 if half else self.dtype) for x in (a, b))
        precision = _PRECISIONS.get(self.dtype.name, self.options.precision)
        return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=self.sum_dtype)

    def pairs(self, query_side: Array, key_side: Array) -> Array:
        """The dot product of each query's row with each key's."""
        return self._matmul("...gth,...sh->...gts", query_side, key_side)

    def sum_over_keys(self, pairs: Array, key_side: Array) -> Array:
        return self._matmul("...gts,...sh->...gth", pairs, key_side)

    def cancelling_sum_over_keys(self, pairs: Array, key_side: Array) -> Array:
        """As a high and a low matmul: a part common to the keys would amplify the rounding of `pairs`."""
        if self.dtype == self.sum_dtype and (self.options.full_precision or self.dtype == jnp.float64):
            return self.sum_over_keys(pairs, key_side)
        high = lax.reduce_precision(pairs, exponent_bits=8, mantissa_bits=7)
        return self.sum_over_keys(high, key_side) + self.sum_over_keys(pairs - high, key_side)

    def sum_over_queries(self, pairs: Array, query_side: Array) -> Array:
        return self._matmul("...gts,...gth->...sh", pairs, query_side)

    def grouped(self, x: Array) -> Array:
        """[..., N|1, rows, columns] -> [..., K|1, N / K|1, rows, columns]."""
        return x.reshape(*x.shape[:-3], min(self.key_heads, x.shape[-3]), -1, *x.shape[-2:])

    def for_each_head(self, x: Array) -> Array:
        return self.grouped(x[..., None, None])

    def _windows(self, x: Array, rows: Array, columns: Array) -> tuple[list[Array], list[int], list[Any]]:
        whole = [(jnp.int32(0), extent, None) for extent in x.shape[:-2]]
        windows = *whole, self.queries.window(rows, x.shape[-2]), self.keys.window(columns, x.shape[-1])
        starts, sizes, moves = map(list, zip(*windows, strict=True))
        return starts, sizes, [(axis, move) for axis, move in enumerate(moves) if move is not None]

    def cells(self, x: Array, rows: Array, columns: Array) -> Array:
        """A block of [..., N|1, T|1, S|1], not broadcast. Cells past the ends repeat other cells."""
        starts, sizes, moves = self._windows(x, rows, columns)
        block = lax.dynamic_slice(x, starts, sizes)
        for axis, move in moves:
            block = jnp.roll(block, -move, axis)
        return self.grouped(block)

    def sum_of_cells(self, arrays: Sequence[Array], rows: Array, columns: Array) -> Array:
        """Added in order, as in the kernels."""
        return functools.reduce(
            jnp.add, (self.cells(x, rows, columns).astype(self.sum_dtype) for x in arrays)
        )

    def add_cells(self, total: Array, block: Array, rows: Array, columns: Array) -> Array:
        """The transpose of `cells` and of broadcasting them. Cells past the ends must be zero."""
        starts, sizes, moves = self._windows(total, rows, columns)
        block = block.reshape(*block.shape[:-4], -1, *block.shape[-2:])
        block = block.sum([axis for axis, extent in enumerate(total.shape) if extent == 1], keepdims=True)
        for axis, move in moves:
            block = jnp.roll(block, move, axis)
        return lax.dynamic_update_slice(total, lax.dynamic_slice(total, starts, sizes) + block, starts)

    def _coordinates(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        leading = (1,) * (self.cell_rank - 2)
        return rows.reshape(*leading, -1, 1), columns.reshape(*leading, 1, -1)

    def _positions(self, rows: Array, columns: Array) -> tuple[Array, Array]:
        (i, j), offset = self._coordinates(rows, columns), self.arrays.get("query_offset")
        return i if offset is None else i + for_each_cell(offset.clip(-MAX_OFFSET, MAX_OFFSET)), j

    def distances(self, rows: Array, columns: Array) -> Array:
        """How far each key lies after each query's position."""
        p, j = self._positions(rows, columns)
        return j - p

    def mod_inputs(self, rows: Array, columns: Array, **more_tables: Array) -> tuple[Named, Named]:
        """A block's indices and the tables, as `_attention/mods/mapped.py` takes them."""
        batch, head, shift = jnp.split(self.grouped(self.arrays["origins"][..., None, :]), 3, -1)
        p, j = (x + shift[..., :1, :1, :, :] for x in self._positions(rows, columns))
        given = {name: self.arrays[name] for name in TABLES if name in self.arrays} | more_tables
        tables = {name: x[..., None, None, None, None, :] for name, x in given.items()}
        return {"batch": batch, "head": head, "query": p, "key": j}, tables

    def visible(self, rows: Array, columns: Array) -> Array:
        """Which keys (columns) each query (row) sees: all the masks together."""
        arrays, (i, j) = self.arrays, self._coordinates(rows, columns)
        distances = self.distances(rows, columns)
        masks = [i < self.queries.length, j < self.keys.length]
        for index, lengths in ((i, arrays.get("query_lengths")), (j, arrays.get("key_lengths"))):
            if lengths is not None:
                masks.append(index < for_each_cell(lengths))
        if self.options.causal:
            masks.append(distances <= 0)
        if self.options.window is not None:
            left, right = (
                for_each_cell(x) if isinstance(x, Array) else x for x in window_of(arrays, self.options)
            )
            masks += [-left <= distances, distances <= right]
        if "query_segments" in arrays:
            of_queries = self.cells(arrays["query_segments"][..., None, :, None], rows, columns)
            of_keys = self.cells(arrays["key_segments"][..., None, None, :], rows, columns)
            masks += [of_queries == of_keys, of_queries >= 0]
        if "mask" in arrays:
            masks.append(self.cells(arrays["mask"], rows, columns))
        if self.options.mods.mask is not None:
            masks.append(mapped.values(self.options.mods.mask, *self.mod_inputs(rows, columns)))
        return functools.reduce(jnp.logical_and, masks)

    def scan_queries(
        self,
        body: Callable[[Carry, Array, Tree], tuple[Carry, Results]],
        carry: Carry,
        blocks: Tree,
    ) -> tuple[Carry, Results]:
        """Scans `body(carry, rows, blocks)` over the blocks of queries."""

        def step(carry: Carry, item: tuple[Array, Tree]) -> tuple[Carry, Results]:
            return body(carry, self.queries.indices(item[0]), item[1])

        return lax.scan(step, varying_alike(carry, self.arrays), (jnp.arange(self.queries.count), blocks))

    def key_blocks(self, rows: Array) -> tuple[Array | int, Array | int]:
        """The first and the end of those that `rows` might see."""
        return 0, self.keys.count

    def fold_keys(self, body: Callable[[Carry, Array, Place], Carry], carry: Carry, rows: Array) -> Carry:
        """Folds `body(carry, block, place)` over the blocks of keys of which `rows` see any."""

        def step(block: Array, carry: Carry) -> Carry:
            columns = self.keys.indices(block)
            place = Place(rows, columns, self.visible(rows, columns))
            return lax.cond(place.visible.any(), lambda c: body(c, block, place), lambda c: c, carry)

        return lax.fori_loop(*self.key_blocks(rows), step, varying_alike(carry, self.arrays))
