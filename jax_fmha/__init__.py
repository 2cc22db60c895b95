"""Fused attention and quantized products for JAX."""

from jax_fmha import flax
from jax_fmha._attention.api import attention
from jax_fmha._attention.explain import Explanation, explain
from jax_fmha._quantized.api import quantized_matmul
from jax_fmha._quantized.bitsandbytes import from_bitsandbytes
from jax_fmha._quantized.decode import dequantize
from jax_fmha._quantized.quantize import quantize
from jax_fmha._quantized.state_dict import from_state_dict, to_state_dict
from jax_fmha._quantized.weight import QuantizedWeight

__all__ = [
    "Explanation",
    "QuantizedWeight",
    "attention",
    "dequantize",
    "explain",
    "flax",
    "from_bitsandbytes",
    "from_state_dict",
    "quantize",
    "quantized_matmul",
    "to_state_dict",
]
