"""Checks of the arguments that only `paged_attention` and `write_pages` have, in the manner of checks.py."""

from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jax_fmha import _extension
from jax_fmha._attention import checks
from jax_fmha._core.sharding import spec_of


def pool(name: str, x: Any) -> Array:
    shape = getattr(x, "shape", None)
    if shape is not None and (len(shape) != 4 or shape[0] == 0):
        raise ValueError(
            f"{name} must have shape [pages, page_size, heads, head_dim], with a page or more, but got "
            f"{shape}; reshape the pool, with a dim of size 1 for a single head"
        )
    x = checks.operand(name, x, is_cache=True)
    spec, (pages, size), most = spec_of(jax.typeof(x)), x.shape[:2], _extension.MAX_LENGTH
    if any(axes for i, axes in enumerate(spec) if i != 2):
        raise ValueError(
            f"{name} can be sharded over its heads, but got {spec}; for a pool on each device, use shard_map"
        )
    if jax.export.is_symbolic_dim(size) or size == 0:
        raise ValueError(
            f"{name} must have a fixed page size of 1 or more, but got shape {x.shape}; only the number of "
            "pages may be symbolic"
        )
    if not jax.export.is_symbolic_dim(pages) and pages * size > most:
        raise ValueError(
            f"{name} can have up to {most} rows in all, but got {pages} pages of {size}; split it into "
            "several pools"
        )
    return x


def pools(query: Array, key_pages: Any, value_pages: Any, value_dim: Any) -> tuple[Array, Array, int]:
    """A latent pool is both of them. Otherwise the value dim is zero."""
    if (value_pages is None) == (value_dim is None):
        raise TypeError(
            "paged_attention takes either value_pages, or value_dim for values that are the first columns of "
            f"key_pages, but got {'neither' if value_dim is None else 'both'}; give None for the other"
        )
    key = pool("key_pages", key_pages)
    value = key if value_pages is None else pool("value_pages", value_pages)
    if value.shape[:2] != key.shape[:2]:
        raise ValueError(
            f"value_pages must have key_pages's pages and page size, {key.shape[:2]}, but got "
            f"{value.shape[:2]}; allocate the two pools alike, since one table serves both"
        )
    checks.heads_agree(query, key, value, "key_pages", "value_pages")
    if value_dim is None:
        return key, value, 0
    if not 0 < (columns := checks.integer("value_dim", value_dim)) <= key.shape[-1]:
        raise ValueError(
            f"value_dim must be from 1 to key_pages's head dim, {key.shape[-1]}, but got {columns}; for "
            "wider values, give value_pages"
        )
    return key, value, columns


def new_rows(x: Any, pages: Array, is_scaled: bool) -> Array:
    new = checks.operand("new", x, is_cache=True)
    if new.dtype.itemsize == 1 and (new.dtype != pages.dtype or is_scaled):
        raise TypeError(
            f"8-bit rows are stored as they are, so new must have the pool's dtype, {pages.dtype}, and no "
            f"scale, but got {new.dtype}{' and a scale' * is_scaled}; to convert it, first cast it to float32"
        )
    if new.shape[-2:] != pages.shape[2:]:
        raise ValueError(
            f"new must have the pool's heads and head dim, {pages.shape[2:]}, but got shape {new.shape}; "
            "give the keys or values as [..., T, K, H]"
        )
    return new


def flat_rows(name: str, x: Array, query_seq_lengths: Any) -> None:
    if x.ndim != 3:
        raise ValueError(
            f"with query_starts, {name} must have shape [tokens, heads, head_dim], but got {x.shape}; for "
            "several flat batches, use vmap"
        )
    if query_seq_lengths is not None:
        raise TypeError("query_starts says how many rows each example has, so leave query_seq_lengths out")


def paged_options(options: Mapping[str, Any], is_flat: bool) -> None:
    if not checks.flag("is_causal", options.get("is_causal", True)):
        raise ValueError(
            "paged_attention is always causal, but got is_causal=False; leave is_causal out, or gather the "
            "pages and call attention"
        )
    if checks.layout(options.get("layout", "BTNH")).heads_first:
        raise ValueError(
            'paged_attention takes only layout="BTNH", as its pages are [pages, page_size, heads, head_dim]; '
            "swap the query's axes"
        )
    if names := [name for name in ("key_value_seq_lengths", "query_offset") if name in options]:
        raise TypeError(
            f"paged_attention takes no {' or '.join(names)}: lengths says where the keys and queries end, "
            "so give that alone"
        )
    if is_flat and (rate := checks.dropout_rate(options.get("dropout_rate", 0.0))):
        raise ValueError(
            f"a flat batch takes no dropout, but got query_starts and dropout_rate={rate}; pad the queries "
            "to [B, T, N, H], and give query_seq_lengths"
        )
