"""The quantized layer for linen."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen
from flax.linen import dtypes
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha._quantized.weight import QuantizedWeight
from jax_fmha.flax import _quantized_layer as layer
from jax_fmha.flax._weight_sharding import specs_of

COLLECTION = "quantized"


def _unboxed(tree: Any) -> Any:
    """Unlike `linen.unbox`, it applies no sharding constraint."""

    def is_box(x: Any) -> bool:
        return isinstance(x, linen.Partitioned)

    return jax.tree.map(lambda x: x.value if is_box(x) else x, tree, is_leaf=is_box)


class QuantizedDense(linen.Module):
    """`linen.Dense` with a frozen, quantized kernel, and optionally a LoRA adapter.

    The kernel is in the collection `"quantized"`, and `"params"` has only `bias`, `lora_a` and `lora_b`.

    Attributes:
        features: the number of outputs.
        format: as in `jax_fmha.quantize`.
        block_size: as in `jax_fmha.quantize`.
        use_bias: whether to add a bias.
        dtype: the input is cast to it. With None the input's own dtype is that of the result.
        param_dtype: the dtype of the bias, the adapter, and the kernel before it is quantized.
        kernel_init: gives a float kernel, which is quantized, or a `QuantizedWeight`.
        bias_init: gives the bias.
        lora_rank: the rank of a trainable LoRA adapter, or 0 for none.
        lora_alpha: the adapter is scaled by `lora_alpha / lora_rank`; by default it is not scaled.
        implementation: as in `jax_fmha.quantized_matmul`.
        precision: as in `linen.Dense`, or `"8bit"` as in `jax_fmha.quantized_matmul`.
        promote_dtype: as in `linen.Dense`. A custom one gets the dequantized weight, in plain JAX.
        dot_general: likewise.
        dot_general_cls: likewise.
    """

    features: int
    format: FormatLike = "dynamic8"
    block_size: BlockSize = "auto"
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Any = jax.nn.initializers.lecun_normal()
    bias_init: Any = jax.nn.initializers.zeros
    lora_rank: int = 0
    lora_alpha: float | None = None
    implementation: str | None = None
    precision: jax.lax.PrecisionLike = None
    promote_dtype: Callable[..., Any] = dtypes.promote_dtype
    dot_general: Callable[..., Array] | None = None
    dot_general_cls: Any = None

    @linen.compact
    def __call__(self, inputs: Array) -> Array:
        """Multiplies `inputs`, `[..., in]`, by the kernel, and adds any bias and adapter."""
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
        dot_general = self.dot_general if self.dot_general_cls is None else self.dot_general_cls()
        promote = functools.partial(self.promote_dtype, dtype=self.dtype)
        matmul = layer.Matmul(
            self.dtype,
            self.precision,
            self.implementation,
            dot_general=None if dot_general is jax.lax.dot_general else dot_general,
            promote=None if self.promote_dtype is dtypes.promote_dtype else promote,
        )
        return layer.apply(matmul, inputs, weight, bias, lora, self.lora_alpha)

    @linen.nowrap
    def variables_from(
        self, kernel: ArrayLike | QuantizedWeight, bias: ArrayLike | None = None, *, rng: Array | None = None
    ) -> dict[str, Any]:
        """Makes the layer's variables from existing weights, such as the `"params"` of a `linen.Dense`.

        Args:
            kernel: `[..., in, features]`, float or already quantized. Leading dims are for `linen.scan`.
            bias: `[..., features]`, if and only if the layer uses one.
            rng: a key; needed only for an adapter.

        Returns:
            What `init` would give, with the collections `"params"` and `"quantized"`.
        """
        stored = self._quantized(kernel)
        weight = _unboxed(stored)
        self._check_outputs(weight)
        if self.use_bias != (bias is not None):
            raise ValueError(
                f"bias must be {'an array' if self.use_bias else 'None'} with use_bias={self.use_bias}; or "
                f"make the layer with use_bias={not self.use_bias}"
            )
        params = {}
        if bias is not None:
            value = layer.checked_bias(_unboxed(bias), weight)
            params["bias"] = bias.replace_boxed(value) if isinstance(bias, linen.Partitioned) else value
        if layer.has_lora(self.lora_rank):
            if rng is None:
                raise ValueError(
                    "rng must be a key when lora_rank is given, but got None; give rng=jax.random.key(seed)"
                )
            params["lora_a"] = layer.initial_lora_a(rng, weight.shape, self.lora_rank, self.param_dtype)
            params["lora_b"] = layer.initial_lora_b(weight.shape, self.lora_rank, self.param_dtype)
        return {"params": params, COLLECTION: {"kernel": stored}}

    @linen.nowrap
    def _quantized(self, kernel: Any) -> QuantizedWeight:
        """A `Partitioned` kernel's axis names carry over to each of the weight's arrays."""
        if not isinstance(kernel, linen.Partitioned):
            return layer.as_quantized(kernel, self.format, self.block_size)
        weight = layer.as_quantized(kernel.value, self.format, self.block_size)
        specs = specs_of(weight, kernel.names, kernel.mesh)
        return jax.tree.map(lambda x, spec: kernel.replace(value=x, names=tuple(spec)), weight, specs)

    @linen.nowrap
    def _check_outputs(self, weight: QuantizedWeight) -> None:
        if weight.shape[-1] != self.features:
            raise ValueError(
                f"kernel must have shape [..., in, {self.features}], but got {weight.shape}; transpose one "
                "of PyTorch's, or correct the layer's features"
            )
