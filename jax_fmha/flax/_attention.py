"""`attention` in the form that Flax's attention layers call."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._attention import array_options, checks
from jax_fmha._attention.api import attention
from jax_fmha._core.backends import check_implementation
from jax_fmha._core.option_names import suggestion
from jax_fmha.flax._caller import calling_layer

_LAYER_OWNS_DROPOUT = "set dropout on the layer, which knows when it is training"
_LAYER_TAKES_OUTPUT = "Flax's layers take only the output; give it to a call of one of jax_fmha.flax's"
_UNUSABLE_OPTIONS = {
    "return_residual": _LAYER_TAKES_OUTPUT,
    "return_max_score": _LAYER_TAKES_OUTPUT,
    "layout": "a Flax layer gives [..., length, heads, head_dim], so leave it out",
    "mask": "pass it when you call the layer",
    "dropout_rate": _LAYER_OWNS_DROPOUT,
    "dropout_rng": _LAYER_OWNS_DROPOUT,
    "broadcast_dropout": _LAYER_OWNS_DROPOUT,
}
_USABLE_OPTIONS = inspect.signature(attention).parameters.keys() - {
    "query",
    "key",
    "value",
    *_UNUSABLE_OPTIONS,
}

# The keywords that the calling layer relies on, or None if it is not one of ours. A user's wrapper in between
# could drop them unnoticed.
required_keywords = contextvars.ContextVar[tuple[str, ...] | None]("required_keywords", default=None)


def _unknown_option(function: str, name: str) -> TypeError:
    remedy = suggestion(name, _USABLE_OPTIONS)
    if name == "input_positions":
        remedy = "for rotary embeddings, wrap attention_fn in a function that takes it and rotates"
    return TypeError(f"{function} got the unknown option {name!r}; {remedy}")


def _check_names(options: dict[str, Any]) -> None:
    for name in options:
        if name in _UNUSABLE_OPTIONS:
            raise TypeError(f"make_attention_fn cannot fix {name}: {_UNUSABLE_OPTIONS[name]}")
        if name not in _USABLE_OPTIONS:
            raise _unknown_option("make_attention_fn", name)


def _refuse_unfusable(module: object, **einsums: object) -> None:
    if module is not None:
        raise ValueError(
            "sow_weights=True needs the attention weights, which fused attention never stores; "
            "use Flax's own attention_fn to inspect them"
        )
    for name, einsum in einsums.items():
        if einsum is not None:
            raise ValueError(
                f"{name} must be None: fused attention computes its own products; leave {name}_cls out, or "
                "use Flax's own attention_fn"
            )


def _position(mask: Array | None, query: Array, key: Array) -> Array | int:
    """The position of a single query, whose keys may be a KV cache."""
    if (caller := calling_layer()) is not None and (position := caller.cache_position()) is not None:
        return position
    if mask is None:
        return 0
    # For a cache that is not the layer's own, only the mask says how far it is filled.
    batch, keys = query.shape[:-3], key.shape[-3]
    cells = (*batch, query.shape[-2], 1, keys)
    kept = jnp.asarray(array_options.mask(jnp.asarray(mask, bool), cells)).any((-3, -2))
    return jnp.where(kept, jnp.arange(keys, dtype=jnp.int32).reshape((1,) * len(batch) + (keys,)), 0).max(-1)


def _is_plain(value: Any) -> bool:
    is_window = isinstance(value, tuple) and all(type(side) is int for side in value)
    return is_window or isinstance(value, int | float | str | None)


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Makes an `attention_fn` with fixed options, for a linen or nnx attention layer.

    Args:
        **options: arguments of `jax_fmha.attention` to fix for every call, such as `is_causal=True`. The
            mask and dropout come from the layer, and so does the precision unless it is `"8bit"`. An array
            may be an `nnx.Variable`, and `score_mod` and `mask_mod` may read some.

    Returns:
        A function, or an `nnx.Module` if the options have variables that belong to no module whose `__init__`
            is running. Either way the variables are trained and saved with the model.

    Raises:
        TypeError: for an option that is unknown or that a layer cannot use.

    Example:
        ```python
        attend = jax_fmha.flax.make_attention_fn(is_causal=True, local_window_size=(255, 0))
        layer = nnx.MultiHeadAttention(8, 512, attention_fn=attend, decode=False, rngs=nnx.Rngs(0))
        ```
    """
    _check_names(options)
    if options.get("precision", "8bit") != "8bit":
        raise TypeError('make_attention_fn cannot fix precision, but for "8bit": set it on the layer')
    check_implementation(options.get("implementation"))
    checks.flag("is_causal", options.get("is_causal", False))
    # Flax compares functions by identity, so equal options must give the same one, or jit retraces.
    if all(map(_is_plain, options.values())):
        return _shared_attention_fn(**dict(sorted(options.items())))
    if _may_have_variables():
        from jax_fmha.flax import _variables

        return _variables.bound(_new_attention_fn, options)
    return _new_attention_fn(**options)


