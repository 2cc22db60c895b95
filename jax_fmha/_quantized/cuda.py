"""The product on CUDA; cpp/ffi/product.cc receives the calls. x is `[batch, tokens, depth]`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_fmha import _extension, _runtime
from jax_fmha._quantized import portable
from jax_fmha._quantized.operands import Operands, Options

MOST_FUSED_TOKENS = 1536

_ABSENT = np.empty(0, np.float32)


def _attributes(options: Options) -> dict[str, Any]:
    layout = options.layout
    return {
        "bits": layout.bits,
        "block_size": layout.block_size if layout.blocks > 1 or layout.skew else 0,
        "skew": layout.skew,
        "transposed": options.transposed,
        "forced": options.forced,
    }


def problem_of(operands: Operands, options: Options) -> _extension.ProductProblem:
    return _extension.ProductProblem(
        dtype=_extension.DType[operands.x.dtype.name],
        batches=operands.batches,
        tokens=operands.tokens,
        depth=operands.x.shape[-1],
        results=options.results,
        has_table=operands.table is not None,
        has_offsets=operands.offsets is not None,
        scale_dtype=_extension.DType[operands.scales.dtype.name],
        **_attributes(options),
    )


def _padded(x: Array, multiple: int) -> Array:
    return jnp.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % multiple)]) if x.shape[-1] % multiple else x


def fused(operands: Operands, options: Options) -> Array:
    # The kernels copy 16 bytes at a time.
    x, codes, scales, offsets, table, bias = operands
    x, weight = _padded(x, 8), jax.tree.map(lambda array: _padded(array, 16), (codes, scales, offsets))
    rows = jax.tree.map(lambda array: array[:, None, :], (table, bias))
    scratch_bytes = _extension.product_scratch_bytes(problem_of(operands._replace(x=x), options))
    results = (
        jax.ShapeDtypeStruct((operands.batches, operands.tokens, options.results), x.dtype),
        jax.ShapeDtypeStruct((scratch_bytes,), jnp.uint8),
    )
    arrays = (_ABSENT if array is None else array for array in (x, *weight, *rows))
    y, _ = jax.ffi.ffi_call(_runtime.QUANTIZED_PRODUCT, results)(*arrays, **_attributes(options))
    return y


def product(operands: Operands, options: Options) -> Array:
    is_empty = not (operands.x.size and operands.batches and options.results)
    suits_xla = operands.x.dtype == jnp.float32 or operands.tokens > MOST_FUSED_TOKENS
    return (portable.product if is_empty or (suits_xla and not options.needs_cuda) else fused)(
        operands, options
    )
