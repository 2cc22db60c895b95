"""Back end dispatch: how an operation chooses between its CUDA kernels and plain JAX."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from jax_fmha._core.auto_axes import AutoAxes

Implementation = Literal[
    "cuda",
    "xla",
    "cuda:sm90",
    "cuda:warp",
    "cuda:ampere",
    "cuda:tf32",
    "cuda:turing",
    "cuda:volta",
    "cuda:dp4a",
    "cuda:fma",
]

# The precisions that ask for no more than TF32 gives.
_ALLOW_TF32 = (
    jax.lax.Precision.DEFAULT,
    jax.lax.Precision.HIGH,
    jax.lax.DotAlgorithmPreset.DEFAULT,
    jax.lax.DotAlgorithmPreset.TF32_TF32_F32,
    jax.lax.DotAlgorithmPreset.F16_F16_F16,
    jax.lax.DotAlgorithmPreset.F16_F16_F32,
    jax.lax.DotAlgorithmPreset.BF16_BF16_BF16,
    jax.lax.DotAlgorithmPreset.BF16_BF16_F32,
)


def forbids_tf32(precision: jax.lax.PrecisionLike) -> bool:
    """For a precision as `current_precision` gives it."""
    precisions = precision if isinstance(precision, tuple) else (precision,)
    return not all(x in _ALLOW_TF32 for x in precisions)


@dataclasses.dataclass(frozen=True)
class BackendOptions:
    """The fields that every primitive's `options` param has."""

    precision: jax.lax.PrecisionLike
    implementation: Implementation | None
    auto_axes: AutoAxes = dataclasses.field(default=AutoAxes(), kw_only=True)  # Known only when lowering.

    @property
    def needs_cuda(self) -> bool:
        return self.implementation not in (None, "xla")

    @property
    def forced(self) -> str:
        """The kernel family or MMA atom that `implementation` names, or ""."""
        return (self.implementation or "").partition(":")[2]

    @property
    def full_precision(self) -> bool:
        return forbids_tf32(self.precision)

    def with_axes(self, axes: AutoAxes) -> Self:
        return dataclasses.replace(self, auto_axes=axes)

    def for_lowering(self, context: mlir.LoweringRuleContext) -> Self:
        return self.with_axes(AutoAxes.of(context))

    def uses_kernels(self, on_cuda: bool) -> bool:
        if self.needs_cuda and not on_cuda:
            raise ValueError(
                f'implementation="{self.implementation}" needs a CUDA device, but got another platform; '
                "leave implementation out to run on any platform. If you expected a GPU, run `python -m "
                "jax_fmha doctor`"
            )
        return on_cuda and self.implementation != "xla"


def is_concrete(*arrays: Any) -> bool:
    """Whether no shape has a symbolic dimension of `jax.export`."""
    return not any(jax.export.is_symbolic_dim(size) for x in jax.tree.leaves(arrays) for size in x.shape)


def check_implementation(x: Any) -> None:
    if x is not None and x not in typing.get_args(Implementation):
        remedy = "leave it out, and jax_fmha's own kernels run on an NVIDIA GPU"
        if x == "cudnn":
            remedy += ". For cuDNN's attention, call jax.nn.dot_product_attention"
        raise ValueError(
            f"implementation must be None or one of {typing.get_args(Implementation)}, but got {x!r}; "
            + remedy
        )


def implementation_for(name: str, dtype: np.dtype, given: Implementation | None) -> Implementation | None:
    """Sends float64 to plain JAX, for an operation that has no float64 kernels."""
    if dtype != jnp.float64:
        return given
    if given not in (None, "xla"):
        raise TypeError(
            f'implementation="{given}" has no kernel for float64; cast {name} to a narrower float, or leave '
            "implementation out, and it runs as plain JAX"
        )
    return "xla"


def current_precision(x: Any) -> jax.lax.PrecisionLike:
    """Resolves it as `jnp.dot` does, when tracing: lowering may be outside `jax.default_matmul_precision`."""
    operand = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        (dot,) = jax.make_jaxpr(lambda a: jax.lax.dot(a, a, precision=x))(operand).eqns
    except ValueError as error:
        raise ValueError(
            f'precision must be one that jnp.dot takes, but got {x!r}; leave it out, or give "highest" for '
            'float32 products without TF32. Only attention and quantized products take "8bit"'
        ) from error
    return dot.params["precision"] or jax.lax.Precision.DEFAULT


def register_backends(primitive: Primitive, lower: Callable[..., Any]) -> None:
    """Lowers the primitive to `lower(uses_kernels, *operands, **params)`, and lets it be called eagerly."""
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))

    def rule(
        on_cuda: bool,
        context: mlir.LoweringRuleContext,
        *operands: Any,
        options: BackendOptions,
        **params: Any,
    ) -> Any:
        function = functools.partial(lower, options.uses_kernels(on_cuda))
        return mlir.lower_fun(function, primitive.multiple_results)(
            context, *operands, options=options.for_lowering(context), **params
        )

    mlir.register_lowering(primitive, functools.partial(rule, False))
    mlir.register_lowering(primitive, functools.partial(rule, True), platform="cuda")
