"""A paged cache in plain JAX: the portable path and the derivatives copy each example's pages together."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention.operands import batch_of, for_each_example, window_of
from jax_fmha._attention.options import Options
from jax_fmha._core.sharding import Named, sharded_like


def gathered(arrays: Named, options: Options) -> tuple[Named, Options]:
    """The same call without pages."""
    batch, size = batch_of(arrays), options.page_size

    def rows(pool: Array, table: Array, first_seen: Array) -> Array:
        *shared, length, heads, dim = pool.shape
        pages = pool.reshape(*shared, length // size, size, heads, dim)
        numbers = for_each_example(table, batch).clip(0, length // size - 1)
        own = jnp.take_along_axis(pages, numbers[..., None, None, None], len(batch), mode="promise_in_bounds")
        own = own.reshape(*batch, table.shape[-1] * size, heads, dim)
        if options.window is None:
            return own
        # Pages that the window has left behind may be another example's by now.
        first_seen = first_seen[..., None, None, None]
        return jnp.where(lax.broadcasted_iota(jnp.int32, own.shape, len(batch)) >= first_seen, own, 0)

    rest = dict(arrays)
    table, first_seen = rest.pop("page_table"), arrays["query_offset"] - window_of(arrays, options)[0]
    for name in ("key", "value"):
        rest[name] = sharded_like(arrays["query"], rows, arrays[name], table, first_seen)
    return rest, dataclasses.replace(options, page_size=0)
