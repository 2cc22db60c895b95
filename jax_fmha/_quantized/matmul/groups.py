"""The rows of each group in a ragged matmul. Sizes are `[..., G]`; they are clamped to fit the M rows."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized.matmul.operands import Operands


def group_ends(sizes: Array, m: int) -> Array:
    # The sum saturates, so it cannot overflow.
    return lax.associative_scan(lambda a, b: a + jnp.minimum(b, m - a), jnp.clip(sizes, 0, m), axis=-1)


def with_starts(operands: Operands) -> Operands:
    """The operands with their `group_starts`, which they need before the groups are sharded."""

    def starts(sizes: Array) -> Array:
        ends = group_ends(sizes, operands.m)
        return jnp.concatenate([jnp.zeros_like(ends[..., :1]), ends[..., :-1]], -1)

    if operands.group_starts is not None:
        return operands
    return operands._replace(group_starts=sharded_like(operands.group_sizes, starts, operands.group_sizes))


def group_of_rows(sizes: Array, m: int) -> Array:
    """`[..., M]`, with G for the rows past the last group."""
    rows = lax.broadcasted_iota(np.int32, (*sizes.shape[:-1], m, 1), sizes.ndim - 1)
    return (rows >= group_ends(sizes, m)[..., None, :]).sum(-1, np.int32)


def for_each_row(per_group: Array, sizes: Array, m: int) -> Array:
    """`[..., G, n]` to `[..., 1, M, n]`, with zeros past the last group."""
    groups = group_of_rows(sizes, m)[..., None]
    return jnp.take_along_axis(per_group, groups, -2, mode="fill", fill_value=0)[..., None, :, :]


def sum_by_group(rows: Array, sizes: Array, dtype: np.dtype) -> Array:
    """The transpose of `for_each_row`. As a matmul it is deterministic, which XLA's scatter is not."""
    groups, count = group_of_rows(sizes, rows.shape[-2])[..., None], sizes.shape[-1]
    members = groups == lax.broadcasted_iota(np.int32, (*groups.shape[:-1], count), groups.ndim - 1)

    def sums(x: Array) -> Array:
        return jnp.matmul(members.astype(x.dtype).mT, x, precision="highest", preferred_element_type=dtype)

    # Times the zeros of the other groups, a value that is not finite would spoil their sums too.
    rows = rows[..., 0, :, :]
    finite = jnp.isfinite(rows)
    return sums(jnp.where(finite, rows, 0)) + jnp.where(sums((~finite).astype(rows.dtype)) > 0, np.nan, 0.0)
