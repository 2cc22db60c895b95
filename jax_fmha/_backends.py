"""How an operation chooses between its kernels and plain JAX."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir

Tree = TypeVar("Tree")

Implementation = Literal[
    "cuda",
    "xla",
    "cuda:sm90",
    "cuda:warp",
    "cuda:ampere",
    "cuda:tf32",
    "cuda:turing",
    "cuda:volta",
    "cuda:fma",
]


@dataclasses.dataclass(frozen=True)
class BackendOptions:
    """The part of a primitive's parameter `options` that every operation has."""

    precision: jax.lax.PrecisionLike
    implementation: Implementation | None

    @property
    def needs_cuda(self) -> bool:
        return self.implementation not in (None, "xla")

    @property
    def forced(self) -> str:
        """The family or the atom that `implementation` names, or ""."""
        return (self.implementation or "").partition(":")[2]

    def check_may_leave_cuda(self) -> None:
        if self.needs_cuda:
            raise ValueError(
                f'implementation="{self.implementation}" needs a CUDA device, but got another platform'
            )


def check_implementation(x: Any) -> None:
    if x is not None and x not in typing.get_args(Implementation):
        raise ValueError(
            f"implementation must be None or one of {typing.get_args(Implementation)}, but got {x!r}"
        )


def current_precision(x: Any) -> jax.lax.PrecisionLike:
    """What `jnp.dot` would use here and now: lowering may happen outside `jax.default_matmul_precision`."""
    operand = jax.ShapeDtypeStruct((1,), jnp.float32)
    try:
        (product,) = jax.make_jaxpr(lambda a: jax.lax.dot(a, a, precision=x))(operand).eqns
    except ValueError as error:
        raise ValueError(f"precision must be one that jnp.dot takes, but got {x!r}") from error
    return product.params["precision"] or jax.lax.Precision.DEFAULT


def varying_alike(arrays: Tree) -> Tree:
    """Under `shard_map`, makes each array vary over every axis that any does, as a primitive needs."""

    def axes_of(x: Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(axes_of, jax.tree.leaves(arrays)))
    return jax.tree.map(
        lambda x: jax.lax.pcast(x, tuple(more), to="varying") if (more := axes - axes_of(x)) else x, arrays
    )


def register_backends(primitive: Primitive, plain: Callable[..., Any], kernels: Callable[..., Any]) -> None:
    """Lowers the primitive to `kernels` on CUDA and to `plain` elsewhere, and lets it be called eagerly."""

    @functools.partial(jax.jit, static_argnums=0)
    def bind(params: tuple[tuple[str, Any], ...], *operands: Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    @primitive.def_impl
    def _(*operands: Array, **params: Any) -> Any:
        with jax.disable_jit(False):
            return bind(tuple(params.items()), *operands)

    def on_cuda(*operands: Array, options: BackendOptions, **params: Any) -> Any:
        return (plain if options.implementation == "xla" else kernels)(*operands, options=options, **params)

    def elsewhere(*operands: Array, options: BackendOptions, **params: Any) -> Any:
        options.check_may_leave_cuda()
        return plain(*operands, options=options, **params)

    mlir.register_lowering(primitive, mlir.lower_fun(elsewhere, primitive.multiple_results))
    mlir.register_lowering(primitive, mlir.lower_fun(on_cuda, primitive.multiple_results), platform="cuda")
