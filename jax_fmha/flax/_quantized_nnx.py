"""The quantized layer for nnx."""

from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._quantized.quantize import FormatLike, quantize
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight
from jax_fmha.flax import _quantized_layer as layer

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()


class QuantizedKernel(nnx.Variable[QuantizedWeight]):
    """Holds a `QuantizedWeight`. It is no `nnx.Param`, so gradients and optimizers pass it by."""


class QuantizedLinear(nnx.Module):
    """`nnx.Linear` with a frozen, quantized kernel, and optionally a LoRA adapter.

    It computes `x @ kernel + bias + x @ lora_a @ lora_b * lora_alpha / lora_rank`.

    Args:
        in_features, out_features, use_bias, param_dtype, bias_init, rngs: as in `nnx.Linear`.
        format, block_size: as in `jax_fmha.quantize`.
        dtype: the input is cast to it. With None the input's own dtype is that of the result.
        kernel_init: gives a float kernel, which is quantized, or a `QuantizedWeight`.
        lora_rank: 0 for no adapter. The factors are `nnx.LoRAParam`s.
        lora_alpha: by default `lora_rank`, which leaves the adapter unscaled.
        implementation: as in `jax_fmha.quantized_matmul`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        format: FormatLike = "dynamic8",
        block_size: int | None = 64,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = _LECUN_NORMAL,
        bias_init: Any = jax.nn.initializers.zeros,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        implementation: str | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        shape = (in_features, out_features)
        weight = layer.as_quantized(kernel_init(rngs.params(), shape, param_dtype), format, block_size)
        if weight.shape[-2:] != shape:
            raise ValueError(f"kernel_init must give shape {shape}, but gave {weight.shape}")
        bias = lora_a = lora_b = None
        if use_bias:
            bias = nnx.Param(bias_init(rngs.params(), layer.bias_shape(weight), param_dtype))
        if layer.has_lora(lora_rank):
            lora_a = nnx.LoRAParam(layer.initial_lora_a(rngs.params(), weight.shape, lora_rank, param_dtype))
            lora_b = nnx.LoRAParam(layer.initial_lora_b(weight.shape, lora_rank, param_dtype))
        self.kernel = QuantizedKernel(weight)
        self.bias: nnx.Variable[Array] | None = nnx.data(bias)
        self.lora_a: nnx.Variable[Array] | None = nnx.data(lora_a)
        self.lora_b: nnx.Variable[Array] | None = nnx.data(lora_b)
        self.in_features = in_features
        self.out_features = out_features
        self.use_bias = use_bias
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.lora_rank = lora_rank
        self.lora_alpha = lora_alpha
        self.implementation = implementation

    @classmethod
    def from_weight(
        cls,
        weight: QuantizedWeight,
        bias: ArrayLike | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """A layer around a weight that is already quantized.

        Args:
            weight, bias: `[..., in, out]` and `[..., out]`. Leading dims make a stack of layers.
            rngs: needed only for an adapter.
            **options: `dtype`, `param_dtype`, `lora_rank`, `lora_alpha` and `implementation`.
        """
        weight = checked_weight("weight", weight)
        if not isinstance(rngs, nnx.Rngs) and layer.has_lora(options.get("lora_rank", 0)):
            got = None if rngs is None else type(rngs).__name__
            raise ValueError(f"rngs must be an nnx.Rngs when lora_rank is given, but got {got}")
        return cls(
            weight.layout.inputs,
            weight.layout.outputs,
            format=weight.format,
            block_size=weight.layout.block_size,
            use_bias=bias is not None,
            kernel_init=lambda *_: weight,
            bias_init=lambda *_: layer.checked_bias(bias, weight),
            rngs=nnx.Rngs(0) if rngs is None else rngs,
            **options,
        )

    @classmethod
    def from_linear(
        cls,
        linear: nnx.Linear,
        format: FormatLike = "dynamic8",
        *,
        block_size: int | None = 64,
        **options: Any,
    ) -> Self:
        """A layer with `linear`'s kernel quantized, and its bias and dtypes. Options are `from_weight`'s."""
        if not isinstance(linear, nnx.Linear):
            raise TypeError(f"linear must be an nnx.Linear, but got {type(linear).__name__}")
        weight = quantize(linear.kernel[...], format, block_size=block_size)
        bias = None if linear.bias is None else linear.bias[...]
        options = {"dtype": linear.dtype, "param_dtype": linear.param_dtype, **options}
        return cls.from_weight(weight, bias, **options)

    def __call__(self, inputs: Array) -> Array:
        return layer.apply(
            inputs,
            self.kernel.get_value(),
            None if self.bias is None else self.bias[...],
            None if self.lora_a is None or self.lora_b is None else (self.lora_a[...], self.lora_b[...]),
            lora_alpha=self.lora_alpha,
            dtype=self.dtype,
            implementation=self.implementation,
        )
