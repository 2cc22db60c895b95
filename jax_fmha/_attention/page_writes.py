"""Stores rows in a pool of pages, in plain JAX on every platform."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import sharded_like


class Examples(NamedTuple):
    """Where each example's new rows are, and where they go."""

    table: Array
    lengths: Array
    starts: Array | None  # Only a flat batch has them.
    ends: Array | None  # None if all rows count.


def _as_stored(new: Array, scales: Array | None, dtype: np.dtype) -> Array:
    if scales is not None:
        new = new.astype(scales.dtype) / lax.expand_dims(scales[:, None], range(new.ndim - 2))
    if new.dtype == dtype or dtype.itemsize > 1:
        return new.astype(dtype)
    wide = new.astype(sum_dtype(new.dtype))
    if dtype == jnp.int8:
        return jnp.rint(wide).clip(-128, 127).astype(dtype)
    most = float(jnp.finfo(dtype).max)
    return wide.clip(-most, most).astype(dtype)


def _places(examples: Examples, shape: tuple[int, ...], page_size: int) -> tuple[Array, Array]:
    """Each row's page, which is -1 if it has none, and its slot there."""
    table, lengths, starts, ends = examples
    rows = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    if starts is None or ends is None:
        end = shape[-1] if ends is None else ends[..., None]
        positions, is_owned = lengths[..., None] - (end - rows), rows < end
        pages = jnp.take_along_axis(table, positions // page_size, -1, mode="clip")
    else:
        owners = (ends[None, :] <= rows[:, None]).sum(-1, jnp.int32)
        end, length = (jnp.take(x, owners, mode="clip") for x in (ends, lengths))
        positions, is_owned = length - (end - rows), (starts[0] <= rows) & (rows < end)
        pages = table.at[owners, positions // page_size].get(mode="clip")
    in_table = (positions >= 0) & (positions // page_size < table.shape[-1])
    return jnp.where(is_owned & in_table, pages, -1), positions % page_size


def _scatter(pool: Array, new: Array, examples: Examples, scales: Array | None) -> Array:
    pages, slots = _places(examples, new.shape[:-2], pool.shape[1])
    # Each dropped row gets a page of its own past the pool, so that XLA needs no atomics.
    past = pool.shape[0] + jnp.arange(pages.size, dtype=jnp.int32).reshape(pages.shape)
    pages = jnp.where((pages >= 0) & (pages < pool.shape[0]), pages, past)
    return pool.at[pages, slots].set(_as_stored(new, scales, pool.dtype), mode="drop", unique_indices=True)


@one_program()
def write(pool: Array, new: Array, examples: Examples, scales: Array | None) -> Array:
    if 0 in (*new.shape, *examples.table.shape, *examples.lengths.shape):
        return pool
    return sharded_like(pool, _scatter, pool, new, examples, scales)
