"""The public `explain`, which serves attention and the quantized matmuls."""

import functools
from typing import Any

from jax_fmha._attention.explain import explain as explain_attention
from jax_fmha._core.explanation import Explanation
from jax_fmha._quantized.matmul.explain import explain_matmul
from jax_fmha._quantized.weight import QuantizedWeight


@functools.wraps(explain_attention)
def explain(*args: Any, **kwargs: Any) -> Explanation:
    is_matmul = isinstance(args[1] if len(args) > 1 else kwargs.get("w"), QuantizedWeight)
    return explain_matmul(*args, **kwargs) if is_matmul else explain_attention(*args, **kwargs)
