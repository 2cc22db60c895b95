"""Adapters and layers for Flax's linen and nnx."""

import importlib
from typing import TYPE_CHECKING, Any

from jax_fmha.flax._attention import attention_fn, make_attention_fn

if TYPE_CHECKING:
    from jax_fmha.flax._multi_head.for_linen import MultiHeadDotProductAttention
    from jax_fmha.flax._multi_head.for_nnx import MultiHeadAttention
    from jax_fmha.flax._quantize_model import quantize_model
    from jax_fmha.flax._quantized_general import QuantizedEinsum, QuantizedLinearGeneral
    from jax_fmha.flax._quantized_linen import QuantizedDense
    from jax_fmha.flax._quantized_nnx import QuantizedKernel, QuantizedLinear

__all__ = [
    "MultiHeadAttention",
    "MultiHeadDotProductAttention",
    "QuantizedDense",
    "QuantizedEinsum",
    "QuantizedKernel",
    "QuantizedLinear",
    "QuantizedLinearGeneral",
    "attention_fn",
    "make_attention_fn",
    "quantize_model",
]

# These import Flax, which is optional and slow to load, so they are imported lazily.
_MODULE_OF = {
    "MultiHeadAttention": "_multi_head.for_nnx",
    "MultiHeadDotProductAttention": "_multi_head.for_linen",
    "QuantizedDense": "_quantized_linen",
    "QuantizedEinsum": "_quantized_general",
    "QuantizedKernel": "_quantized_nnx",
    "QuantizedLinear": "_quantized_nnx",
    "QuantizedLinearGeneral": "_quantized_general",
    "quantize_model": "_quantize_model",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
