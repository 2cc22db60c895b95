"""The public functions that read and write a paged cache."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_fmha._attention import array_options, cache_checks, checks
from jax_fmha._attention.api import attend_to, with_defaults
from jax_fmha._attention.layout import Layout
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.eager import one_program
from jax_fmha._core.sharding import Shape, sharded_like


@dataclasses.dataclass(frozen=True)
class _Rows:
    """Which rows of an array are each example's last positions."""

    batch: Shape
    starts: Array | None  # Only a flat batch has them.
    ends: Array | None  # None if all rows count.

    @classmethod
    def of(cls, name: str, x: Array, query_starts: Any, query_seq_lengths: Any) -> "_Rows":
        batch, rows = x.shape[:-3], x.shape[-3]
        if query_starts is not None:
            cache_checks.flat_rows(name, x, query_seq_lengths)
            edges = array_options.query_starts(query_starts, rows)
            return cls((edges.shape[0] - 1,), edges[:-1], edges[1:])
        if query_seq_lengths is None:
            return cls(batch, None, None)
        return cls(batch, None, array_options.lengths("query_seq_lengths", query_seq_lengths, batch, rows))


def paged_attention(
    query: ArrayLike,
    key_pages: ArrayLike,
    value_pages: ArrayLike | None,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    key_scale: ArrayLike | None = None,
    value_scale: ArrayLike | None = None,
    value_dim: int | None = None,
    **options: Any,
) -> Any:
    """Causal `attention` of each example's last positions, over a cache that lies in pages.

    Args:
        query: `[..., T, N, H]`: one token, a few, or a long chunk. Their keys are already in the cache. With
            `query_starts`, it is `[tokens, N, H]`.
        key_pages: `[pages, page_size, K, H]`, for all examples, with any page size. It has the query's dtype
            or, for a 16-bit query, float8_e4m3fn or int8.
        value_pages: `[pages, page_size, K, Hv]`, likewise, or None with `value_dim`.
        page_table: ints `[..., max_pages]`: each example's pages, in order. Numbers are clamped to the pool.
        lengths: ints `[...]`: how many keys each example has, clamped to `S = max_pages * page_size`. What
            lies past a length, or before the first query's window, reaches no result, NaN included.
        query_starts: ints `[B + 1]`, for a flat batch: rows `query_starts[b]` up to `query_starts[b + 1]` are
            example `b`'s last positions. Each is clamped to lie from the one before it to `tokens`. Rows of
            no example give zeros. A `bias` or `mask` then broadcasts to `[N, tokens, S]`, `segment_ids` is a
            pair of `[tokens]` and `[B, S]`, the residual is `[tokens, N]` and the max score is `[N]`. There
            is no dropout.
        key_scale, value_scale: as in `attention`.
        value_dim: the values are the first so many columns of `key_pages`, which is read once, as in latent
            attention (MLA). Only `value_scale` scales them.
        **options: those of `attention`, except `is_causal=False`, `key_value_seq_lengths` and `query_offset`.
            With `query_seq_lengths`, an example's first so many rows are its last positions.

    Returns:
        What `attention` would return for the gathered cache. Derivatives do gather it, and give each example
        of a flat batch all the rows.
    """
    cache_checks.paged_options(options, is_flat=query_starts is not None)
    query = checks.operand("query", query)
    keys, values, value_dim = cache_checks.pools(query, key_pages, value_pages, value_dim)
    options |= {"is_causal": True, "key_scale": key_scale, "value_scale": value_scale}
    given = with_defaults(query, keys, values, **options)
    rows = _Rows.of("query", query, query_starts, given.query_seq_lengths)
    table, page_size = array_options.page_table(page_table, rows.batch), keys.shape[1]
    filled = array_options.lengths("lengths", lengths, rows.batch, table.shape[-1] * page_size)
    given.query_seq_lengths, given.key_value_seq_lengths = rows.ends, filled
    given.query_offset = filled - (query.shape[-3] if rows.ends is None else rows.ends)
    operands = {"query": query, "key": keys, "value": values, "page_table": table}
    if rows.starts is not None:
        operands["query_starts"] = rows.starts
    return attend_to(operands, Layout(), given, page_size=page_size, value_dim=value_dim)


def write_pages(
    pages: ArrayLike,
    new: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    query_starts: ArrayLike | None = None,
    query_seq_lengths: ArrayLike | None = None,
    scale: ArrayLike | None = None,
) -> Array:
    """Stores keys or values at each example's last positions, where `paged_attention` has its queries.

    Rows of no example write nothing. Nor do positions that are negative or past the table, or whose table
    entry is outside the pool. If two rows go to one slot, each of its numbers may come from either.

    Args:
        pages: the pool, `[pages, page_size, K, H]`. If it is donated, it is updated in place.
        new: `[..., T, K, H]`, or `[tokens, K, H]` with `query_starts`: floats, or of the pool's dtype.
        page_table: ints `[..., max_pages]`.
        lengths: ints `[...]`, which count the new rows.
        query_starts, query_seq_lengths: as in `paged_attention`.
        scale: a scalar or `[K]`, which `new` is divided by. For an 8-bit pool the quotient is rounded to
            nearest and saturates. NaN stays NaN in FP8, and becomes 0 in int8.

    Returns:
        The updated pool.
    """
    pages = cache_checks.pool("pages", pages)
    new = cache_checks.new_rows(new, pages, is_scaled=scale is not None)
    rows = _Rows.of("new", new, query_starts, query_seq_lengths)
    table = array_options.page_table(page_table, rows.batch)
    filled = array_options.lengths("lengths", lengths, rows.batch, np.iinfo(np.int32).max)
    scales = array_options.per_key_head("scale", scale, pages.shape[2], sum_dtype(new.dtype))
    return _write(pages, new, table, filled, rows.starts, rows.ends, scales)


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


@one_program()
def _write(
    pages: Array,
    new: Array,
    table: Array,
    lengths: Array,
    starts: Array | None,
    ends: Array | None,
    scales: Array | None,
) -> Array:
    if not new.size or not table.size:
        return pages
    return sharded_like(pages, _scatter, pages, new, table, lengths, starts, ends, scales)


def _scatter(
    pages: Array,
    new: Array,
    table: Array,
    lengths: Array,
    starts: Array | None,
    ends: Array | None,
    scales: Array | None,
) -> Array:
    (count, size), shape = pages.shape[:2], new.shape[:-2]
    rows = lax.broadcasted_iota(jnp.int32, shape, len(shape) - 1)
    if starts is None or ends is None:
        end, length = shape[-1] if ends is None else ends[..., None], lengths[..., None]
        positions, is_owned = length - (end - rows), rows < end
        numbers = jnp.take_along_axis(table, positions // size, -1, mode="clip")
    else:
        examples = (ends[None, :] <= rows[:, None]).sum(-1, jnp.int32)
        end, length = (jnp.take(x, examples, mode="clip") for x in (ends, lengths))
        positions, is_owned = length - (end - rows), (starts[0] <= rows) & (rows < end)
        numbers = table.at[examples, positions // size].get(mode="clip")
    in_table = (positions >= 0) & (positions // size < table.shape[-1])
    writes = is_owned & in_table & (numbers >= 0) & (numbers < count)
    # Each dropped row gets a page of its own past the pool, so that XLA needs no atomics.
    numbers = jnp.where(writes, numbers, count + jnp.arange(rows.size, dtype=jnp.int32).reshape(shape))
    stored = _as_stored(new, scales, pages.dtype)
    return pages.at[numbers, positions % size].set(stored, mode="drop", unique_indices=True)
