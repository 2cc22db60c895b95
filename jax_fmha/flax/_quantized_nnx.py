"""The quantized layer for nnx."""

import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_fmha._quantized.formats.quantize import BlockSize, FormatLike
from jax_fmha._quantized.weight import QuantizedWeight, checked_weight
from jax_fmha.flax import _quantized_layer as layer
from jax_fmha.flax._weight_sharding import shardings_of, specs_of

_LECUN_NORMAL = jax.nn.initializers.lecun_normal()
_KEPT_OPTIONS = "dtype", "param_dtype", "precision", "dot_general", "promote_dtype", "preferred_element_type"


class QuantizedKernel(nnx.Variable[QuantizedWeight]):
    """Holds a `QuantizedWeight`. It is not an `nnx.Param`, so gradients and optimizers skip it."""

    def replace(self, *args: Any, **updates: Any) -> Any:
        """As in `nnx.Variable`. One sharding for the weight becomes one for each of its arrays."""
        return super().replace(*map(self._for_each_array, args), **updates)

    def set_value(self, value: Any, **options: Any) -> None:
        """As in `nnx.Variable`. One sharding for the weight becomes one for each of its arrays."""
        super().set_value(self._for_each_array(value), **options)

    def update_from_state(self, variable_state: Any) -> None:
        """A float kernel that is restored in its place is a parameter again."""
        super().update_from_state(variable_state)
        if type(variable_state) is nnx.Param:
            object.__setattr__(self, "__class__", nnx.Param)

    def _for_each_array(self, value: Any) -> Any:
        """nnx sets one PartitionSpec or sharded ShapeDtypeStruct for a variable; this makes one per array."""
        weight = self.get_raw_value()
        if isinstance(weight, QuantizedWeight):
            if isinstance(value, jax.P):
                return specs_of(weight, value, self.get_metadata("mesh", None))
            if isinstance(value, jax.ShapeDtypeStruct) and isinstance(value.sharding, jax.NamedSharding):
                return jax.tree.map(_abstract, weight, shardings_of(weight, value.sharding))
        return value


def _abstract(x: Any, sharding: jax.NamedSharding) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)


def _constrained(kernel: QuantizedKernel) -> QuantizedWeight:
    """The weight, sharded as its metadata says, if there is a mesh."""
    weight, sharding = kernel.get_value(), kernel.get_metadata("out_sharding")
    if isinstance(sharding, jax.NamedSharding):
        mesh, shardings = sharding.mesh, shardings_of(weight, sharding)
    elif (mesh := kernel.get_metadata("mesh", None) or jax.sharding.get_abstract_mesh()).empty:
        return weight
    else:
        specs = nnx.get_partition_spec(kernel).get_value()
        shardings = jax.tree.map(functools.partial(jax.NamedSharding, mesh), specs)
    constrain = jax.reshard if mesh.explicit_axes else jax.lax.with_sharding_constraint
    # Outside `jit`, an abstract mesh takes only arrays that are already on it.
    return jax.jit(lambda weight: constrain(weight, shardings))(weight)


def metadata_of(kernel: nnx.Variable[Any]) -> dict[str, Any]:
    """Without the `on_*` hooks, which expect a float array and have already run."""
    metadata = kernel.get_metadata(exclude_required=True)
    return {name: x for name, x in metadata.items() if not name.startswith("on_")}


def placed_by(x: Any) -> jax.NamedSharding | None:
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return x.sharding if is_concrete and isinstance(x.sharding, jax.NamedSharding) else None


def quantized_kernel(
    value: Any,
    metadata: dict[str, Any],
    format: FormatLike,
    block_size: BlockSize,
    eager_sharding: bool | None,
) -> QuantizedKernel:
    """Quantizes `value`, and keeps its sharding."""
    weight = layer.as_quantized(value, format, block_size)
    # Set the metadata afterwards, or the constructor would shard all the arrays by one spec.
    quantized = QuantizedKernel(weight, eager_sharding=eager_sharding)
    quantized.set_metadata(quantized.get_metadata() | metadata)
    if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer):
        if (sharding := placed_by(value)) is not None:
            quantized.set_value(jax.device_put(weight, shardings_of(weight, sharding)))
    elif quantized.eager_sharding and metadata.get("out_sharding"):
        quantized.set_value(_constrained(quantized))
    return quantized


