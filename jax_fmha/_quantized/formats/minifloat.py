"""Floats of 8 and 4 bits, as tables of their bit patterns' values.

They are stored as uint8. XLA widens arrays of the real dtypes just to move them on some devices, and the
NumPy reader of safetensors refuses them.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array


def _values(dtype: type, bits: int) -> np.ndarray:
    return np.arange(2**bits, dtype=np.uint8).view(dtype).astype(np.float32)


E2M1 = _values(jnp.float4_e2m1fn, 4)
E4M3 = _values(jnp.float8_e4m3fn, 8)
E8M0 = _values(jnp.float8_e8m0fnu, 8)
NAN_BYTE = 0xFF  # In both 8-bit types.


def largest(floats: np.ndarray) -> float:
    return float(np.nanmax(floats))


def nearest(x: Array, floats: np.ndarray) -> Array:
    """The bits of the nearest finite float of a signed type. A tie goes to the even one."""
    sign = len(floats) // 2
    magnitudes = floats[:sign][np.isfinite(floats[:sign])]
    midpoints = (magnitudes[:-1] + magnitudes[1:]) / 2
    midpoints[1::2] = np.nextafter(midpoints[1::2], np.float32(0))
    return (jnp.searchsorted(midpoints, jnp.abs(x)) + jnp.where(x < 0, sign, 0)).astype(np.uint8)
