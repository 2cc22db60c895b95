"""Restates a call over a cache as a plain one, since only those have derivative passes."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jax_fmha._attention import flat
from jax_fmha._attention.layout import QKV, Layout
from jax_fmha._attention.operands import SCALES, Shaped, batch_of, for_each_example, window_of
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past
from jax_fmha._core.dtypes import sum_dtype
from jax_fmha._core.sharding import Named, sharded_like, varying_alike

Attend = Callable[[Named, Options], Named]


def is_plain(arrays: Shaped, options: Options) -> bool:
    has_8_bits = any(arrays[name].dtype.itemsize == 1 for name in ("key", "value") if name in arrays)
    return not (options.page_size or has_8_bits or arrays.keys() & SCALES.values())


def _gathered(arrays: Named, options: Options) -> tuple[Named, Options]:
    """Copies each example's pages together."""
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
    first_row = arrays.get("query_starts", 0)
    if "query_lengths" in arrays:  # The pages of an example with no queries may hold anything.
        rest["key_lengths"] = jnp.where(arrays["query_lengths"] > first_row, arrays["key_lengths"], 0)
    first_position = arrays["query_offset"] + first_row
    table, first_seen = rest.pop("page_table"), first_position - window_of(arrays, options)[0]
    for name in ("key", "value"):
        rest[name] = sharded_like(arrays["query"], rows, arrays[name], table, first_seen)
    if options.value_dim:
        rest["value"] = rest["key"][..., : options.value_dim]
    return rest, dataclasses.replace(options, page_size=0, value_dim=0)


def _scaled(stored: Array, scales: Array) -> Array:
    of_key_heads = scales[..., :: scales.shape[-1] // stored.shape[-2]]
    return stored.astype(scales.dtype) * of_key_heads[..., None, :, None]


def _widened(arrays: Named, options: Options) -> tuple[Named, Options]:
    """The keys and values that the stored ones stand for. With a scale, 16 bits would not hold them."""
    arrays, dtype = dict(arrays), arrays["query"].dtype
    if arrays.keys() & SCALES.values() and dtype != sum_dtype(dtype):
        options = dataclasses.replace(
            options,
            precision=lax.Precision.HIGHEST
            if dtype == jnp.float16
            else options.precision,  # TF32 is as narrow.
            implementation="cuda" if options.needs_cuda else options.implementation,
        )
        dtype = sum_dtype(dtype)
    for name, scale in SCALES.items():
        if arrays[name].dtype.itemsize == 1:
            arrays[name] = lax.stop_gradient(arrays[name])
        if scale in arrays:
            # NaN past a length would reach the scale's gradient.
            kept = fill_past(arrays.get("key_lengths"), arrays[name].astype(dtype))
            arrays[name] = sharded_like(kept, _scaled, kept, arrays.pop(scale))
    return arrays | {name: arrays[name].astype(dtype) for name in QKV}, options


def _padded(arrays: Named, owned: Array) -> Named:
    """Each example of a flat batch gets all the rows, and segment ids hide those of the others."""
    rest = {name: x for name, x in arrays.items() if name != "query_starts"}
    one_segment = jnp.zeros((*(1,) * (owned.ndim - 1), arrays["key"].shape[-3]), jnp.int32)
    return rest | {
        "query": jnp.where(owned[..., None, None], arrays["query"], 0),
        "query_segments": jnp.where(owned, arrays.get("query_segments", jnp.int32(0)), -1),
        "key_segments": arrays.get("key_segments", one_segment),
    }


def run(attend: Attend, stored: Named, options: Options) -> Named:
    """The results of the call, from those of `attend` on a plain one."""
    layout, dtype = options.layout, stored["query"].dtype
    arrays, options = layout.unpacked(stored), dataclasses.replace(options, layout=Layout())
    if options.page_size:
        arrays, options = _gathered(arrays, options)
    arrays, options = _widened(arrays, options)
    if "query_starts" in arrays:
        owned = flat.owned_rows(arrays)
        found = attend(varying_alike(_padded(arrays, owned)), options)
        found = {
            name: flat.merged(x, owned, 0 if name == "output" else -jnp.inf) for name, x in found.items()
        }
    else:
        found = attend(arrays, options)
    return {
        name: layout.swapped(name, x.astype(dtype) if name.endswith("output") else x)
        for name, x in found.items()
    }
