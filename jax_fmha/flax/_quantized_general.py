"""The quantized forms of `nnx.LinearGeneral` and `nnx.Einsum`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array, lax
from jax.typing import DTypeLike

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight
from jax_fmha.flax import _caller
from jax_fmha.flax import _quantized_layer as shared
from jax_fmha.flax._contraction import Contraction, Folding, Subscripts
from jax_fmha.flax._folded_variables import adapter_factor, folded_kernel, spec_of_kernel
from jax_fmha.flax._quantized_nnx import check_rngs, copy_attributes, matmul_options


@dataclasses.dataclass(frozen=True, kw_only=True)
class _GeneralMatmul(shared.Matmul):
    contraction: Contraction
    # The Flax layer's own `__call__`, on x, a float kernel and a bias.
    float_call: Callable[..., Array]
    unsupported: str | None

    def __call__(self, x: Array, weight: Any, bias: Array | None) -> tuple[Array, Array]:
        if isinstance(weight, QuantizedWeight):
            return super().__call__(x, weight, bias)
        y = self.float_call(x, weight, bias)
        return x.astype(y.dtype), y

    def low_rank(self, x: Array, a: Array, b: Array) -> Array:
        return self.contraction.low_rank(x, a, b, self.float_precision)

    def _fused(self, x: Array, weight: QuantizedWeight, bias: Array | None) -> Array:
        return self.contraction.matmul(super()._fused, x, weight, bias)

    def _kernel(self, weight: QuantizedWeight, dtype: DTypeLike | None = None) -> Array:
        return self.contraction.folding.unfold(super()._kernel(weight, dtype))

    def _plain(self, x: Array, kernel: Array, bias: Array | None) -> Array:
        return self.float_call(x, kernel, bias, promote_dtype=lambda arrays, dtype: arrays)

    def _dequantize_reason(self, dtype: jnp.dtype) -> str | None:
        return self.unsupported or super()._dequantize_reason(dtype)


class QuantizedGeneral(nnx.Module):
    """What the two layers share. It has the attributes of the layer that it was made from."""

    FLOAT_TYPE: ClassVar[Any]

    def __init__(
        self,
        layer: Any,
        format: FormatLike = "dynamic8",
        *,
        block_size: BlockSize = "auto",
        dtype: DTypeLike | None = None,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        implementation: str | None = None,
        precision: lax.PrecisionLike = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(layer, self.FLOAT_TYPE):
            raise TypeError(
                f"layer must be an nnx.{self.FLOAT_TYPE.__name__}, but got {type(layer).__name__}; "
                "quantize_model picks the right class for each layer of a model"
            )
        if (folding := self.folding_of(layer)) is None:
            raise ValueError(
                "layer must multiply by a matrix of real floats, or by a batch of them, but its kernel is "
                f"{layer.kernel.dtype} in {self._subscripts(layer)}; leave this layer in floats"
            )
        check_rngs(rngs, lora_rank)
        self.folding = folding
        self.kernel: nnx.Variable[Any] = folded_kernel(layer.kernel, folding, format, block_size)
        self.bias = nnx.data(None if layer.bias is None else layer.bias.copy())
        lora_a = lora_b = None
        if rngs is not None and lora_rank:
            sizes = self.kernel.get_value().shape, lora_rank, layer.param_dtype
            lora_a = adapter_factor(shared.initial_lora_a(rngs.params(), *sizes))
            lora_b = adapter_factor(shared.initial_lora_b(*sizes))
        self.lora_a: nnx.Variable[Any] | None = nnx.data(lora_a)
        self.lora_b: nnx.Variable[Any] | None = nnx.data(lora_b)
        self.dtype = layer.dtype if dtype is None else dtype
        self.float_dtype = layer.dtype
        self.lora_rank = lora_rank
        self.lora_alpha = lora_alpha
        self.implementation = implementation
        self.precision: lax.PrecisionLike = layer.precision if precision is None else precision
        copy_attributes(layer, self)

    @staticmethod
    def _subscripts(layer: Any, x_rank: int | None = None) -> Subscripts:
        """Without `x_rank`, for any x that the float or quantized `layer` takes."""
        raise NotImplementedError

    @classmethod
    def folding_of(cls, layer: Any) -> Folding | None:
        """How a float layer's kernel would be stored, or None if it cannot be quantized."""
        subscripts = cls._subscripts(layer)
        rank, roles = len(subscripts.kernel), subscripts.roles()
        if roles is None or not jnp.issubdtype(layer.kernel.dtype, jnp.floating):
            return None
        return Folding.of(layer.kernel.shape[-rank:], roles, spec_of_kernel(layer.kernel, rank))

    def _apply(self, inputs: Array, subscripts: Subscripts, custom: str | None, **arguments: Any) -> Array:
        """`custom` names an option that needs the decoded kernel. `arguments` are those of the call."""
        kernel, folding = self.kernel.get_value(), self.folding
        if isinstance(kernel, QuantizedWeight):
            kernel = checked_weight("kernel", kernel)
            folding = folding.of_shard(kernel.shape)
        contraction = Contraction(subscripts, folding)
        if not contraction.is_matmul(inputs):
            custom = f"einsum {subscripts} on inputs of shape {inputs.shape}"
        matmul = _GeneralMatmul(
            **matmul_options(self, arguments["out_sharding"]),
            contraction=contraction,
            float_call=functools.partial(self._float_call, arguments),
            unsupported=custom,
        )
        bias, a, b = (None if x is None else x.get_value() for x in (self.bias, self.lora_a, self.lora_b))
        lora = None if a is None or b is None else (a, b)
        return shared.apply(matmul, inputs, kernel, bias, lora, self.lora_alpha)

    def _float_call(
        self, arguments: dict[str, Any], x: Array, kernel: Array, bias: Array | None, **attributes: Any
    ) -> Array:
        layer: Any = object.__new__(self.FLOAT_TYPE)
        vars(layer).update(vars(self), kernel=kernel, bias=bias, dtype=self.float_dtype, **attributes)
        vars(layer).update(precision=shared.float_precision(self.precision))
        return layer(x, **arguments)


