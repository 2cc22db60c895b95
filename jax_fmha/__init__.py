"""Fused attention and quantized matmuls for JAX."""

from jax_fmha import _require_extension, flax  # noqa: F401
from jax_fmha._attention.api import attention, qkv_attention, ring_attention
from jax_fmha._attention.autodiff.primitives import CHECKPOINT_NAME, checkpoint_policy
from jax_fmha._attention.merge import merge_attention
from jax_fmha._attention.paged import paged_attention, write_pages
from jax_fmha._core.explanation import Explanation
from jax_fmha._core.runtime import DISABLED_EXPORT_CHECKS
from jax_fmha._explain import explain
from jax_fmha._gemm.api import gemm
from jax_fmha._override.api import Override, override
from jax_fmha._override.report import OverrideReport
from jax_fmha._quantized.formats.decode import dequantize
from jax_fmha._quantized.formats.quantize import quantize
from jax_fmha._quantized.io.bitsandbytes import from_bitsandbytes
from jax_fmha._quantized.io.checkpoint import Checkpoint, load_checkpoint
from jax_fmha._quantized.io.state_dict import from_state_dict, to_state_dict
from jax_fmha._quantized.matmul.api import quantized_matmul, quantized_ragged_dot
from jax_fmha._quantized.weight import QuantizedWeight

__version__ = "0.2.0.dev0"  # The build reads it from here.

__all__ = [
    "CHECKPOINT_NAME",
    "DISABLED_EXPORT_CHECKS",
    "Checkpoint",
    "Explanation",
    "Override",
    "OverrideReport",
    "QuantizedWeight",
    "attention",
    "checkpoint_policy",
    "dequantize",
    "explain",
    "flax",
    "from_bitsandbytes",
    "from_state_dict",
    "gemm",
    "load_checkpoint",
    "merge_attention",
    "override",
    "paged_attention",
    "qkv_attention",
    "quantize",
    "quantized_matmul",
    "quantized_ragged_dot",
    "ring_attention",
    "to_state_dict",
    "write_pages",
]
