"""Fused attention and quantized products for JAX."""

from jax_fmha import flax
from jax_fmha._attention.api import attention
from jax_fmha._attention.explain import Explanation, explain
from jax_fmha._quantized.decode import dequantize
from jax_fmha._quantized.quantize import quantize
from jax_fmha._quantized.weight import QuantizedWeight

__all__ = ["Explanation", "QuantizedWeight", "attention", "dequantize", "explain", "flax", "quantize"]
