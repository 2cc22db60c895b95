"""Dense float32 attention, which shares no code with any contender, on slices of a case.

A slice is a key head with all its query heads. There are two: the first of the first sequence, and the last
of the last. They take the whole batch where the bias's gradient sums over it. Dropout is judged by
statistics, which need a large sample, so its slices cover everything.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bench.suites.attention.cases import Case, Inputs

_CHUNK_ROWS = 1024


class _Labels(NamedTuple):
    """Which sequences, heads and documents of the whole case a slice holds."""

    sequences: Array
    query_heads: Array
    segment_ids: Array | None


def _places(case: Case) -> list[tuple[slice, int]]:
    """Each slice's sequences and key head."""
    if case.dropout_rate:
        return [(slice(None), head) for head in range(case.key_heads)]
    sums_over_batch = case.bias or (case.t5 and case.t5.is_trained)
    first, last = (slice(None), slice(None)) if sums_over_batch else (slice(1), slice(-1, None))
    return [(first, 0), (last, case.key_heads - 1)]


def _labels(case: Case, segment_ids: Array | None) -> _Labels:
    """Stacked, as the slices are."""
    groups = jnp.arange(case.query_heads).reshape(case.key_heads, -1)
    each = (
        _Labels(
            jnp.arange(case.batch)[rows], groups[head], None if segment_ids is None else segment_ids[rows]
        )
        for rows, head in _places(case)
    )
    return jax.tree.map(lambda *parts: jnp.stack(parts), *each)


def slices_of(case: Case, arrays: Sequence[Array]) -> list[Array]:
    """Float32 `[slices, ...]` of arrays like the output, query, key, value and bias, or the first few."""

    def stack(x: Array, head_axis: int) -> Array:
        group = x.shape[head_axis] // case.key_heads
        parts = [
            jax.lax.slice_in_dim(x[sequences], head * group, (head + 1) * group, axis=head_axis)
            for sequences, head in _places(case)
        ]
        return jnp.stack(parts).astype(jnp.float32)

    return [*(stack(x, 2) for x in arrays[:4]), *(stack(x, 1) for x in arrays[4:])]


def _attend_rows(
    case: Case,
    rows: Array,
    operands: Sequence[Array],
    causal: Array,
    labels: _Labels,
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
    p, j = rows[None, None, :, None], jnp.arange(case.length)[None, None, None, :]
    ahead = j - p
    if case.alibi:
        scores -= jnp.asarray(case.alibi_slopes())[labels.query_heads][None, :, None, None] * abs(ahead)
    if case.t5:
        table = bias[0] if bias else jnp.asarray(case.t5.table(case.query_heads))[:, labels.query_heads]
        bucket = case.t5.bucket(p, j)[0, 0]
        # A gather's gradient would be an atomic addition for each score, to a few addresses.
        scores += jnp.einsum("tsk,kn->nts", jax.nn.one_hot(bucket, len(table)), table, precision="highest")[
            None
        ]
    elif bias:
        scores += at_rows(bias[0], 2)

    visible = ~causal | (ahead <= 0)
    if case.window:
        visible &= abs(ahead) < case.window
    if (ids := labels.segment_ids) is not None:
        visible &= at_rows(ids, 1)[:, None, :, None] == ids[:, None, None, :]
    if case.mask:
        visible &= case.mask.keeps(labels.sequences[:, None, None, None], p, j)
    weights = jax.nn.softmax(jnp.where(visible, scores, -jnp.inf))
    if dropout_rng is not None:
        kept = jax.random.bernoulli(
            jax.random.fold_in(dropout_rng, rows[0]), 1 - case.dropout_rate, weights.shape
        )
        weights = jnp.where(kept, weights / (1 - case.dropout_rate), 0)
    return jnp.einsum("bnts,bsh->btnh", weights, value[:, :, 0], precision="highest")


def dense_results(case: Case, inputs: Inputs, causal: Array) -> list[Array]:
    """The `slices_of` of the output and the gradients. `causal` overrides the case's."""
    d_output, *operands = slices_of(case, (inputs.d_output, *inputs.differentiable))
    labels = _labels(case, inputs.segment_ids)
    chunk_rows = max(n for n in range(1, _CHUNK_ROWS + 1) if case.length % n == 0)
    # With a checkpoint, or the gradient would keep every chunk's weights.
    attend_rows = jax.checkpoint(functools.partial(_attend_rows, case))

    def attend(operands: Sequence[Array], labels: _Labels) -> Array:
        chunks = jax.lax.map(
            lambda rows: attend_rows(rows, operands, causal, labels, inputs.dropout_rng),
            jnp.arange(case.length).reshape(-1, chunk_rows),
        )
        return jnp.moveaxis(chunks, 0, 1).reshape(d_output.shape[1:])

    output, pull_back = jax.vjp(lambda *operands: jax.vmap(attend)(operands, labels), *operands)
    return [output, *pull_back(d_output)]
