"""Checks results against dense float32 attention, which shares no code with any contender.

Two slices are checked, the first and the last (batch, key head), each with all its query heads.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from bench.cases import Case, Inputs

RESULT_NAMES = ("output", "d_query", "d_key", "d_value")
# Of the relative error in the 2-norm. Rounding to bfloat16 gives 0.002 to 0.005.
TOLERANCE = 0.015
_CHUNK_ROWS = 1024
# The reference runs once for a case, so tuning its products would cost more than it saves.
QUICK_COMPILE: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def _end_slices(x: Array, heads: int) -> Array:
    """`[B, T, N, H]` to float32 `[2, T, heads, H]`."""
    return jnp.stack([x[0, :, :heads], x[-1, :, -heads:]]).astype(jnp.float32)


def _dense(query: Array, key: Array, value: Array, last_visible: Array) -> Array:
    scores = jnp.einsum("btnh,bsh->bnts", query, key[:, :, 0], precision="highest") * query.shape[-1] ** -0.5
    visible = jnp.arange(key.shape[1])[None, :] <= last_visible[:, None]
    weights = jax.nn.softmax(jnp.where(visible[None, None], scores, -jnp.inf))
    return jnp.einsum("bnts,bsh->btnh", weights, value[:, :, 0], precision="highest")


def _expected(inputs: Inputs, causal: Array) -> tuple[Array, ...]:
    _, length, query_heads, _ = inputs[0].shape
    group = query_heads // inputs[1].shape[2]
    query, key, value, d_output = map(_end_slices, inputs, (group, 1, 1, group))
    rows = max(n for n in range(1, _CHUNK_ROWS + 1) if length % n == 0)

    @jax.checkpoint  # Or the gradient would keep every chunk's weights.
    def chunk(query: Array, key: Array, value: Array, start: Array) -> Array:
        last_visible = jnp.where(causal, start + jnp.arange(rows), length)
        return _dense(jax.lax.dynamic_slice_in_dim(query, start, rows, axis=1), key, value, last_visible)

    def attend(query: Array, key: Array, value: Array) -> Array:
        chunks = jax.lax.map(lambda start: chunk(query, key, value, start), jnp.arange(0, length, rows))
        return jnp.moveaxis(chunks, 0, 1).reshape(d_output.shape)

    output, pull_back = jax.vjp(attend, query, key, value)
    return output, *pull_back(d_output)


def _error(result: Array, expected: Array) -> Array:
    def norms(x: Array) -> Array:
        return jnp.sqrt(jnp.square(x).sum((1, 2, 3)))

    worst = (norms(_end_slices(result, expected.shape[2]) - expected) / norms(expected)).max()
    return jnp.where(jnp.isfinite(result).all(), worst, jnp.inf)


class Reference:
    """Compiled ahead of time for a case's shapes; it serves the case with and without the causal mask."""

    def __init__(self, case: Case) -> None:
        types = case.input_types()
        lowered = jax.jit(_expected).lower(types, jax.ShapeDtypeStruct((), bool))
        self._expected = lowered.compile(QUICK_COMPILE)
        result_types = (types[3], *types[:3])  # The output is like its cotangent, a gradient like its input.
        pairs = {x.shape: (x, slices) for x, slices in zip(result_types, lowered.out_info, strict=True)}
        self._error = {shape: jax.jit(_error).lower(*pair).compile() for shape, pair in pairs.items()}

    def expected(self, inputs: Inputs, causal: bool) -> Sequence[Array]:
        return jax.block_until_ready(self._expected(inputs, jnp.bool(causal)))

    def errors(self, results: Sequence[Array], expected: Sequence[Array]) -> dict[str, float]:
        """Each result's relative error; infinite if any of its values, in any slice, is not finite."""
        named = zip(RESULT_NAMES, results, expected, strict=False)
        return {name: float(self._error[result.shape](result, slices)) for name, result, slices in named}
