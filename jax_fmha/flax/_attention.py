"""`attention` in the form that Flax's attention layers call."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_fmha._attention import array_options, checks
from jax_fmha._attention.api import attention
from jax_fmha._backends import check_implementation

_LAYER_OWNS_DROPOUT = "set dropout on the layer, which knows when it is training"
_UNUSABLE_OPTIONS = {
    "return_residual": "a Flax layer takes only the output",
    "mask": "pass it when you call the layer",
    "precision": "set it on the layer",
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


def _check_names(options: dict[str, Any]) -> None:
    for name in options:
        if name in _UNUSABLE_OPTIONS:
            raise TypeError(f"make_attention_fn cannot fix {name}: {_UNUSABLE_OPTIONS[name]}")
        if name not in _USABLE_OPTIONS:
            allowed = ", ".join(sorted(_USABLE_OPTIONS))
            raise TypeError(f"make_attention_fn got the unknown option {name!r}; it takes {allowed}")


def _refuse_unfusable(module: object, **einsums: object) -> None:
    if module is not None:
        raise ValueError(
            "sow_weights=True needs the attention weights, which fused attention never stores; "
            "use Flax's own attention_fn to inspect them"
        )
    for name, einsum in einsums.items():
        if einsum is not None:
            raise ValueError(f"{name} must be None: fused attention computes its own products")


def _decoding_position(mask: Array, query: Array, key: Array) -> Array:
    """In decode mode a layer passes one query and its whole cache, and only the mask says how far it is."""
    batch, keys = query.shape[:-3], key.shape[-3]
    kept = jnp.asarray(array_options.mask(mask, (*batch, query.shape[-2], 1, keys))).any((-3, -2))
    return jnp.where(kept, jnp.arange(keys, dtype=jnp.int32).reshape((1,) * len(batch) + (keys,)), 0).max(-1)


def _is_plain(value: Any) -> bool:
    is_window = isinstance(value, tuple) and all(type(side) is int for side in value)
    return is_window or isinstance(value, int | float | str | None)


def make_attention_fn(**options: Any) -> Callable[..., Array]:
    """Makes an `attention_fn` for `linen.MultiHeadDotProductAttention` or `nnx.MultiHeadAttention`.

    Args:
        **options: arguments of `jax_fmha.attention` to fix for every call, such as `is_causal=True`. The
            mask, dropout and precision come from the layer.

    Raises:
        TypeError: for an option that is unknown or that a layer cannot use.
    """
    _check_names(options)
    check_implementation(options.get("implementation"))
    # Flax compares functions by identity, so equal options must give the same one, or jit traces anew.
    plain = all(map(_is_plain, options.values()))
    return (_shared_attention_fn if plain else _new_attention_fn)(**dict(sorted(options.items())))


def _new_attention_fn(**options: Any) -> Callable[..., Array]:
    always_causal = checks.flag("is_causal", options.pop("is_causal", False))
    fixed_bias, fixed_offset = options.pop("bias", None), options.pop("query_offset", None)
    uses_positions = any(
        options.get(name) is not None
        for name in ("local_window_size", "alibi_slopes", "score_mod", "mask_mod")
    )

    # linen drops each keyword that this signature does not name, so `**kwargs` would lose the mask.
    def attention_fn(
        query: Array,
        key: Array,
        value: Array,
        bias: Array | None = None,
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
        force_fp32_for_softmax: bool = False,  # Always met: the softmax is float32 either way.
        qk_attn_weights_einsum: Callable[..., Array] | None = None,
        attn_weights_value_einsum: Callable[..., Array] | None = None,
    ) -> Array:
        """`jax_fmha.attention` with the arguments of Flax's `dot_product_attention`."""
        _refuse_unfusable(
            module,
            qk_attn_weights_einsum=qk_attn_weights_einsum,
            attn_weights_value_einsum=attn_weights_value_einsum,
        )
        if bias is not None and fixed_bias is not None:
            raise ValueError("bias was given both to make_attention_fn and to this call; give it once")
        if dtype is None:
            with jax.numpy_dtype_promotion("standard"):
                dtype = jnp.result_type(query, key, value)
        mask = None if mask is None else jnp.asarray(mask, bool)  # Flax's masks are float32.
        # nnx passes is_causal=False unless told otherwise, which must not undo a fixed True.
        is_causal, offset = checks.flag("is_causal", is_causal) or always_causal, fixed_offset
        if (
            (is_causal or uses_positions)
            and offset is None
            and mask is not None
            and query.shape[-3:-2] == (1,)
        ):
            offset = _decoding_position(mask, query, key)
        return attention(
            jnp.asarray(query, dtype),
            jnp.asarray(key, dtype),
            jnp.asarray(value, dtype),
            bias=fixed_bias if bias is None else bias,
            mask=mask,
            is_causal=is_causal,
            query_offset=offset,
            dropout_rate=0.0 if deterministic else dropout_rate,
            dropout_rng=None if deterministic else dropout_rng,
            broadcast_dropout=broadcast_dropout,
            precision=precision,
            **options,
        )

    return attention_fn


_shared_attention_fn = functools.lru_cache(None, typed=True)(_new_attention_fn)

attention_fn = make_attention_fn()
