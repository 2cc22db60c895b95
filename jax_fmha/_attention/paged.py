"""The public functions that read and write a paged cache."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_fmha._attention import array_options, cache_checks, checks, page_writes
from jax_fmha._attention.api import attend_to, with_defaults
from jax_fmha._attention.layout import Layout
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Shape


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
        key_scale: a scalar or `[K]`: a stored key stands for itself times its scale.
        value_scale: likewise, for the values.
        value_dim: the values are the first so many columns of `key_pages`, which is read once, as in latent
            attention (MLA). `value_scale` is then `key_scale` by default.
        **options: those of `attention`, except `is_causal=False`, `layout="BNTH"`, `key_value_seq_lengths`
            and `query_offset`. With `query_seq_lengths`, only that many of an example's first rows are
            queries.

    Returns:
        What `attention` would return for the gathered cache. Derivatives do gather it, and give each example
            of a flat batch all the rows.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value, or a size beyond the kernels' limits.
    """
    cache_checks.paged_options(options, is_flat=query_starts is not None)
    query = checks.operand("query", query)
    keys, values, value_dim = cache_checks.pools(query, key_pages, value_pages, value_dim)
    if value_dim and value_scale is None:
        value_scale = key_scale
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
        pages: the pool, `[pages, page_size, K, H]`. If it is donated, it is updated in place. On a CPU, XLA
            still converts all of a bfloat16 or FP8 pool and back.
        new: `[..., T, K, H]`, or `[tokens, K, H]` with `query_starts`: floats, or of the pool's dtype.
        page_table: ints `[..., max_pages]`: each example's pages, in order.
        lengths: ints `[...]`: each example's length, with the new rows counted.
        query_starts: ints `[B + 1]`, for a flat batch: rows `query_starts[b]` up to `query_starts[b + 1]` are
            example `b`'s.
        query_seq_lengths: ints `[...]`: only that many of an example's first rows are stored.
        scale: a scalar or `[K]`, which `new` is divided by. For an 8-bit pool the quotient is rounded to
            nearest and saturates. NaN stays NaN in FP8, and becomes 0 in int8.

    Returns:
        The updated pool.

    Raises:
        TypeError: for an argument of the wrong type or dtype.
        ValueError: for a bad shape or value.
    """
    pages = cache_checks.pool("pages", pages)
    new = cache_checks.new_rows(new, pages, is_scaled=scale is not None)
    rows = _Rows.of("new", new, query_starts, query_seq_lengths)
    table = array_options.page_table(page_table, rows.batch)
    filled = array_options.lengths("lengths", lengths, rows.batch, np.iinfo(np.int32).max)
    scales = array_options.per_key_head("scale", scale, pages.shape[2], sum_dtype(new.dtype))
    return page_writes.write(pages, new, page_writes.Examples(table, filled, rows.starts, rows.ends), scales)
