"""jax_fmha and its peers: how each stores a weight, and how it multiplies by it."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.chain import JaxChain, Link
from bench.harness.race import Skip
from bench.suites.quantized_matmul.cases import (
    Contender,
    Encoding,
    Format,
    Matmul,
    QuantizedCase,
    Weight,
)
from bench.suites.quantized_matmul.imported import IMPORTED, as_loaded

CUBLAS, CUBLAS_FP8 = "cublas", "cublas-fp8"
SIXTEEN_BIT = (CUBLAS, "xla-fp16")  # The faster of these is the baseline.

# XLA autotunes a matmul of its own by compiling dozens of kernels, which would be most of the suite's time.
_LARGEST_TUNED_M = 64
ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


def _jax_contender(
    encoding: Encoding, multiply: Link, options: Mapping[str, Any], extra_bits_moved: int = 0
) -> Contender:
    def prepare(matmul: Matmul) -> JaxChain:
        weight = jax.eval_shape(encoding.encode, jax.ShapeDtypeStruct((matmul.k, matmul.n), matmul.dtype))
        plan = matmul.plan(encoding.bits, encoding.bits + extra_bits_moved)
        return JaxChain(matmul.link(multiply), matmul.x_type, weight, plan, options)

    return Contender(encoding, prepare)


@functools.cache
def quantized(format: Format) -> Encoding:
    def encode(weight: Array) -> Weight:
        if format in IMPORTED:
            return as_loaded(format, weight)
        return jax_fmha.quantize(weight, format.stored_as or format.name, block_size=format.block_size)

    decode = functools.partial(jax_fmha.dequantize, dtype=jnp.float32)
    return Encoding(format.bits, jax.jit(encode), jax.jit(decode))


def _to_int8(weight: Array) -> tuple[Array, Array]:
    scales = jnp.abs(weight).max(axis=0).astype(jnp.float32) / 127
    return jnp.round(weight / scales).astype(jnp.int8).T, scales.astype(weight.dtype)


def _from_int8(weight: tuple[Array, Array]) -> Array:
    codes, scales = weight
    return codes.T.astype(jnp.float32) * scales.astype(jnp.float32)


def _to_fp8(x: Array) -> Array:
    return x.astype(jnp.float8_e4m3fn)


# `[K, N]` as Flax stores a kernel, and `[N, K]` as PyTorch does: the baseline gets the better layout.
PLAIN = Encoding(16, lambda weight: weight, jax.jit(lambda weight: weight.astype(jnp.float32)))
TRANSPOSED = Encoding(
    16, jax.jit(jnp.matrix_transpose), jax.jit(lambda weight: weight.mT.astype(jnp.float32))
)
_FP8 = Encoding(8, jax.jit(lambda weight: _to_fp8(weight).mT), TRANSPOSED.decode)
_INT8_PER_CHANNEL = Encoding(8, jax.jit(_to_int8), jax.jit(_from_int8))


def our_matmul(matmul: Matmul) -> Link:
    if matmul.precision is None:
        return jax_fmha.quantized_matmul
    return functools.partial(jax_fmha.quantized_matmul, precision=matmul.precision)


def ours(case: QuantizedCase) -> Contender:
    return _jax_contender(quantized(case.format), our_matmul(case.matmul), {})


def dot_transposed(x: Array, weight: Array) -> Array:
    return jnp.dot(x, weight.T)


def cublas(case: QuantizedCase) -> Contender:
    return _jax_contender(TRANSPOSED, dot_transposed, ONLY_CUBLAS)


def cublas_fp8(case: QuantizedCase) -> Contender:
    """A ceiling: its x is FP8 already, and it has no scales."""

    def multiply(x: Array, weight: Array) -> Array:
        return jnp.dot(x, weight.T, preferred_element_type=case.matmul.dtype)

    def prepare(matmul: Matmul) -> JaxChain:
        x, weight = (jax.ShapeDtypeStruct((n, matmul.k), jnp.float8_e4m3fn) for n in (matmul.m, matmul.n))
        return JaxChain(multiply, x, weight, matmul.plan(8, 8), ONLY_CUBLAS)

    return Contender(_FP8, prepare, _to_fp8)


def _require_listed(case: QuantizedCase) -> None:
    if not case.matmul.listed:
        raise Skip("to save time, it runs the listed sizes only")


def _require_small_m(case: QuantizedCase) -> None:
    if not case.matmul.listed or case.matmul.m > _LARGEST_TUNED_M:
        raise Skip(f"to save tuning time, it runs the listed sizes up to M = {_LARGEST_TUNED_M} only")


def xla_fp16(case: QuantizedCase) -> Contender:
    """`jnp.dot` with XLA's defaults. They can beat cuBLAS, or lose to it with split-K."""
    _require_small_m(case)
    return _jax_contender(PLAIN, jnp.dot, {})


def xla(case: QuantizedCase) -> Contender:
    """Decodes our weight to memory, then multiplies."""
    _require_listed(case)

    def multiply(x: Array, weight: Weight) -> Array:
        return jnp.dot(x, jax_fmha.dequantize(weight, x.dtype))

    return _jax_contender(quantized(case.format), multiply, ONLY_CUBLAS, extra_bits_moved=2 * 16)


def xla_int8(case: QuantizedCase) -> Contender:
    """One scale for each output channel, which leaves only a conversion for XLA to fuse into the matmul."""
    if case.format.name != "int8":
        raise Skip("it takes int8 only")
    _require_small_m(case)

    def multiply(x: Array, weight: tuple[Array, Array]) -> Array:
        codes, scales = weight
        # Summed in float32: before they are scaled, the sums can overflow float16.
        sums = jnp.dot(x, codes.T.astype(x.dtype), preferred_element_type=jnp.float32)
        return (sums * scales).astype(x.dtype)

    return _jax_contender(_INT8_PER_CHANNEL, multiply, {})


def bitsandbytes(case: QuantizedCase) -> Contender:
    from bench.suites.quantized_matmul.bitsandbytes_peer import contender

    return contender(case.format)


PEERS: dict[str, Callable[[QuantizedCase], Contender]] = {
    "xla-fp16": xla_fp16,
    "xla": xla,
    "xla-int8": xla_int8,
    "bitsandbytes": bitsandbytes,
}
