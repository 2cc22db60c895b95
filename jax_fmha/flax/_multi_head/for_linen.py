"""The attention layer for linen."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from flax import linen
from jax import Array

from jax_fmha.flax import _attention
from jax_fmha.flax._multi_head import kv_cache
from jax_fmha.flax._multi_head import options as call_options
from jax_fmha.flax._multi_head.kv_cache import KVCache
from jax_fmha.flax._multi_head.options import Options, Results

# Flax's own code makes the projections, so they get its names and initial values. Without linen's wrapper,
# interceptors and `capture_intermediates` see one call of the layer rather than two.
_flax_call: Callable[..., Array] = inspect.unwrap(linen.MultiHeadDotProductAttention.__call__)


class _WithFields:
    """A view of a layer in which some fields have other values."""

    def __init__(self, layer: linen.Module, **fields: Any) -> None:
        vars(self).update(fields)
        self._layer = layer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


class MultiHeadDotProductAttention(linen.MultiHeadDotProductAttention):
    """linen's layer on fused attention, whose calls also take the options of `jax_fmha.attention`.

    It has the attributes, parameters and cache of `linen.MultiHeadDotProductAttention`, so each loads the
    other's checkpoints. Set `dtype=jnp.bfloat16` for the fast kernels.

    Attributes:
        attention_fn: gets the projected query, key and value, Flax's keywords and the call's options. Use
            `make_attention_fn` to fix options for every call. To add rotary embeddings, wrap
            `jax_fmha.flax.attention_fn`. In decode mode a wrapper gets the whole cache, and must name the
            argument `query_offset`, which is the first query's position.
        precision: as in Flax, or `"8bit"` as in `jax_fmha.attention`, which leaves the projections alone.

    Example:
        ```python
        layer = MultiHeadDotProductAttention(num_heads=8, dtype=jnp.bfloat16)
        y = layer.apply(variables, x, is_causal=True, segment_ids=segment_ids)
        ```
    """

    attention_fn: Callable[..., Array] = _attention.attention_fn

    @linen.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_k: Array | None = None,
        inputs_v: Array | None = None,
        *,
        inputs_kv: Array | None = None,
        mask: Array | None = None,
        deterministic: bool | None = None,
        dropout_rng: Array | None = None,
        sow_weights: bool = False,
        **options: Any,
    ) -> Any:
        """Projects the inputs, attends, and projects the result.

        With `decode=True`, `init` makes an empty cache as long as its inputs. Each later call appends its `T`
        tokens to the cache, and attends causally over the filled part. `T` may be a whole prompt. A call past
        the cache's end raises `ValueError`, or under `jit` gives NaN.

        Args:
            inputs_q: `[..., T, features]`.
            inputs_k: `[..., S, features]`; `inputs_q` by default.
            inputs_v: `[..., S, features]`; `inputs_k` by default.
            inputs_kv: Flax's deprecated name for both.
            mask: broadcasts to `[..., N, T, S]`; nonzero keeps a key. In decode mode `S` is the cache's.
            deterministic: turns dropout off. By default, the layer's attribute decides.
            dropout_rng: a key for dropout; by default, one from the `"dropout"` stream.
            sow_weights: needs Flax's own `attention_fn`, since fused attention never stores the weights.
            **options: those of `jax_fmha.attention`, such as `is_causal`, `segment_ids` or `sinks`, except
                `layout`, `dropout_rate` and `broadcast_dropout`. In decode mode the cache gives the offset
                and the lengths, and `segment_ids` cover the cache's whole length.

        Returns:
            The output, `[..., T, out_features]`. With `return_residual` or `return_max_score`, a tuple of it
                and those results.

        Raises:
            TypeError: for an unknown option, or one of the wrong type.
            ValueError: for a bad shape.
        """
        options = call_options.checked(options)
        others: list[Array] = []

        # linen passes only the keywords that the signature names. With `**kwargs` it would lose the mask.
        @functools.wraps(
            _attention.attention_fn if _takes_any(self.attention_fn) else self.attention_fn, (), ()
        )
        def attention_fn(query: Array, key: Array, value: Array, **keywords: Any) -> Array:
            nonlocal others
            if "precision" in keywords:
                keywords["precision"] = self.precision
            heads, *others = self._attend(query, key, value, keywords | options)
            return heads

        precision = call_options.projections_precision(self.precision)
        output = _flax_call(
            _WithFields(self, attention_fn=attention_fn, decode=False, precision=precision),
            inputs_q,
            inputs_k,
            inputs_v,
            inputs_kv=inputs_kv,
            mask=mask,
            deterministic=deterministic,
            dropout_rng=dropout_rng,
            sow_weights=sow_weights,
        )
        return (output, *others) if others else output

    @linen.nowrap
    def _attend(self, query: Array, key: Array, value: Array, keywords: Options) -> Results:
        if not self.decode:
            return call_options.attend(self.attention_fn, (query, key, value), keywords)
        kv_cache.check(self.attention_fn, query, key, keywords)
        exists = self.has_variable("cache", "cached_key")
        variables = (
            self.variable("cache", "cached_key", jnp.zeros_like, key),
            self.variable("cache", "cached_value", jnp.zeros_like, value),
            self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32),
        )
        cache = KVCache(*(x.value for x in variables)).appended(key, value)
        if exists:  # The call that makes the cache only gives it its length.
            for variable, array in zip(variables, cache, strict=True):
                variable.value = array
        return cache.attend(self.attention_fn, query, keywords)


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(x.kind is x.VAR_KEYWORD for x in inspect.signature(function).parameters.values())
