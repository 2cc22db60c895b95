"""Keras's layers, where they compute a softmax of their own. Otherwise they call `jax.nn`."""

import math
import re
import sys
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._override.fused import attend
from jax_fmha._override.target import Original, Target, result_of

_WANTS_WEIGHTS = "return_attention_scores=True asks for the weights, which fused attention never stores"


def _keras() -> Any:
    return sys.modules["keras"]


def _require_version(least: tuple[int, int], what: str) -> None:
    if tuple(map(int, re.findall(r"\d+", _keras().__version__)[:2])) < least:
        raise ValueError(f"{what} needs Keras {least[0]}.{least[1]} or later")


def _require_own_methods(layer: Any, base: type, *names: str) -> None:
    for name in names:
        if getattr(getattr(layer, name), "__func__", None) is not getattr(base, name):
            raise TypeError(f"{type(layer).__name__} has its own {name}, which needs the attention weights")


def _attend(
    query: Array, key: Array, value: Array, rate: float, generator_owner: Any, **options: Any
) -> Array:
    """It draws one seed, as Keras does, and none if the call is left: the original will then draw its own."""
    if rate == 0:
        return attend(query, key, value, None, **options)[0]
    generator = generator_owner.seed_generator
    state = generator.state.value
    try:
        options |= {"dropout_rate": rate, "dropout_rng": generator.next()}
        return attend(query, key, value, None, **options)[0]
    except (TypeError, ValueError):
        generator.state.assign(state)
        raise


def _rows(x: Array, axes: tuple[int, ...]) -> Array:
    """[..., length, heads, head_dim], for attention over these axes at once."""
    moved = jnp.moveaxis(x, axes, range(-2 - len(axes), -2))
    return jax.lax.collapse(moved, x.ndim - 2 - len(axes), x.ndim - 2)


def _cells(mask: Array, query: Array, key: Array, axes: tuple[int, ...]) -> Array:
    """Keras's mask, [..., N, *query axes, *key axes], with each group as one axis. It may lack N and more."""
    count = len(axes)
    while mask.ndim < query.ndim - 1 + count:
        mask = jnp.expand_dims(mask, -2 * count - 1)
    outer, groups = mask.shape[: -2 * count], (mask.shape[-2 * count : -count], mask.shape[-count:])
    rows, columns = (
        group if set(group) == {1} else tuple(x.shape[axis] for axis in axes)
        for group, x in zip(groups, (query, key), strict=True)
    )
    return jnp.broadcast_to(mask, outer + rows + columns).reshape(*outer, math.prod(rows), math.prod(columns))


def _compute_attention(
    original: Original,
    self: Any,
    query: Array,
    key: Array,
    value: Array,
    attention_mask: Array | None,
    training: bool | None,
    return_attention_scores: bool = False,  # `GroupQueryAttention` has it as an attribute.
    use_causal_mask: bool = False,
) -> Any:
    layers = _keras().layers
    if _keras().backend.backend() != "jax":
        return NotImplemented
    if return_attention_scores or getattr(self, "_return_attention_scores", False):
        raise ValueError(_WANTS_WEIGHTS)
    if self.dropout == 0 and query.ndim == 4:
        return NotImplemented
    _require_version((3, 10), "a layer with dropout, or with several attention axes,")
    if isinstance(self, layers.MultiHeadAttention):
        base, axes, scale = layers.MultiHeadAttention, self._attention_axes, self._inverse_sqrt_key_dim
    else:
        base, axes, scale = layers.GroupQueryAttention, (1,), self._inverse_sqrt_head_dim
    _require_own_methods(self, base, "_masked_softmax", "_compute_causal_mask")
    softmax, dropout = self._softmax, self._dropout_layer
    if (type(softmax), type(dropout)) != (layers.Softmax, layers.Dropout) or dropout.noise_shape is not None:
        raise TypeError(f"{type(self).__name__} has its own softmax or dropout, which needs the weights")
    if not axes or (use_causal_mask and query.ndim != 4):
        raise ValueError("it has no attention axis, or a causal mask on inputs of more than three dims")

    expected, _ = result_of(original, training=False)  # In training it would draw a seed.
    mask = None if attention_mask is None else jnp.asarray(attention_mask)
    if mask is not None and mask.dtype != bool:
        _require_version((3, 14), "a mask that is not boolean")  # Earlier ones multiply by it.
        mask = mask.astype(bool) if use_causal_mask else mask > 0.5
    output = _attend(
        _rows(query, axes),
        _rows(key, axes),
        _rows(value, axes),
        dropout.rate if training and self.dropout > 0 else 0,
        dropout,
        mask=None if mask is None else _cells(mask, query, key, axes),
        scale=scale,
        is_causal=use_causal_mask,
    )
    output = output.reshape(*output.shape[:-3], *(query.shape[axis] for axis in axes), *output.shape[-2:])
    return jnp.moveaxis(output, range(-2 - len(axes), -2), axes).astype(expected.dtype), None


def _single_head(
    original: Original,
    self: Any,
    inputs: list[Array],
    mask: list[Array | None] | None,
    training: bool | None,
    return_attention_scores: bool,
    use_causal_mask: bool,
) -> Any:
    if _keras().backend.backend() != "jax":
        return NotImplemented
    if return_attention_scores:
        raise ValueError(_WANTS_WEIGHTS)
    if self.score_mode != "dot":
        raise ValueError(f'score_mode="{self.score_mode}" is not a dot product')
    _require_own_methods(
        self, _keras().layers.Attention, "_calculate_scores", "_calculate_score_mask", "_apply_scores"
    )
    expected = result_of(original, training=False)
    query, value, key = (jnp.asarray(x)[..., None, :] for x in (*inputs, inputs[1])[:3])
    if query.ndim != 4:
        raise ValueError(f"its inputs have {query.ndim - 1} dims, not [batch, length, features]")
    query_mask, key_mask = (None if x is None else jnp.asarray(x, bool) for x in (mask or (None, None))[:2])
    if key_mask is not None:
        _require_version((3, 16), "a masked value")  # Earlier ones give a fully masked row other weights.
        if key_mask.ndim != 2:
            raise ValueError(f"its value's mask has {key_mask.ndim} dims, not [batch, length]")
    output = _attend(
        query,
        key,
        value,
        self.dropout if training else 0,
        self,
        mask=None if key_mask is None else key_mask[:, None, None],
        scale=1.0 if self.scale is None else _keras().ops.convert_to_tensor(self.scale),
        is_causal=use_causal_mask,
    )
    output = output.squeeze(-2).astype(expected.dtype)
    return output if query_mask is None else jnp.where(query_mask[..., None], output, 0)


_LAYERS = "keras.src.layers.attention"
TARGETS: tuple[Target, ...] = (
    Target(
        "keras.layers.MultiHeadAttention",
        f"{_LAYERS}.multi_head_attention",
        "MultiHeadAttention._compute_attention",
        _compute_attention,
    ),
    Target(
        "keras.layers.GroupQueryAttention",
        f"{_LAYERS}.grouped_query_attention",
        "GroupedQueryAttention._compute_attention",
        _compute_attention,
    ),
    Target("keras.layers.Attention", f"{_LAYERS}.attention", "Attention.call", _single_head),
)
