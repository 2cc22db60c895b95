"""What the quantized layers of nnx and linen share: initialization and the forward pass."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jax_fmha._core.backends import check_implementation, current_precision
from jax_fmha._core.sharding import sharded_like
from jax_fmha._quantized import checks
from jax_fmha._quantized.formats.decode import dequantize
from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike, quantize
from jax_fmha._quantized.matmul.api import Precision, quantized_matmul
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight


def as_quantized(kernel: Any, format: FormatLike, block_size: BlockSize) -> QuantizedWeight:
    if isinstance(kernel, QuantizedWeight):
        return checked_weight("kernel", kernel)
    return quantize(checks.float_array("kernel", kernel), format, block_size=block_size)


def bias_shape(weight: QuantizedWeight) -> tuple[int, ...]:
    return (*weight.shape[:-2], weight.shape[-1])


def checked_bias(bias: Any, weight: QuantizedWeight) -> Array:
    bias = checks.float_array("bias", bias)
    if bias.shape != bias_shape(weight):
        raise ValueError(
            f"bias must have shape {bias_shape(weight)}, but got {bias.shape}; give one value for each output"
        )
    return bias


def has_lora(rank: Any) -> bool:
    return checks.integer("lora_rank", rank, least=0) > 0


def initial_lora_a(key: Array, shape: tuple[int, ...], rank: int, dtype: DTypeLike) -> Array:
    """LoRA's A matrix for a weight of `shape`, initialized as in `nnx.LoRA`."""
    draw = jax.nn.initializers.he_uniform(batch_axis=tuple(range(len(shape) - 2)))
    return draw(key, (*shape[:-1], rank), dtype)


def initial_lora_b(shape: tuple[int, ...], rank: int, dtype: DTypeLike) -> Array:
    """Zeros, so that a new adapter changes nothing."""
    return jnp.zeros((*shape[:-2], rank, shape[-1]), dtype)


def float_precision(precision: lax.PrecisionLike) -> lax.PrecisionLike:
    """For a matmul with no quantized weight, such as the adapter's."""
    return None if precision == "8bit" else precision


@dataclasses.dataclass(frozen=True)
class Matmul:
    """A layer's options for `x @ kernel + bias`. None stands for Flax's default."""

    dtype: DTypeLike | None
    precision: lax.PrecisionLike  # Or "8bit".
    implementation: Any
    promote: Callable[[Array, Array, Array | None], Any] | None
    dot_general: Callable[..., Array] | None = None
    # For `dot_general`. Only those that Flax passes, since a custom one may take no others.
    keywords: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def float_precision(self) -> lax.PrecisionLike:
        return float_precision(self.precision)

    def __call__(self, x: Array, weight: QuantizedWeight, bias: Array | None) -> tuple[Array, Array]:
        """Returns `x` in the dtype that it was multiplied in, and the result."""
        if self.promote is not None:
            return self._dequantized("promote_dtype", *self.promote(x, self._kernel(weight), bias))
        x = jnp.asarray(x, self.dtype)
        if self.dtype is None and not jnp.issubdtype(x.dtype, jnp.inexact):
            x = x.astype(weight.dtype)
        result = jax.dtypes.canonicalize_dtype(self.keywords.get("preferred_element_type", x.dtype))
        with jax.numpy_dtype_promotion("standard"):
            wide = jnp.promote_types(x.dtype, result)
        if (reason := self._dequantize_reason(wide)) is not None:
            kernel = self._kernel(weight, jnp.float32).astype(x.dtype)
            return self._dequantized(reason, x, kernel, None if bias is None else bias.astype(x.dtype))
        # `quantized_matmul` rounds to its input's dtype, so upcast before it, not after.
        x = x.astype(wide)
        with self._precision_scope():
            y = self._fused(x, weight, bias)
        if (sharding := self.keywords.get("out_sharding")) is not None:
            y = jax.reshard(y, sharding)
        return x, y.astype(result) if bias is None else y  # As in Flax, a bias promotes the result.

    def low_rank(self, x: Array, a: Array, b: Array) -> Array:
        return jnp.dot(jnp.dot(x, a, precision=self.float_precision), b, precision=self.float_precision)

    def _fused(self, x: Array, weight: QuantizedWeight, bias: Array | None) -> Array:
        precision: Precision = "8bit" if self.precision == "8bit" else None
        return quantized_matmul(x, weight, bias, precision=precision, implementation=self.implementation)

    def _kernel(self, weight: QuantizedWeight, dtype: DTypeLike | None = None) -> Array:
        return dequantize(weight, dtype)

    def _plain(self, x: Array, kernel: Array, bias: Array | None) -> Array:
        dot_general = lax.dot_general if self.dot_general is None else self.dot_general
        y = dot_general(
            x, kernel, (((x.ndim - 1,), (0,)), ((), ())), precision=self.float_precision, **self.keywords
        )
        return y if bias is None else y + lax.expand_dims(bias, range(y.ndim - 1))

    def _dequantize_reason(self, dtype: jnp.dtype) -> str | None:
        """The option that `quantized_matmul` does not support, or None."""
        if self.dot_general is not None:
            return "dot_general"
        if isinstance(self.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
            return "precision"
        return None if dtype.name in checks.FLOAT_DTYPES else "dtype"

    def _precision_scope(self) -> contextlib.AbstractContextManager[Any]:
        if self.float_precision is None:
            return contextlib.nullcontext()
        precision: Any = current_precision(self.precision)
        highest = max(precision, key=lambda x: x.value) if isinstance(precision, tuple) else precision
        return jax.default_matmul_precision(
            highest.name.lower() if isinstance(highest, lax.Precision) else highest.name
        )

    def _dequantized(self, reason: str, x: Array, kernel: Array, bias: Array | None) -> tuple[Array, Array]:
        check_implementation(self.implementation)
        if self.implementation not in (None, "xla"):
            raise ValueError(
                f"implementation must be None or 'xla' for a layer whose {reason} needs the decoded weight, "
                f"but got {self.implementation!r}; leave implementation out"
            )
        return x, self._plain(x, kernel, bias)


def apply(
    matmul: Matmul,
    x: Array,
    weight: QuantizedWeight,
    bias: Array | None,
    lora: tuple[Array, Array] | None,
    lora_alpha: float | None,
) -> Array:
    x, y = matmul(x, weight, bias)
    if lora is None:
        return y
    a, b = (factor.astype(x.dtype) for factor in lora)
    update = sharded_like(y, matmul.low_rank, x, a, b)
    return y + (update if lora_alpha is None else update * (lora_alpha / a.shape[-1])).astype(y.dtype)
