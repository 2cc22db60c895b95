"""Argument checks that several operations share."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._core.sharding import Shape

HOW_TO_USE_QUANTIZED = "multiply by it with quantized_matmul(x, w), or decode it with dequantize"


def in_jax(x: Any) -> Array:
    """Under an eager `grad` or `vmap`, `jnp.asarray` would copy what is already a JAX array."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def _how_to_make_array(x: Any) -> str:
    if type(x).__name__ == "QuantizedWeight":  # Its module imports this one.
        return HOW_TO_USE_QUANTIZED
    if isinstance(x, Mapping):
        return "give one of its arrays at a time"
    return "give a JAX or NumPy one" if x is None else "convert it with jnp.asarray"


def array(name: str, x: Any) -> Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic) and not hasattr(x, "__jax_array__"):
        raise TypeError(f"{name} must be an array, but got {type(x).__name__}; {_how_to_make_array(x)}")
    return in_jax(x)


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))


def traced_error(name: str, allowed: str) -> TypeError:
    return TypeError(
        f"{name} must be {allowed} that is known when tracing, but got a traced value; give a Python value, "
        "and if it is an argument of jax.jit, list it in static_argnames, or of jax.checkpoint, in "
        "static_argnums"
    )
