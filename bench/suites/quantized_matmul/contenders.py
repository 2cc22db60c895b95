"""jax_fmha and its peers: how each stores a weight, and how it multiplies by it."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.chain import Chain, JaxChain, Link
from bench.suites.attention.programs import Skip
from bench.suites.quantized_matmul.cases import DTYPE, Format, Product, QuantizedCase, Weight

CUBLAS = "cublas"
SIXTEEN_BIT = (CUBLAS, "xla-fp16")  # The faster of these is the yardstick.

# XLA tunes a product of its own by compiling dozens of kernels, which would be most of the suite's time.
_MOST_TUNED_ROWS = 64
_ONLY_CUBLAS = {"xla_gpu_enable_triton_gemm": False}


@dataclasses.dataclass(frozen=True)
class Encoding:
    bits: int  # For one value, without the scales.
    encode: Callable[[Array], Weight]  # From float16 `[in, out]`.
    decode: Callable[[Weight], Array]  # To float32 `[in, out]`.


@dataclasses.dataclass(frozen=True)
class Contender:
    label: str  # The formats of one product share the contenders whose labels are equal.
    encoding: Encoding
    prepare: Callable[[Product], Chain]


def _jax_contender(
    label: str, encoding: Encoding, multiply: Link, options: Mapping[str, Any], extra_bits_moved: int = 0
) -> Contender:
    def prepare(product: Product) -> JaxChain:
        source = jax.ShapeDtypeStruct(dataclasses.astuple(product.shape), jnp.dtype(DTYPE))
        plan = product.plan(encoding.bits, encoding.bits + extra_bits_moved)
        return JaxChain(multiply, product.x_type, jax.eval_shape(encoding.encode, source), plan, options)

    return Contender(label, encoding, prepare)


@functools.cache
def quantized(format: Format) -> Encoding:
    return Encoding(
        format.bits,
        jax.jit(lambda weight: jax_fmha.quantize(weight, format.name, block_size=format.block_size)),
        jax.jit(lambda weight: jax_fmha.dequantize(weight, jnp.float32)),
    )


def _to_int8(weight: Array) -> tuple[Array, Array]:
    scales = jnp.abs(weight).max(axis=0).astype(jnp.float32) / 127
    return jnp.round(weight / scales).astype(jnp.int8).T, scales.astype(weight.dtype)


def _from_int8(weight: tuple[Array, Array]) -> Array:
    codes, scales = weight
    return codes.T.astype(jnp.float32) * scales.astype(jnp.float32)


# `[in, out]` as Flax stores a kernel, and `[out, in]` as PyTorch does: the yardstick gets the better layout.
_PLAIN = Encoding(16, lambda weight: weight, jax.jit(lambda weight: weight.astype(jnp.float32)))
_TRANSPOSED = Encoding(16, jax.jit(jnp.transpose), jax.jit(lambda weight: weight.T.astype(jnp.float32)))
_INT8_A_ROW = Encoding(8, jax.jit(_to_int8), jax.jit(_from_int8))


def ours(case: QuantizedCase) -> Contender:
    return _jax_contender(f"ours {case.format.name}", quantized(case.format), jax_fmha.quantized_matmul, {})


def cublas(case: QuantizedCase) -> Contender:
    return _jax_contender(CUBLAS, _TRANSPOSED, lambda x, weight: jnp.dot(x, weight.T), _ONLY_CUBLAS)


def _require_listed(case: QuantizedCase) -> None:
    if not case.product.listed:
        raise Skip("to save time, it runs the listed products only")


def _require_few_rows(case: QuantizedCase) -> None:
    if not case.product.listed or case.product.rows > _MOST_TUNED_ROWS:
        raise Skip(f"to save tuning time, it runs the listed products up to M = {_MOST_TUNED_ROWS} only")


def xla_fp16(case: QuantizedCase) -> Contender:
    """`jnp.dot` with XLA's defaults. They can beat cuBLAS, or lose to it by splitting the inputs."""
    _require_few_rows(case)
    return _jax_contender("xla-fp16", _PLAIN, jnp.dot, {})


def xla(case: QuantizedCase) -> Contender:
    """Decodes our weight to memory, then multiplies."""
    _require_listed(case)

    def multiply(x: Array, weight: Weight) -> Array:
        return jnp.dot(x, jax_fmha.dequantize(weight, x.dtype))

    label = f"xla {case.format.name}"
    return _jax_contender(label, quantized(case.format), multiply, _ONLY_CUBLAS, extra_bits_moved=2 * 16)


def xla_int8(case: QuantizedCase) -> Contender:
    """One scale an output, which leaves only a conversion before the product, and XLA fuses that."""
    if case.format.name != "int8":
        raise Skip("it takes int8 only")
    _require_few_rows(case)

    def multiply(x: Array, weight: tuple[Array, Array]) -> Array:
        codes, scales = weight
        # Summed in float32: before they are scaled, the sums can overflow float16.
        sums = jnp.dot(x, codes.T.astype(x.dtype), preferred_element_type=jnp.float32)
        return (sums * scales).astype(x.dtype)

    return _jax_contender("xla-int8", _INT8_A_ROW, multiply, {})


def bitsandbytes(case: QuantizedCase) -> Contender:
    from bench.suites.quantized_matmul.bitsandbytes_peer import contender

    return contender(case.format)


PEERS: dict[str, Callable[[QuantizedCase], Contender]] = {
    "xla-fp16": xla_fp16,
    "xla": xla,
    "xla-int8": xla_int8,
    "bitsandbytes": bitsandbytes,
}
