"""Dense float32 attention, which shares no code with any contender, on two slices of a case.

The slices are the first and the last key head, each with all its query heads, of the first and the last
sequence. They take the whole batch where the bias's gradient sums over it, or dropout needs a large sample.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bench.cases import Case, Inputs

_CHUNK_ROWS = 1024


def _end_sequences(case: Case, x: Array) -> tuple[Array, Array]:
    return (x, x) if case.bias or case.dropout_rate else (x[:1], x[-1:])


def end_slices(case: Case, arrays: Sequence[Array]) -> list[Array]:
    """Float32 `[2, ...]` of arrays like the output, query, key, value and bias, or the first few of those."""

    def of_tokens(x: Array) -> Array:
        heads = x.shape[2] // case.key_heads
        first, last = _end_sequences(case, x)
        return jnp.stack([first[:, :, :heads], last[:, :, -heads:]])

    def of_bias(x: Array) -> Array:
        heads = x.shape[1] // case.key_heads
        return jnp.stack([x[:, :heads], x[:, -heads:]])

    return [x.astype(jnp.float32) for x in (*map(of_tokens, arrays[:4]), *map(of_bias, arrays[4:]))]


def _attend_rows(
    case: Case,
    rows: Array,
    operands: Sequence[Array],
    causal: Array,
    segment_ids: Array | None,
    dropout_rng: Array | None,
) -> Array:
    """The output `[batch, rows, heads, Hv]` of consecutive rows of one slice."""

    def at_rows(x: Array, axis: int) -> Array:
        return jax.lax.dynamic_slice_in_dim(x, rows[0], len(rows), axis)

    query, key, value, *bias = operands
    scores = jnp.einsum("btnh,bsh->bnts", at_rows(query, 1), key[:, :, 0], precision="highest")
    scores *= case.head_dim**-0.5
    if case.softcap:
        scores = case.softcap * jnp.tanh(scores / case.softcap)
    if bias:
        scores += at_rows(bias[0], 2)

    ahead = jnp.arange(case.length)[None, None, None, :] - rows[None, None, :, None]
    visible = ~causal | (ahead <= 0)
    if case.window:
        visible &= abs(ahead) < case.window
    if segment_ids is not None:
        visible &= at_rows(segment_ids, 1)[:, None, :, None] == segment_ids[:, None, None, :]
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    if dropout_rng is not None:
        kept = jax.random.bernoulli(
            jax.random.fold_in(dropout_rng, rows[0]), 1 - case.dropout_rate, weights.shape
        )
        weights = jnp.where(kept, weights / (1 - case.dropout_rate), 0)
    return jnp.einsum("bnts,bsh->btnh", weights, value[:, :, 0], precision="highest")


def dense_results(case: Case, inputs: Inputs, causal: Array) -> list[Array]:
    """The `end_slices` of the output and the gradients. `causal` overrides the case's."""
    d_output, *operands = end_slices(case, (inputs.d_output, *inputs.differentiable))
    segment_ids = None if inputs.segment_ids is None else jnp.stack(_end_sequences(case, inputs.segment_ids))
    chunk_rows = max(n for n in range(1, _CHUNK_ROWS + 1) if case.length % n == 0)
    # With a checkpoint, or the gradient would keep every chunk's weights.
    attend_rows = jax.checkpoint(functools.partial(_attend_rows, case))

    def attend(operands: Sequence[Array], segment_ids: Array | None) -> Array:
        chunks = jax.lax.map(
            lambda rows: attend_rows(rows, operands, causal, segment_ids, inputs.dropout_rng),
            jnp.arange(case.length).reshape(-1, chunk_rows),
        )
        return jnp.moveaxis(chunks, 0, 1).reshape(d_output.shape[1:])

    output, pull_back = jax.vjp(lambda *operands: jax.vmap(attend)(operands, segment_ids), *operands)
    return [output, *pull_back(d_output)]
