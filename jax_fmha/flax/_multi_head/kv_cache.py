"""Decode mode: appends tokens to a KV cache of Flax's form, and attends over the filled part."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention import array_options, checks
from jax_fmha.flax._multi_head.options import Options, Results, attend

_POSITIONS = "query_offset", "query_seq_lengths", "key_value_seq_lengths"


class KVCache(NamedTuple):
    """Its fields have the names of Flax's variables."""

    cached_key: Array  # [..., S, K, H]
    cached_value: Array
    cache_index: Array  # The number of filled positions, which all examples share.

    def appended(self, key: Array, value: Array) -> "KVCache":
        self._check(key)
        axis = key.ndim - 3
        keys, values = (
            jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.cache_index, axis)
            for old, new in ((self.cached_key, key), (self.cached_value, value))
        )
        return KVCache(keys, values, self.cache_index + key.shape[-3])

    def _check(self, key: Array) -> None:
        shape, dtype, tokens = self.cached_key.shape, self.cached_key.dtype, key.shape[-3]
        if dtype.name not in checks.DTYPES:
            raise TypeError(
                f"the layer's cache must hold floats of 16 bits or more, but has {dtype}; for an 8-bit "
                "cache, use write_pages and paged_attention"
            )
        if key.shape[:-3] != shape[:-3]:
            raise ValueError(
                f"the layer's cache has the batch dims {shape[:-3]}, but the inputs have {key.shape[:-3]}; "
                "make the cache for inputs of [*batch, max_length, features]"
            )
        end = tokens if isinstance(self.cache_index, jax.core.Tracer) else int(self.cache_index) + tokens
        if not jax.export.is_symbolic_dim(shape[-3] - end) and end > shape[-3]:
            raise ValueError(
                f"the layer's cache has room for {shape[-3]} tokens, but needs it for {end}; make the cache "
                "for inputs of [*batch, max_length, features], with a larger max_length"
            )

    def attend(self, attention_fn: Callable[..., Any], query: Array, options: Options) -> Results:
        """The query's rows are the last filled positions."""
        filled, (tokens, room) = self.cache_index, (query.shape[-3], self.cached_key.shape[-3])
        # The cache's dtype decides, since a cast of the cache would read all of it, filled or not.
        own = {"dtype": self.cached_key.dtype, "is_causal": True}
        own |= {"query_offset": filled - tokens, "key_value_seq_lengths": filled}
        if (ids := options.get("segment_ids")) is not None and not isinstance(ids, tuple | list):
            own["segment_ids"] = _segment_pair(ids, filled - tokens, tokens, room)
        qkv = query, self.cached_key, self.cached_value
        output, *others = attend(attention_fn, qkv, options | own, ("query_offset", "key_value_seq_lengths"))
        # A traced write past the end cannot raise, and has replaced earlier keys.
        return tuple(jnp.where(filled <= room, x, jnp.nan) for x in (output.astype(query.dtype), *others))


def check(attention_fn: Callable[..., Any], query: Array, key: Array, options: Options) -> None:
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(
            f"in decode mode each query brings its own key, but got {query.shape[-3]} queries and "
            f"{key.shape[-3]} keys; for cross-attention, use decode=False"
        )
    if given := [name for name in _POSITIONS if options.get(name) is not None]:
        raise TypeError(
            f"in decode mode the layer's cache gives the positions and lengths, so leave {given[0]} out. For "
            "prompts of unequal lengths, pad on the left, and give segment_ids that are negative there"
        )
    # A function that swallows unknown keywords would attend to the unfilled part, with no error.
    if "query_offset" not in inspect.signature(attention_fn).parameters:
        raise TypeError(
            "in decode mode attention_fn must name the argument query_offset, the first query's position. "
            "Write it as `def f(query, key, value, *, query_offset=0, **options)`, and pass both on to "
            "jax_fmha.flax.attention_fn. To decode with Flax's own attention_fn, use Flax's own layer"
        )


def _segment_pair(ids: Any, start: Array, tokens: int, room: int) -> tuple[Array, Array]:
    if jnp.shape(ids)[-1:] != (room,):
        raise ValueError(
            f"in decode mode segment_ids must have an id for each of the cache's {room} positions, but got "
            f"shape {jnp.shape(ids)}; pad them to that length, or give a pair, for the new tokens and "
            "for the cache"
        )
    ids = array_options.ids_array("segment_ids", ids)
    return jax.lax.dynamic_slice_in_dim(ids, start, tokens, ids.ndim - 1), ids
