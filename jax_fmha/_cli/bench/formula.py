"""Attention written out: the reference, and what XLA runs where `jax.nn` lacks an option."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._cli.bench.problem import Arrays, Problem

_SCORES_AT_ONCE = 2**26


def distances(problem: Problem, arrays: Arrays, rows: Array) -> Array:
    """How far each key lies before each of these queries: `[B or 1, 1, rows, S]`."""
    offsets = arrays["query_offset"][:, None] if problem.has_offset else 0
    return jnp.atleast_2d(rows + offsets)[:, None, :, None] - jnp.arange(problem.key_length)


def visible(problem: Problem, arrays: Arrays, rows: Array) -> Array:
    """Every mask in one: `[B or 1, 1, rows, S]`."""
    distance = distances(problem, arrays, rows)
    kept = distance >= 0 if problem.causal else jnp.ones(distance.shape, bool)
    if problem.window:
        kept &= (distance <= problem.window[0]) & (-distance <= problem.window[1])
    if (ids := arrays.get("segment_ids")) is not None:
        kept &= ids[:, None, rows, None] == ids[:, None, None]
    if (lengths := arrays.get("key_value_seq_lengths")) is not None:
        kept &= jnp.arange(problem.key_length) < lengths[:, None, None, None]
    if (lengths := arrays.get("query_seq_lengths")) is not None:
        kept &= rows[:, None] < lengths[:, None, None, None]
    return kept


def with_alibi(problem: Problem, arrays: Arrays, rows: Array) -> Array | None:
    """The bias and ALiBi in one, if there is either."""
    if not problem.alibi:
        return arrays.get("bias")
    return arrays.get("bias", 0) - arrays["alibi_slopes"][:, None, None] * abs(
        distances(problem, arrays, rows)
    )


def dense(problem: Problem, arrays: Arrays, rows: Array) -> Array:
    """The query and the bias have only these rows."""
    query, key, value = arrays["query"], arrays["key"], arrays["value"]
    groups = problem.batch, problem.key_heads, problem.heads // problem.key_heads, len(rows), -1
    grouped = query.swapaxes(1, 2).reshape(groups)
    scores = jnp.einsum("bkgth,bskh->bkgts", grouped, key, preferred_element_type=jnp.float32)
    scores = jax.lax.collapse(scores, 1, 3) * problem.head_dim**-0.5
    if problem.softcap:
        scores = problem.softcap * jnp.tanh(scores / problem.softcap)
    if (bias := with_alibi(problem, arrays, rows)) is not None:
        scores += bias
    kept = visible(problem, arrays, rows)
    scores = jnp.where(kept, scores, jnp.finfo(jnp.float32).min)
    weights = jnp.where(kept, jax.nn.softmax(scores), 0)
    if problem.sinks:  # The share of each row that its sink leaves.
        weights *= jax.nn.sigmoid(
            jax.nn.logsumexp(scores, -1, keepdims=True) - arrays["sinks"][:, None, None]
        )
    if problem.dropout:
        stays = jax.random.bernoulli(arrays["dropout_rng"], 1 - problem.dropout, weights.shape)
        weights = jnp.where(stays, weights / (1 - problem.dropout), 0)
    output = jnp.einsum("bkgts,bskh->bkgth", weights.astype(value.dtype).reshape(groups), value)
    return jax.lax.collapse(output, 1, 3).swapaxes(1, 2)


def in_chunks(problem: Problem, arrays: Arrays) -> Array:
    """`dense` for a few rows at a time, so that the reference fits where the whole scores do not."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def one_row(query_and_row: tuple[Array, Array]) -> Array:
        query, row = query_and_row
        own = {"query": query[:, None]} | ({"bias": arrays["bias"][:, :, row, None]} if problem.bias else {})
        return dense(problem, arrays | own, row[None])[:, 0]

    at_once = min(problem.length, max(1, _SCORES_AT_ONCE * problem.length // problem.scores))
    rows = arrays["query"].swapaxes(0, 1), jnp.arange(problem.length)
    with jax.default_matmul_precision("highest"):
        return jax.lax.map(one_row, rows, batch_size=at_once).swapaxes(0, 1)
