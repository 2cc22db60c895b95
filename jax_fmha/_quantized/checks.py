"""Checks of quantization's arguments. Each error names the argument, what came, and the remedy."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha._core.arguments import array as array
from jax_fmha._core.arguments import traced_error
from jax_fmha._quantized.formats.named import BITS_OF_TABLE_SIZE, FORMATS

FLOAT_DTYPES = ("float16", "bfloat16", "float32")


def float_array(name: str, x: Any) -> Array:
    x = array(name, x)
    if x.dtype.name not in (*FLOAT_DTYPES, "float64"):
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, but got {x.dtype}; cast it, as with "
            ".astype(jnp.bfloat16)"
        )
    return x


def float_dtype(name: str, x: Any) -> np.dtype:
    try:
        dtype = jnp.dtype(x)
    except TypeError as error:
        raise TypeError(
            f"{name} must be a float dtype, but got {x!r}; give one such as jnp.bfloat16"
        ) from error
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"{name} must be a float dtype, but got {dtype}; give one such as jnp.bfloat16")
    return dtype


def integer(name: str, x: Any, least: int, remedy: str = "") -> int:
    if isinstance(x, jax.core.Tracer):
        raise traced_error(name, "an int")
    if np.ndim(x) or np.asarray(x).dtype.kind not in "iu":
        raise TypeError(f"{name} must be an int, but got {x!r}{remedy}")
    if x < least:
        raise ValueError(f"{name} must be at least {least}, but got {x}{remedy}")
    return int(x)


def index(name: str, x: Any, size: int) -> None:
    """JAX would clamp an index that is out of range. Only a traced one still is."""
    if isinstance(x, slice):
        return
    values = x if isinstance(x, jax.core.Tracer) else np.asarray(x)
    if values.dtype.kind not in "iu":
        raise TypeError(f"{name} must be an int, a slice or an array of ints, but got {x!r}")
    if isinstance(values, np.ndarray) and ((values < -size) | (values >= size)).any():
        raise IndexError(f"{name} must be within a stack of {size}, but got {x}")


def is_8bit(precision: Any) -> bool:
    if precision is not None and not (isinstance(precision, str) and precision == "8bit"):
        raise ValueError(
            f'precision must be None or "8bit", but got {precision!r}; for a float32 x, choose the precision '
            "with jax.default_matmul_precision"
        )
    return precision is not None


def format_name(x: str) -> str:
    if x not in FORMATS:
        raise ValueError(
            f"format must be one of {', '.join(FORMATS)}, or a table of 256 or 16 values, but got {x!r}"
        )
    return x


def table(name: str, x: Any) -> Array:
    """A table in float32. The values of a traced one cannot be checked."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))
    values = jnp.asarray(x) if traced else np.asarray(x)
    if not (jnp.issubdtype(values.dtype, jnp.floating) or jnp.issubdtype(values.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a table of 256 or 16 real numbers, but got {x!r}")
    if values.ndim != 1 or values.size not in BITS_OF_TABLE_SIZE:
        raise ValueError(
            f"{name} must be a table of 256 or 16 values, but got shape {values.shape}; for fewer values, "
            "repeat one to fill the table"
        )
    values = values.astype(np.float32)
    if not traced and not (np.isfinite(values).all() and values.any()):
        raise ValueError(f"{name} must hold finite values that are not all zero, but got {values}")
    return jnp.asarray(values)
