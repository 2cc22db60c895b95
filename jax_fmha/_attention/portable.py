"""Attention and its derivatives in plain JAX, block by block, in memory linear in the lengths."""

import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.blocks import Grid
from jax_fmha._attention.options import Options

Arrays = tuple[Array, ...]


def _zeros(like: Array, dim: int) -> Array:
    return jnp.zeros((*like.shape[:-1], dim), jnp.float32)


def _weights(scores: Array, base: Array) -> Array:
    """exp(scores - base), and zeros for a row that has seen no key."""
    return jnp.exp(scores - jnp.where(base == -jnp.inf, 0, base))


def forward(query: Array, key: Array, value: Array, *, options: Options) -> tuple[Array, Array]:
    grid = Grid(query, key, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)

    def query_block(_: None, rows: Array, q: Array) -> tuple[None, Arrays]:
        def key_block(carry: Arrays, block: Array, visible: Array) -> Arrays:
            top, total, output = carry
            scores = grid.scores(q, keys[block], visible)
            new_top = jnp.maximum(top, scores.max(-1, keepdims=True))
            weights, shrink = _weights(scores, new_top), _weights(top, new_top)
            total = total * shrink + weights.sum(-1, keepdims=True)
            return new_top, total, output * shrink + grid.sum_over_keys(weights, values[block])

        start: Arrays = (_zeros(q, 1) - jnp.inf, _zeros(q, 1), _zeros(q, value.shape[-1]))
        top, total, output = grid.fold_keys(key_block, start, rows)
        total = jnp.where(total == 0, 1, total)
        return None, ((output / total).astype(query.dtype), top + jnp.log(total))

    _, (output, residual) = grid.scan_queries(query_block, None, grid.split_queries(query))
    return grid.join_queries(output), grid.join_queries(residual)[..., 0]


def tangent(
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    residual: Array,
    d_query: Array,
    d_key: Array,
    d_value: Array,
    *,
    options: Options,
) -> tuple[Array, Array]:
    """The tangents of the output and the residual."""
    grid = Grid(query, key, options)
    keys, values, d_keys, d_values = map(grid.split_keys, (key, value, d_key, d_value))

    def query_block(_: None, rows: Array, blocks: Arrays) -> tuple[None, Arrays]:
        q, d_q, out, log_sum_exp = blocks

        def key_block(carry: Arrays, block: Array, visible: Array) -> Arrays:
            weights = _weights(grid.scores(q, keys[block], visible), log_sum_exp)
            moved = weights * options.scale * (grid.pairs(d_q, keys[block]) + grid.pairs(q, d_keys[block]))
            mixed = grid.sum_over_keys(moved, values[block]) + grid.sum_over_keys(weights, d_values[block])
            return carry[0] + mixed, carry[1] + moved.sum(-1, keepdims=True)

        start: Arrays = (_zeros(q, value.shape[-1]), _zeros(q, 1))
        mixed, d_log_sum_exp = grid.fold_keys(key_block, start, rows)
        return None, ((mixed - d_log_sum_exp * out.astype(jnp.float32)).astype(query.dtype), d_log_sum_exp)

    blocks = tuple(map(grid.split_queries, (query, d_query, output, residual[..., None])))
    _, (d_output, d_residual) = grid.scan_queries(query_block, None, blocks)
    return grid.join_queries(d_output), grid.join_queries(d_residual)[..., 0]


def backward(
    query: Array,
    key: Array,
    value: Array,
    output: Array,
    residual: Array,
    d_output: Array,
    d_residual: Array | None = None,
    *,
    options: Options,
) -> tuple[Array, Array, Array]:
    """The gradients of the query, the key and the value."""
    grid = Grid(query, key, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)
    delta = (output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(-1)
    if d_residual is not None:
        delta -= d_residual

    def query_block(sums: Arrays, rows: Array, blocks: Arrays) -> tuple[Arrays, Arrays]:
        q, d_out, log_sum_exp, row_delta = blocks

        def key_block(carry: Arrays, block: Array, visible: Array) -> Arrays:
            d_q, d_keys, d_values = carry
            weights = _weights(grid.scores(q, keys[block], visible), log_sum_exp)
            d_scores = weights * (grid.pairs(d_out, values[block]) - row_delta)
            return (
                d_q + grid.sum_over_keys(d_scores, keys[block]),
                d_keys.at[block].add(grid.sum_over_queries(d_scores, q)),
                d_values.at[block].add(grid.sum_over_queries(weights, d_out)),
            )

        d_q, d_keys, d_values = grid.fold_keys(key_block, (_zeros(q, q.shape[-1]), *sums), rows)
        return (d_keys, d_values), ((d_q * options.scale).astype(query.dtype),)

    blocks = tuple(map(grid.split_queries, (query, d_output, residual[..., None], delta[..., None])))
    start: Arrays = (_zeros(keys, key.shape[-1]), _zeros(values, value.shape[-1]))
    (d_keys, d_values), (d_queries,) = grid.scan_queries(query_block, start, blocks)
    return (
        grid.join_queries(d_queries),
        grid.join_keys(d_keys * options.scale).astype(key.dtype),
        grid.join_keys(d_values).astype(value.dtype),
    )
