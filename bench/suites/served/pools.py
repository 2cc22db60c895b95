"""Random keys and values. A pool is a list of slots, so contenders with any page size, or none, share it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bench.suites.kv_cache import DTYPE
from jax_fmha._measure.arrays import noise

FP8, INT8 = "float8_e4m3fn", "int8"


class Pool(NamedTuple):
    key: Array  # [slots, K, H].
    value: Array | None = None  # None in a pool of latents.
    key_scale: Array | None = None
    value_scale: Array | None = None


@functools.partial(jax.jit, static_argnames="dtype")
def _in_8_bits(x: Array, reach: float, dtype: str) -> tuple[Array, Array]:
    """Each head has a scale of its own, so that a check sees which one a contender took."""
    top = float((jnp.iinfo if dtype == INT8 else jnp.finfo)(dtype).max)
    scale = jnp.linspace(reach, 2 * reach, x.shape[1], dtype=jnp.float32) / top
    scaled = jnp.clip(x / scale[:, None], -top, top)
    return (scaled.round() if dtype == INT8 else scaled).astype(dtype), scale


@dataclasses.dataclass(frozen=True)
class PoolType:
    shape: tuple[int, int, int]
    dtype: str
    latent: bool

    def make(self, index: int) -> Pool:
        key = noise(3 * index + 1, DTYPE, *self.shape)
        value = None if self.latent else noise(3 * index + 2, DTYPE, *self.shape)
        if self.dtype == DTYPE:
            return Pool(key, value)
        key, key_scale = _in_8_bits(key, 4.0, self.dtype)
        value, value_scale = (None, None) if value is None else _in_8_bits(value, 5.0, self.dtype)
        return Pool(key, value, key_scale, value_scale)
