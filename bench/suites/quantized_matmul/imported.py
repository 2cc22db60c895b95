"""Weights with the arrays that `load_checkpoint` gives for each kind of checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha
from bench.suites.quantized_matmul.cases import Format
from jax_fmha._quantized.weight import QuantizedWeight, arrays_of, make_weight

_ACT_ORDER, _AWQ = Format("gptq-act-order", 4, 128), Format("awq", 4, 128)

# With the format that each is stored in.
IMPORTED = {
    Format("gptq", 4, 128): "int4",
    _ACT_ORDER: "int4",
    _AWQ: "int4",
    Format("fp8", 8, 128): "fp8",
    Format("mxfp4", 4, 32): "mxfp4",
    Format("q4_k", 4, 32): "uint4",
    Format("nvfp4", 4, 16): "nvfp4",
}


def as_loaded(format: Format, source: Array) -> QuantizedWeight:
    """Zero points and input orders are random, so the weight need not decode to its source."""
    weight = jax_fmha.quantize(source.astype(jnp.float16), IMPORTED[format], block_size=format.block_size)
    arrays = arrays_of(weight)
    if weight.format == "int4":
        arrays["scales"] = weight.scales.astype(jnp.float16)
    if format == _AWQ:
        arrays["zero_points"] = jax.random.randint(jax.random.key(0), weight.scales.shape, 6, 11, np.uint8)
    if format == _ACT_ORDER:
        arrays["input_order"] = np.random.default_rng(0).permutation(len(source)).astype(np.int32)
    return make_weight(weight.layout, weight.format, np.dtype(np.float32), **arrays)
