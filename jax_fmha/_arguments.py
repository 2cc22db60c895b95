"""The checks of arguments that several operations make."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._sharding import Shape


def array(name: str, x: Any) -> Array:
    if not isinstance(x, jax.Array | np.ndarray | np.generic) and not hasattr(x, "__jax_array__"):
        raise TypeError(f"{name} must be an array, but got {type(x).__name__}")
    return jnp.asarray(x)


def broadcasts_to(own: Shape, shape: Shape) -> bool:
    return len(own) <= len(shape) and all(n in (1, m) for n, m in zip(own[::-1], shape[::-1], strict=False))