class QuantizedLinearGeneral(QuantizedGeneral):
    """A copy of an `nnx.LinearGeneral` with a frozen, quantized kernel, and optionally a LoRA adapter.

    The kernel is stored as `[*batch, in, out]`, with the input features merged, and the output features.

    Args:
        layer: the float layer, or a stack of them. Its options, attributes and metadata are kept.
        format: as in `jax_fmha.quantize`.
        block_size: as in `jax_fmha.quantize`.
        dtype: the input is cast to it; by default the layer's own `dtype`.
        lora_rank: the rank of a trainable LoRA adapter, or 0 for none.
        lora_alpha: the adapter is scaled by `lora_alpha / lora_rank`; by default it is not scaled.
        implementation: as in `jax_fmha.quantized_matmul`.
        precision: such as `"8bit"`; by default the layer's own.
        rngs: needed only for an adapter.
    """

    FLOAT_TYPE = nnx.LinearGeneral
    dot_general: Any
    dot_general_cls: Any
    promote_dtype: Any
    preferred_element_type: Any

    @staticmethod
    def _subscripts(layer: Any, x_rank: int | None = None) -> Subscripts:
        batch, axes = len(layer.batch_axis), layer.axis
        if x_rank is None:
            x_rank, axes = batch + len(axes), range(-len(axes), 0)
        return Subscripts.of_dot(x_rank, batch, axes, len(layer.out_features))

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        """As a call of `nnx.LinearGeneral`, plus any adapter."""
        is_usual = self.dot_general_cls is None and self.dot_general in (None, lax.dot_general)
        subscripts = self._subscripts(self, inputs.ndim)
        y = self._apply(inputs, subscripts, None if is_usual else "dot_general", out_sharding=out_sharding)
        return y if (dtype := self._dtype_for_attention(inputs)) is None else y.astype(dtype)

    def _dtype_for_attention(self, inputs: Array) -> DTypeLike | None:
        """If Flax's attention is calling for a query, key or value, the dtype that it needs them in."""
        if (caller := _caller.calling_layer()) is None:
            return None
        name = next((x for x in ("query", "key", "value") if getattr(caller.layer, x, None) is self), None)
        if caller.decodes and (cache := getattr(caller.layer, f"cached_{name}", None)) is not None:
            return cache.dtype  # Flax writes it with no cast.
        if (
            name is None
            or self.preferred_element_type is not None
            or self.promote_dtype is not dtypes.promote_dtype
        ):
            return None
        # Attention is not quantized, so it keeps the precision that it had.
        floats = (x.dtype for x in (inputs, self.kernel, self.bias) if x is not None)
        return jnp.result_type(*floats) if self.float_dtype is None else self.float_dtype


class QuantizedEinsum(QuantizedGeneral):
    """A copy of an `nnx.Einsum` with a frozen, quantized kernel, and optionally a LoRA adapter.

    The kernel is stored as `[*batch, in, out]` for the layer's own `einsum_str`, which must be a matmul. A
    call with one that contracts other dims decodes the kernel.

    Args:
        layer: the float layer, or a stack of them. Its options, attributes and metadata are kept.
        format: as in `jax_fmha.quantize`.
        block_size: as in `jax_fmha.quantize`.
        dtype: the input is cast to it; by default the layer's own `dtype`.
        lora_rank: the rank of a trainable LoRA adapter, or 0 for none.
        lora_alpha: the adapter is scaled by `lora_alpha / lora_rank`; by default it is not scaled.
        implementation: as in `jax_fmha.quantized_matmul`.
        precision: such as `"8bit"`; by default the layer's own.
        rngs: needed only for an adapter.
    """

    FLOAT_TYPE = nnx.Einsum
    einsum_str: str
    einsum_op: Any

    @staticmethod
    def _subscripts(layer: Any, x_rank: int | None = None) -> Subscripts:
        return Subscripts.of_einsum(layer.einsum_str, x_rank, len(layer.kernel_shape))

    def __call__(self, inputs: Array, einsum_str: str | None = None, out_sharding: Any = None) -> Array:
        """As a call of `nnx.Einsum`, plus any adapter."""
        equation = self.einsum_str if einsum_str is None else einsum_str
        subscripts = Subscripts.of_einsum(equation, inputs.ndim, len(self.folding.shape))
        custom = None if self.einsum_op is jnp.einsum else "einsum_op"
        return self._apply(inputs, subscripts, custom, einsum_str=equation, out_sharding=out_sharding)