def _may_have_variables() -> bool:
    """Checks without importing Flax, which is optional and slow to load."""
    return "flax.nnx" in sys.modules


def _set_up_linen_mods(options: dict[str, Any]) -> None:
    """A linen module creates its params in its first call, which must not be inside `attention`'s trace."""
    linen = sys.modules.get("flax.linen")
    for name, scores in (("score_mod", 1), ("mask_mod", 0)):
        if linen is not None and isinstance(mod := options.get(name), linen.Module):
            mod(*[jnp.float32(0)] * scores, *[jnp.int32(0)] * 4)


def _merged(fixed: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The options of `make_attention_fn` and those of a call, in which None is as good as absent."""
    if unknown := sorted(given.keys() - _USABLE_OPTIONS - {"return_residual", "return_max_score"}):
        raise _unknown_option("attention_fn", unknown[0])
    given = {name: x for name, x in given.items() if x is not None}
    if missing := [name for name in required_keywords.get() or () if name not in given]:
        raise TypeError(
            f"in decode mode the layer gives its attention_fn {missing[0]}, but a wrapper has dropped it; "
            "pass query_offset and all other keywords on to jax_fmha.flax.attention_fn"
        )
    if twice := [name for name in given if fixed.get(name) is not None]:
        raise ValueError(f"{twice[0]} was given both to make_attention_fn and to this call; give it once")
    return fixed | given


def _new_attention_fn(**fixed: Any) -> Callable[..., Array]:
    always_causal = checks.flag("is_causal", fixed.pop("is_causal", False))
    fixed_precision = fixed.pop("precision", None)

    # linen drops each keyword that this signature does not name, so `**options` alone would lose the mask.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | tuple[Array, ...] | None = None,
        mask: Array | None = None,
        *,
        broadcast_dropout: bool = True,
        dropout_rng: Array | None = None,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        precision: jax.lax.PrecisionLike = None,
        module: object = None,
        is_causal: bool = False,
        force_fp32_for_softmax: bool = False,  # Ignored: the softmax is always float32.
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
        query_offset: ArrayLike | None = None,
        **options: Any,
    ) -> Array:
        """`jax_fmha.attention` with the arguments of Flax's `dot_product_attention`, and its own options."""
        _refuse_unfusable(
            module,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )
        options = _merged(fixed, options | {"bias": bias, "query_offset": query_offset})
        _set_up_linen_mods(options)
        if _may_have_variables():
            from jax_fmha.flax import _variables

            _variables.check_wrapper()
        if dtype is None:
            with jax.numpy_dtype_promotion("standard"):
                dtype = jnp.result_type(query, key, value)
            dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
        # nnx passes is_causal=False unless told otherwise, which must not undo a fixed True.
        is_causal = checks.flag("is_causal", is_causal) or always_causal
        uses_positions = is_causal or any(
            options.get(name) is not None
            for name in ("local_window_size", "alibi_slopes", "score_mod", "mask_mod")
        )
        # Our own layers give the offset if they have one.
        lacks_offset = options.get("query_offset") is None and required_keywords.get() is None
        if uses_positions and lacks_offset and query.shape[-3:-2] == (1,):
            options["query_offset"] = _position(mask, query, key)
        return attention(
            jnp.asarray(query, dtype),
            jnp.asarray(key, dtype),
            jnp.asarray(value, dtype),
            mask=None if mask is None else jnp.asarray(mask, bool),  # Flax's masks are float32.
            is_causal=is_causal,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_rng=None if deterministic else dropout_rng,
            broadcast_dropout=broadcast_dropout,
            precision=fixed_precision or precision,
            **options,
        )

    return attention_fn


_shared_attention_fn = functools.lru_cache(None, typed=True)(_new_attention_fn)

attention_fn = make_attention_fn()
"""Fused attention as the `attention_fn` of `nnx.MultiHeadAttention` or `linen.MultiHeadDotProductAttention`.

It takes the arguments of Flax's `dot_product_attention`, and the options of `jax_fmha.attention`. The softmax
is always in float32 or wider. A fully masked row gives zeros, where Flax gives the mean of the values.
"""
