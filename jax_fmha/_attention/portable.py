"""Attention and its derivatives in plain JAX, block by block, in memory linear in the lengths."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention import sinks
from jax_fmha._attention.blocks import Grid, Place
from jax_fmha._attention.extras import Extras
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past
from jax_fmha._attention.saved import Saved, weights_from
from jax_fmha._attention.scores import Scores
from jax_fmha._attention.shapes import primal
from jax_fmha._mods.program import TABLES
from jax_fmha._sharding import Named

Arrays = tuple[Array, ...]


def _zeros(like: Array | jax.ShapeDtypeStruct, dim: int | None = None) -> Array:
    return jnp.zeros(like.shape if dim is None else (*like.shape[:-1], dim), jnp.float32)


def forward(query: Array, key: Array, value: Array, extras: Extras, *, options: Options) -> Named:
    grid = Grid(query, key, extras, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)

    def query_block(_: None, rows: Array, blocks: Arrays) -> tuple[None, Arrays]:
        q, sink = blocks

        def key_block(carry: Arrays, block: Array, place: Place) -> Arrays:
            top, total, output = carry
            scores = Scores(grid, place, q, keys[block])
            new_top = jnp.maximum(top, scores.values.max(-1, keepdims=True))
            weights, shrink = weights_from(scores.values, new_top), weights_from(top, new_top)
            total = total * shrink + weights.sum(-1, keepdims=True)
            return (
                new_top,
                total,
                output * shrink + grid.sum_over_keys(scores.dropped(weights), values[block]),
            )

        start: Arrays = (sink, weights_from(sink, sink), _zeros(q, value.shape[-1]))
        top, total, output = grid.fold_keys(key_block, start, rows)
        total = jnp.where(total == 0, 1, total)
        return None, ((output / total).astype(query.dtype), top, jnp.log(total))

    blocks = tuple(map(grid.split_queries, (query, sinks.logits(query.shape[:-1], extras)[..., None])))
    output, top, log_total = map(grid.join_queries, grid.scan_queries(query_block, None, blocks)[1])
    top, log_total = fill_past(extras.query_lengths, top[..., 0], -jnp.inf), log_total[..., 0]
    residual = top + log_total
    remainder = jnp.where(top == -jnp.inf, 0, (top - residual) + log_total)
    return {"output": output, "residual": residual, "remainder": remainder}


def _split_statistics(grid: Grid, saved: Saved) -> list[Array]:
    """The arguments of `weights_from` after the scores."""
    return [grid.split_queries(x[..., None]) for x in (saved.residual, saved.remainder) if x is not None]


def tangent(saved: Saved, tangents: Named, *, options: Options) -> tuple[Array, Array]:
    """The tangents of the output and the residual, from any of the query, key, value, bias, slopes and
    tables."""
    query, key, value = saved[:3]
    grid = Grid(query, key, saved.extras, options)
    d_query, d_key, d_value = (
        tangents.get(name, jnp.zeros_like(getattr(saved, name))) for name in ("query", "key", "value")
    )
    keys, values, d_keys, d_values = map(grid.split_keys, (key, value, d_key, d_value))

    def query_block(_: None, rows: Array, blocks: Arrays) -> tuple[None, Arrays]:
        q, d_q, out, *statistics = blocks

        def key_block(carry: Arrays, block: Array, place: Place) -> Arrays:
            scores = Scores(grid, place, q, keys[block])
            weights = weights_from(scores.values, *statistics)
            d_scores = options.scale * (grid.pairs(d_q, keys[block]) + grid.pairs(q, d_keys[block]))
            d_scores = scores.biased(
                scores.through_cap(d_scores), tangents.get("bias"), tangents.get("slopes")
            )
            d_scores = scores.through_mod(d_scores)
            for name in filter(tangents.__contains__, TABLES):
                d_scores += scores.moved_by(name, tangents[name])
            moved = weights * jnp.where(place.visible, d_scores, 0)
            mixed = grid.sum_over_keys(scores.dropped(moved), values[block])
            mixed += grid.sum_over_keys(scores.dropped(weights), d_values[block])
            return carry[0] + mixed, carry[1] + moved.sum(-1, keepdims=True)

        start: Arrays = (_zeros(q, value.shape[-1]), _zeros(q, 1))
        mixed, d_log_sum_exp = grid.fold_keys(key_block, start, rows)
        return None, ((mixed - d_log_sum_exp * out.astype(jnp.float32)).astype(query.dtype), d_log_sum_exp)

    blocks = (*map(grid.split_queries, (query, d_query, saved.output)), *_split_statistics(grid, saved))
    _, (d_output, d_residual) = grid.scan_queries(query_block, None, blocks)
    return grid.join_queries(d_output), grid.join_queries(d_residual)[..., 0]


def gradients(
    saved: Saved,
    d_output: Array,
    d_residual: Array | None,
    results: Mapping[str, jax.ShapeDtypeStruct],
    *,
    options: Options,
) -> Named:
    """Any of the gradients of the query, key, value, bias, slopes and tables, in one walk."""
    wanted = {primal(name): x for name, x in results.items()}
    query, key, value, extras = saved[:4]
    grid = Grid(query, key, extras, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)
    delta = (saved.output.astype(jnp.float32) * d_output.astype(jnp.float32)).sum(-1)
    if d_residual is not None:
        delta -= d_residual

    def query_block(sums: Named, rows: Array, blocks: Arrays) -> tuple[Named, Arrays]:
        q, d_out, row_delta, *statistics = blocks

        def key_block(sums: Named, block: Array, place: Place) -> Named:
            scores = Scores(grid, place, q, keys[block])
            weights = weights_from(scores.values, *statistics)
            d_modified = weights * (scores.dropped(grid.pairs(d_out, values[block])) - row_delta)
            d_scores = scores.through_mod(d_modified)
            d_products = scores.through_cap(d_scores)
            updates: dict[str, Callable[[Array], Array]] = {
                "query": lambda x: x + grid.sum_over_keys(d_products, keys[block]),
                "key": lambda x: x.at[block].add(grid.sum_over_queries(d_products, q)),
                "value": lambda x: x.at[block].add(grid.sum_over_queries(scores.dropped(weights), d_out)),
                "bias": lambda x: grid.add_cells(x, d_scores, rows, place.columns),
                "slopes": lambda x: grid.add_cells(x, d_scores * scores.alibi(), rows, place.columns),
                **{
                    name: functools.partial(scores.table_gradient, name, d_values=d_modified)
                    for name in TABLES
                },
            }
            return {name: updates[name](total) for name, total in sums.items()}

        if "query" not in wanted:
            return grid.fold_keys(key_block, sums, rows), ()
        sums = grid.fold_keys(key_block, {**sums, "query": _zeros(q)}, rows)
        d_q = sums.pop("query")
        return sums, ((d_q * options.scale).astype(query.dtype),)

    slopes = None if extras.slopes is None else extras.slopes[..., None, None]
    summed = {"key": keys, "value": values, "bias": wanted.get("bias"), "slopes": slopes}
    summed |= {name: wanted.get(name) for name in TABLES}
    start = {name: _zeros(x) for name, x in summed.items() if name in wanted and x is not None}
    blocks = (*map(grid.split_queries, (query, d_output, delta[..., None])), *_split_statistics(grid, saved))
    sums, d_queries = grid.scan_queries(query_block, start, blocks)
    finish = {
        "query": lambda: grid.join_queries(*d_queries),
        "key": lambda: grid.join_keys(sums["key"] * options.scale).astype(key.dtype),
        "value": lambda: grid.join_keys(sums["value"]).astype(value.dtype),
        "slopes": lambda: sums["slopes"][..., 0, 0],
    }
    return {
        f"d_{name}": finish[name]() if name in finish else sums[name].astype(x.dtype)
        for name, x in wanted.items()
    }
