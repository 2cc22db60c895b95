"""The public `explain`, which serves attention and the quantized matmuls."""

import functools
from typing import Any

from jax_fmha._attention.explain import explain as explain_attention
from jax_fmha._core.explanation import Explanation
from jax_fmha._quantized.matmul.explain import explain_matmul
from jax_fmha._quantized.weight import QuantizedWeight


@functools.wraps(explain_attention, assigned=())  # For its signature.
def explain(*args: Any, device: Any = None, **kwargs: Any) -> Explanation:
    """Says which kernels a call would run, and why. Nothing is compiled or run.

    It takes the arguments of `attention`, and any array may be a `jax.ShapeDtypeStruct`. With one array in
    place of three it explains `qkv_attention`, and with the keywords `page_table` and `lengths`,
    `paged_attention`. For a paged, 8-bit or scaled cache it explains only the forward pass. The backward
    kernels are those that also give the gradients of a bias, a traced scale and what `score_mod` reads.

    `explain(x, w)` with a `QuantizedWeight` explains `quantized_matmul`, or for a stack
    `quantized_ragged_dot`. Its reason says whether `precision="8bit"` takes effect.

    Args:
        *args: the positional arguments of that function.
        device: a `jax.Device`, or a GPU's name, such as `"H100"` or `"sm_86"`, which needs no such GPU. By
            default, the device that the first array is committed to, or else JAX's default one.
        **kwargs: the keyword arguments of that function.

    Returns:
        The choice and its reason. Print it for a summary.

    Raises:
        TypeError: where the function would, and for symbolic sizes.
        ValueError: where the function would, and for a forced kernel that the device cannot run.

    Example:
        ```python
        x = jax.ShapeDtypeStruct((4, 4096, 16, 128), jnp.bfloat16)
        print(jax_fmha.explain(x, x, x, is_causal=True, device="sm_90"))
        ```
    """
    is_matmul = isinstance(args[1] if len(args) > 1 else kwargs.get("w"), QuantizedWeight)
    return (explain_matmul if is_matmul else explain_attention)(*args, device=device, **kwargs)
