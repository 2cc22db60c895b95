"""The quantized layer for linen."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._quantized.quantize import FormatLike
from jax_fmha._quantized.weight import QuantizedWeight
from jax_fmha.flax import _quantized_layer as layer

COLLECTION = "quantized"


class QuantizedDense(linen.Module):
    """`linen.Dense` with a frozen, quantized kernel, and optionally a LoRA adapter.

    The kernel is in the collection "quantized"; "params" has only `bias`, `lora_a` and `lora_b`. The
    attributes mean what `QuantizedLinear`'s arguments do.
    """

    features: int
    format: FormatLike = "dynamic8"
    block_size: int | None = 64
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Any = jax.nn.initializers.lecun_normal()
    bias_init: Any = jax.nn.initializers.zeros
    lora_rank: int = 0
    lora_alpha: float | None = None
    implementation: str | None = None

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        shape, rank, dtype = (jnp.shape(inputs)[-1], self.features), self.lora_rank, self.param_dtype
        weight = self.variable(
            COLLECTION,
            "kernel",
            lambda: self._quantized(self.kernel_init(self.make_rng("params"), shape, dtype)),
        ).value
        self._check_outputs(weight)
        bias = self.param("bias", self.bias_init, (self.features,), dtype) if self.use_bias else None
        lora = None
        if layer.has_lora(rank):
            lora = (
                self.param("lora_a", layer.initial_lora_a, shape, rank, dtype),
                self.param("lora_b", lambda _: layer.initial_lora_b(shape, rank, dtype)),
            )
        return layer.apply(
            inputs,
            weight,
            bias,
            lora,
            lora_alpha=self.lora_alpha,
            dtype=self.dtype,
            implementation=self.implementation,
        )

    @linen.nowrap
    def variables_from(
        self, kernel: ArrayLike | QuantizedWeight, bias: ArrayLike | None = None, *, rng: Array | None = None
    ) -> dict[str, Any]:
        """What `init` gives, but from existing weights, such as `**variables["params"]` of a `linen.Dense`.

        Args:
            kernel: `[..., in, features]`, float or already quantized. Leading dims are for `linen.scan`.
            bias: `[..., features]`, if and only if the layer uses one.
            rng: a key; needed only for an adapter.
        """
        weight = self._quantized(kernel)
        self._check_outputs(weight)
        if self.use_bias != (bias is not None):
            raise ValueError(
                f"bias must be {'an array' if self.use_bias else 'None'} with use_bias={self.use_bias}"
            )
        params = {} if bias is None else {"bias": layer.checked_bias(bias, weight)}
        if layer.has_lora(self.lora_rank):
            if rng is None:
                raise ValueError("rng must be a key when lora_rank is given, but got None")
            params["lora_a"] = layer.initial_lora_a(rng, weight.shape, self.lora_rank, self.param_dtype)
            params["lora_b"] = layer.initial_lora_b(weight.shape, self.lora_rank, self.param_dtype)
        return {"params": params, COLLECTION: {"kernel": weight}}

    @linen.nowrap
    def _quantized(self, kernel: Any) -> QuantizedWeight:
        return layer.as_quantized(kernel, self.format, self.block_size)

    @linen.nowrap
    def _check_outputs(self, weight: QuantizedWeight) -> None:
        if weight.shape[-1] != self.features:
            raise ValueError(f"kernel must have shape [..., in, {self.features}], but got {weight.shape}")
