"""Fused attention and quantized products for JAX."""

from jax_fmha import flax
from jax_fmha._attention.api import attention, paged_attention, ring_attention
from jax_fmha._attention.explain import Explanation, explain
from jax_fmha._attention.merge import merge_attention
from jax_fmha._attention.primitives import CHECKPOINT_NAME, checkpoint_policy
from jax_fmha._gemm.api import gemm
from jax_fmha._quantized.api import quantized_matmul
from jax_fmha._quantized.bitsandbytes import from_bitsandbytes
from jax_fmha._quantized.decode import dequantize
from jax_fmha._quantized.quantize import quantize
from jax_fmha._quantized.state_dict import from_state_dict, to_state_dict
from jax_fmha._quantized.weight import QuantizedWeight
from jax_fmha._runtime import DISABLED_EXPORT_CHECKS

__all__ = [
    "CHECKPOINT_NAME",
    "DISABLED_EXPORT_CHECKS",
    "Explanation",
    "QuantizedWeight",
    "attention",
    "checkpoint_policy",
    "dequantize",
    "explain",
    "flax",
    "from_bitsandbytes",
    "from_state_dict",
    "gemm",
    "merge_attention",
    "paged_attention",
    "quantize",
    "quantized_matmul",
    "ring_attention",
    "to_state_dict",
]
