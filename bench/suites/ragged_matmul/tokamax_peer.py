"""Tokamax's ragged matmul, by default or with a tiling of its Mosaic GPU kernels."""

import functools
import logging

import jax
import jax.numpy as jnp
import qwix
import tokamax
from jax import Array

# Only the default can be had without this.
from tokamax._src.ops.ragged_dot import pallas_mosaic_gpu as mosaic

from bench.suites.quantized_matmul.cases import Encoding, Weight
from bench.suites.quantized_matmul.contenders import PLAIN
from bench.suites.ragged_matmul.cases import FORMAT, Contender, RaggedCase

# It warns, at length, of each shape that it was not tuned for.
logging.getLogger("absl").setLevel(logging.ERROR)

_OVERHEAD_SECONDS = 30e-6


def _encode(bits: int, stack: Array) -> tuple[Array, Array]:
    count, _, n = stack.shape
    top = 2 ** (bits - 1) - 1
    blocks = stack.astype(jnp.float32).reshape(count, -1, FORMAT.block_size, n)
    scales = jnp.abs(blocks).max(axis=2) / top
    codes = jnp.round(blocks / scales[:, :, None]).reshape(stack.shape)
    return codes.mT.astype(f"int{bits}"), scales.astype(stack.dtype)


def _decode(weight: tuple[Array, Array]) -> Array:
    codes, scales = weight
    return codes.astype(jnp.float32).mT * jnp.repeat(scales.astype(jnp.float32), FORMAT.block_size, axis=1)


# As its kernels read them, or each call would transpose: `[G, K, N]` in bfloat16, and `[G, N, K]` as codes.
_ENCODINGS = {"bf16": PLAIN} | {
    f"int{bits}": Encoding(bits, jax.jit(functools.partial(_encode, bits)), jax.jit(_decode))
    for bits in (8, 4)
}


def _tiling(case: RaggedCase, weights: str) -> mosaic.PallasMosaicGpuRaggedDot:
    has_full_tiles = case.rows >= 64 * case.experts.count
    rows = 128 if has_full_tiles else 64 if weights == "bf16" else 16
    config = mosaic.Config(block_m=rows, block_n=64, block_k=128, num_stages=4, split_k=1, persistent=True)
    return mosaic.PallasMosaicGpuRaggedDot(config=config)


def contender(case: RaggedCase, weights: str, tiled: bool) -> Contender:
    implementation = [_tiling(case, weights)] if tiled else None

    @jax.jit  # Traced once, for the chain and for the call that warms it up.
    def multiply(x: Array, weight: Weight, sizes: Array) -> Array:
        if weights == "bf16":
            experts = weight
        else:
            codes, scales = weight
            experts = qwix.QArray(codes.mT, scales, qtype=codes.dtype)
        return tokamax.ragged_dot(x, experts, sizes, implementation=implementation)

    encoding = _ENCODINGS[weights]
    return Contender(encoding, multiply, case.plan(encoding.bits, _OVERHEAD_SECONDS))
