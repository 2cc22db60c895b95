"""What the quantized layers of nnx and linen share: their start and their arithmetic."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_fmha._quantized import checks
from jax_fmha._quantized.api import quantized_matmul
from jax_fmha._quantized.quantize import FormatLike, quantize
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight
from jax_fmha._sharding import sharded_like


def as_quantized(kernel: Any, format: FormatLike, block_size: int | None) -> QuantizedWeight:
    if isinstance(kernel, QuantizedWeight):
        return checked_weight("kernel", kernel)
    return quantize(checks.float_array("kernel", kernel), format, block_size=block_size)


def bias_shape(weight: QuantizedWeight) -> tuple[int, ...]:
    return (*weight.shape[:-2], weight.shape[-1])


def checked_bias(bias: Any, weight: QuantizedWeight) -> Array:
    bias = checks.float_array("bias", bias)
    if bias.shape != bias_shape(weight):
        raise ValueError(f"bias must have shape {bias_shape(weight)}, but got {bias.shape}")
    return bias


def has_lora(rank: Any) -> bool:
    return checks.integer("lora_rank", rank, least=0) > 0


def initial_lora_a(key: Array, shape: tuple[int, ...], rank: int, dtype: DTypeLike) -> Array:
    """The first factor for a weight of `shape`, drawn as `nnx.LoRA` draws it."""
    draw = jax.nn.initializers.he_uniform(batch_axis=tuple(range(len(shape) - 2)))
    return draw(key, (*shape[:-1], rank), dtype)


def initial_lora_b(shape: tuple[int, ...], rank: int, dtype: DTypeLike) -> Array:
    """Zeros, so that a new adapter changes nothing."""
    return jnp.zeros((*shape[:-2], rank, shape[-1]), dtype)


def apply(
    x: Array,
    weight: QuantizedWeight,
    bias: Array | None,
    lora: tuple[Array, Array] | None,
    *,
    lora_alpha: float | None,
    dtype: DTypeLike | None,
    implementation: Any,
) -> Array:
    x = jnp.asarray(x, dtype)
    y = quantized_matmul(x, weight, bias, implementation=implementation)
    if lora is None:
        return y
    a, b = (factor.astype(x.dtype) for factor in lora)
    update = sharded_like(y, lambda x, a, b: jnp.dot(jnp.dot(x, a), b), x, a, b)
    return y + (update if lora_alpha is None else update * (lora_alpha / len(b)))
