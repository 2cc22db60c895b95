"""Random inputs, and the measure of a result's error."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

# A reference runs once for a case, so autotuning its matmuls would cost more than it saves.
QUICK_COMPILE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


@functools.partial(jax.jit, static_argnames=("size", "dtype"))
def _flat_noise(seed: int, size: int, dtype: str) -> Array:
    # Drawn in float32: a bfloat16 draw has few distinct values, and a GPU's speed depends on the bits.
    return jax.random.normal(jax.random.key(seed), (size,), jnp.float32).astype(dtype)


def noise(seed: int, dtype: str, *shape: int) -> Array:
    """Drawn flat, so that arrays of one size share a compiled generator."""
    return _flat_noise(seed, math.prod(shape), dtype).reshape(shape)


def relative_error(result: Array, expected: Array) -> Array:
    """In the 2-norm; infinite if a value is not finite."""
    error = jnp.linalg.norm(result.astype(jnp.float32) - expected) / jnp.linalg.norm(expected)
    return jnp.where(jnp.isnan(error), jnp.inf, error)
