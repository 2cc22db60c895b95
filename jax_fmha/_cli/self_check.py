"""Runs each operation once on JAX's default device, against the plain formula in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_fmha

_MAX_ERROR = 0.01  # Relative, in the L2 norm. Rounding to float16 gives a tenth of that or less.


def _forward_backward(attend: Callable[..., Array], *operands: Array) -> tuple[Array, ...]:
    output, pull_back = jax.vjp(functools.partial(attend, is_causal=True), *operands)
    return output, *pull_back(operands[0])


@jax.jit
def _results(x: Array) -> dict[str, tuple[Any, Any]]:
    """Our result and the reference, for each operation."""
    wide, weight = x.astype(jnp.float32), jax_fmha.quantize(x[1, 0], "int8")
    return {
        "attention": (
            _forward_backward(jax_fmha.attention, *x.swapaxes(1, 2)),
            _forward_backward(jax.nn.dot_product_attention, *wide.swapaxes(1, 2)),
        ),
        "quantized_matmul": (
            jax_fmha.quantized_matmul(x[0, 0, :16], weight),
            wide[0, 0, :16] @ jax_fmha.dequantize(weight, jnp.float32),
        ),
        "gemm": (jax_fmha.gemm(x[0, 0], x[1, 0]), wide[0, 0] @ wide[1, 0]),
    }


def self_check() -> str:
    """Returns a line that names the operations checked. Raises RuntimeError on a mismatch."""
    results = jax.device_get(
        _results(np.random.default_rng(0).standard_normal((3, 2, 128, 128)).astype("f2"))
    )
    for name, (ours, formula) in results.items():
        got, want = (np.asarray(x, np.float64) for x in (ours, formula))
        error = np.linalg.norm(got - want) / np.linalg.norm(want)
        if not error <= _MAX_ERROR:
            raise RuntimeError(f'{name} is off by {error:.1%}; use implementation="xla", and report this')
    return f"{', '.join(results)} agree with the plain formulas"