def check_rngs(rngs: Any, lora_rank: Any) -> None:
    if layer.has_lora(lora_rank) and not isinstance(rngs, nnx.Rngs):
        got = None if rngs is None else type(rngs).__name__
        raise ValueError(
            f"rngs must be an nnx.Rngs when lora_rank is given, but got {got}; give rngs=nnx.Rngs(seed)"
        )


def copy_attributes(old: nnx.Module, new: nnx.Module) -> None:
    """Those that `new` lacks."""
    for name, x in vars(old).items():
        if name not in vars(new):
            setattr(new, name, nnx.data(x) if nnx.has_data(x) else x)


def matmul_options(module: Any, out_sharding: Any) -> dict[str, Any]:
    """The fields of `Matmul` that every nnx layer has."""
    keywords = {"out_sharding": out_sharding}
    if module.preferred_element_type is not None:
        keywords["preferred_element_type"] = module.preferred_element_type

    def promote(*arrays: Array | None) -> Any:
        return module.promote_dtype(arrays, dtype=module.dtype)

    return {
        "dtype": module.dtype,
        "precision": module.precision,
        "implementation": module.implementation,
        "promote": None if module.promote_dtype is dtypes.promote_dtype else promote,
        "keywords": keywords,
    }


class QuantizedLinear(nnx.Module):
    """`nnx.Linear` with a frozen, quantized kernel, and optionally a LoRA adapter.

    It computes `x @ kernel + bias + x @ lora_a @ lora_b * lora_alpha / lora_rank`.

    Args:
        in_features: the number of inputs.
        out_features: the number of outputs.
        format: as in `jax_fmha.quantize`.
        block_size: as in `jax_fmha.quantize`.
        use_bias: whether to add a bias.
        dtype: the input is cast to it. With None the input's own dtype is that of the result.
        param_dtype: the dtype of the bias, the adapter, and the kernel before it is quantized.
        kernel_init: gives a float kernel, which is quantized, or a `QuantizedWeight`.
        bias_init: gives the bias.
        lora_rank: the rank of a trainable LoRA adapter, or 0 for none. Its factors are `nnx.LoRAParam`s.
        lora_alpha: the adapter is scaled by `lora_alpha / lora_rank`; by default it is not scaled.
        implementation: as in `jax_fmha.quantized_matmul`.
        precision: as in `nnx.Linear`, or `"8bit"` as in `jax_fmha.quantized_matmul`.
        dot_general: as in `nnx.Linear`. A custom one gets the dequantized weight, in plain JAX.
        promote_dtype: as in `nnx.Linear`. A custom one also gets the dequantized weight.
        preferred_element_type: as in `nnx.Linear`.
        kernel_metadata: as in `nnx.Linear`.
        bias_metadata: as in `nnx.Linear`.
        rngs: for the initial values.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        format: FormatLike = "dynamic8",
        block_size: BlockSize = "auto",
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: Any = _LECUN_NORMAL,
        bias_init: Any = jax.nn.initializers.zeros,
        lora_rank: int = 0,
        lora_alpha: float | None = None,
        implementation: str | None = None,
        precision: jax.lax.PrecisionLike = None,
        dot_general: Callable[..., Array] = jax.lax.dot_general,
        promote_dtype: Callable[..., Any] = dtypes.promote_dtype,
        preferred_element_type: DTypeLike | None = None,
        kernel_metadata: Mapping[str, Any] = MappingProxyType({}),
        bias_metadata: Mapping[str, Any] = MappingProxyType({}),
        rngs: nnx.Rngs,
    ) -> None:
        shape = (in_features, out_features)
        initial = kernel_init(rngs.params(), shape, param_dtype)
        if isinstance(initial, QuantizedWeight):  # nnx would give all its arrays one spec.
            kernel = nnx.Variable(initial, **{**kernel_metadata, "eager_sharding": False})
            eager_sharding = kernel_metadata.get("eager_sharding")
        else:
            kernel = nnx.Variable(initial, **kernel_metadata)
            eager_sharding = kernel.eager_sharding
        self.kernel = quantized_kernel(
            kernel.get_value(), metadata_of(kernel), format, block_size, eager_sharding
        )
        weight = self.kernel.get_value()
        if weight.shape[-2:] != shape:
            raise ValueError(
                f"kernel_init must give shape {shape}, but gave {weight.shape}; a kernel is [in_features, "
                "out_features]"
            )
        bias = lora_a = lora_b = None
        if use_bias:
            bias = nnx.Param(bias_init(rngs.params(), layer.bias_shape(weight), param_dtype), **bias_metadata)
        if layer.has_lora(lora_rank):
            lora_a = nnx.LoRAParam(layer.initial_lora_a(rngs.params(), weight.shape, lora_rank, param_dtype))
            lora_b = nnx.LoRAParam(layer.initial_lora_b(weight.shape, lora_rank, param_dtype))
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
        self.precision = precision
        self.dot_general = dot_general
        self.promote_dtype = promote_dtype
        self.preferred_element_type = preferred_element_type

    @classmethod
    def from_weight(
        cls,
        weight: QuantizedWeight,
        bias: ArrayLike | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Self:
        """Makes a layer around a weight that is already quantized.

        Args:
            weight: `[..., in, out]`. Leading dims make a stack of layers.
            bias: `[..., out]`, or None.
            rngs: needed only for an adapter.
            **options: the constructor's, except those that `weight` and `bias` determine.

        Returns:
            The new layer.
        """
        weight = checked_weight("weight", weight)
        check_rngs(rngs, options.get("lora_rank", 0))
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
        block_size: BlockSize = "auto",
        **options: Any,
    ) -> Self:
        """Makes a copy of an `nnx.Linear` with its kernel quantized.

        Args:
            linear: the float layer. Its options, attributes and metadata are kept.
            format: as in `jax_fmha.quantize`.
            block_size: as in `jax_fmha.quantize`.
            **options: as in `from_weight`, such as `lora_rank` and `rngs`.

        Returns:
            The new layer.
        """
        if not isinstance(linear, nnx.Linear):
            raise TypeError(
                f"linear must be an nnx.Linear, but got {type(linear).__name__}; quantize_model picks the "
                "right class for each layer of a model"
            )
        old = linear.kernel
        kernel = quantized_kernel(old.get_value(), metadata_of(old), format, block_size, old.eager_sharding)
        bias = None if linear.bias is None else linear.bias[...]
        options = {name: getattr(linear, name) for name in _KEPT_OPTIONS} | options
        new = cls.from_weight(kernel.get_value(), bias, **options)
        if "kernel_metadata" not in options:
            new.kernel = kernel
        if linear.bias is not None and "bias_metadata" not in options:
            new.bias = linear.bias.copy()
        copy_attributes(linear, new)
        return new

    def __call__(self, inputs: Array, out_sharding: Any = None) -> Array:
        """Multiplies `inputs`, `[..., in_features]`, by the kernel, and adds any bias and adapter."""
        dot_general = None if self.dot_general is jax.lax.dot_general else self.dot_general
        matmul = layer.Matmul(**matmul_options(self, out_sharding), dot_general=dot_general)
        bias = None if self.bias is None else self.bias[...]
        lora = None if self.lora_a is None or self.lora_b is None else (self.lora_a[...], self.lora_b[...])
        return layer.apply(matmul, inputs, self.kernel.get_value(), bias, lora, self.lora_alpha)
