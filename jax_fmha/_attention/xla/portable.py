"""Attention and its derivatives in plain JAX, block by block, in memory linear in the lengths."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
from jax import Array

from jax_fmha._attention.lse import delta_of, initial_lse, weights_from
from jax_fmha._attention.mods.program import TABLES
from jax_fmha._attention.operands import BIASES, primal
from jax_fmha._attention.options import Options
from jax_fmha._attention.padding import fill_past
from jax_fmha._attention.xla.blocks import Grid, Place, for_each_cell
from jax_fmha._attention.xla.scores import Scores
from jax_fmha._core.sharding import Named

Arrays = tuple[Array, ...]


def attend_rows(
    grid: Grid, rows: Array, q: Array, sink: Array, load: Callable[[Array], Arrays], value_dim: int
) -> Arrays:
    """The online softmax of a block of queries. `load` gives a block of keys and its values, by its number.
    Returns the output with and without dropout's scale, the row's maximum, the log of its sum, and its
    largest score, none of them rounded."""

    def key_block(carry: Arrays, block: Array, place: Place) -> Arrays:
        (row_max, total, output, top), (key, value) = carry, load(block)
        scores = Scores(grid, place, q, key)
        top = jnp.maximum(top, scores.values.max(-1, keepdims=True))
        new_max = jnp.maximum(row_max, top)
        weights, rescale = weights_from(scores.values, new_max), weights_from(row_max, new_max)
        total = total * rescale + weights.sum(-1, keepdims=True)
        return new_max, total, output * rescale + grid.sum_over_keys(scores.dropped(weights), value), top

    lowest = jnp.full_like(sink, -jnp.inf)
    start: Arrays = (sink, weights_from(sink, sink), grid.zeros(q, value_dim), lowest)
    row_max, total, output, top = grid.fold_keys(key_block, start, rows)
    top = jnp.where(jnp.isnan(total) & (top != jnp.inf), total, top)  # On a CPU, `max` may skip NaN.
    total = jnp.where(total == 0, 1, total)
    if "value_scale" in grid.arrays:
        output *= grid.for_each_head(grid.arrays["value_scale"])
    return output * grid.options.kept_scale / total, output / total, row_max, jnp.log(total), top


def forward(arrays: Named, options: Options) -> Named:
    query, key, value, grid = arrays["query"], arrays["key"], arrays["value"], Grid(arrays, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)

    def query_block(_: None, rows: Array, blocks: Arrays) -> tuple[None, Arrays]:
        q, sink = blocks
        found = attend_rows(grid, rows, q, sink, lambda block: (keys[block], values[block]), value.shape[-1])
        return None, (*(x.astype(query.dtype) for x in found[:2]), *found[2:])

    blocks = tuple(map(grid.split_queries, (query, initial_lse(query.shape[:-1], arrays)[..., None])))
    output, unscaled, row_max, log_total, top = map(
        grid.join_queries, grid.scan_queries(query_block, None, blocks)[1]
    )
    row_max, log_total = fill_past(arrays.get("query_lengths"), row_max[..., 0], -jnp.inf), log_total[..., 0]
    lse = row_max + log_total
    lse_lo = jnp.where(row_max == -jnp.inf, 0, (row_max - lse) + log_total)
    return {
        "output": output,
        "unscaled_output": unscaled,
        "lse": lse,
        "lse_lo": lse_lo,
        "max_score": top[..., 0],
    }


def _split_lse(grid: Grid) -> list[Array]:
    return [grid.split_queries(grid.arrays[name][..., None]) for name in ("lse", "lse_lo")]


def tangent(arrays: Named, options: Options) -> Named:
    """The tangents of the output and the LSE, from any of the query, key, value, scale, biases, slopes,
    tables and shift. Neither is rounded, for in a ring the hops' shares may cancel."""
    query, key, value, grid = arrays["query"], arrays["key"], arrays["value"], Grid(arrays, options)
    tangents = {primal(name): x for name, x in arrays.items() if name != primal(name)}
    d_query, d_key, d_value = (
        tangents.get(name, jnp.zeros_like(arrays[name])) for name in ("query", "key", "value")
    )
    keys, values, d_keys, d_values = map(grid.split_keys, (key, value, d_key, d_value))
    d_shift = tangents.get("shift", jnp.zeros_like(arrays["lse"]))

    def query_block(_: None, rows: Array, blocks: Arrays) -> tuple[None, Arrays]:
        q, d_q, out, row_shift, *lse = blocks

        def key_block(carry: Arrays, block: Array, place: Place) -> Arrays:
            scores = Scores(grid, place, q, keys[block])
            weights = weights_from(scores.values, *lse)
            d_scores = grid.scale * (grid.pairs(d_q, keys[block]) + grid.pairs(q, d_keys[block]))
            if "scale" in tangents:
                d_scores += for_each_cell(tangents["scale"]) * scores.qk
            d_scores = scores.biased(scores.through_cap(d_scores), tangents)
            d_scores = scores.through_mod(d_scores) + row_shift
            for name in filter(tangents.__contains__, TABLES):
                d_scores += scores.moved_by(name, tangents[name])
            moved = weights * jnp.where(place.visible, d_scores, 0)
            mixed = grid.sum_over_keys(scores.dropped(moved), values[block])
            mixed += grid.sum_over_keys(scores.dropped(weights), d_values[block])
            return carry[0] + mixed, carry[1] + moved.sum(-1, keepdims=True)

        start: Arrays = (grid.zeros(q, value.shape[-1]), grid.zeros(q, 1))
        mixed, d_lse = grid.fold_keys(key_block, start, rows)
        d_out = (mixed - d_lse * out.astype(mixed.dtype)) * options.kept_scale
        return None, (d_out, d_lse)

    query_side = query, d_query, arrays["output"], d_shift[..., None]
    blocks = (*map(grid.split_queries, query_side), *_split_lse(grid))
    d_output, d_lse = map(grid.join_queries, grid.scan_queries(query_block, None, blocks)[1])
    return {"d_output": d_output, "d_lse": d_lse[..., 0]}


def gradients(arrays: Named, results: Mapping[str, jax.ShapeDtypeStruct], options: Options) -> Named:
    """Any of the gradients of the query, key, value, biases, slopes and tables, and the shift pass's sums."""
    wanted = {primal(name): x for name, x in results.items()}
    query, key, value, grid = arrays["query"], arrays["key"], arrays["value"], Grid(arrays, options)
    keys, values = grid.split_keys(key), grid.split_keys(value)
    delta = delta_of(arrays, options)
    row_sums = [name for name in ("shift", "row_scale", "mean_by_scale") if name in wanted]

    def query_block(sums: Named, rows: Array, blocks: Arrays) -> tuple[Named, Named]:
        q, d_out, row_delta, *lse = blocks

        def key_block(sums: Named, block: Array, place: Place) -> Named:
            scores = Scores(grid, place, q, keys[block])
            weights = weights_from(scores.values, *lse)
            d_weights = scores.dropped(grid.pairs(d_out, values[block])) * options.kept_scale
            d_modified = weights * (d_weights - row_delta)
            d_scores = scores.through_mod(d_modified)
            d_qk = scores.through_cap(d_scores)
            updates: dict[str, Callable[[Array], Array]] = {
                "query": lambda x: x + grid.cancelling_sum_over_keys(d_qk, keys[block]),
                "shift": lambda x: x + d_modified.sum(-1, keepdims=True),
                "row_scale": lambda x: x + (d_modified * scores.by_scale()).sum(-1, keepdims=True),
                "mean_by_scale": lambda x: x + (weights * scores.by_scale()).sum(-1, keepdims=True),
                "key": lambda x: x.at[block].add(grid.sum_over_queries(d_qk, q)),
                "value": lambda x: x.at[block].add(grid.sum_over_queries(scores.dropped(weights), d_out)),
                **dict.fromkeys(BIASES, lambda x: grid.add_cells(x, d_scores, rows, place.columns)),
                "slopes": lambda x: grid.add_cells(x, d_scores * scores.alibi(), rows, place.columns),
                **{
                    name: functools.partial(scores.table_gradient, name, d_values=d_modified)
                    for name in TABLES
                },
            }
            return {name: updates[name](total) for name, total in sums.items()}

        own = {name: grid.zeros(q, 1) for name in row_sums} | (
            {"query": grid.zeros(q)} if "query" in wanted else {}
        )
        sums = grid.fold_keys(key_block, sums | own, rows)
        own = {name: sums.pop(name) for name in own}
        if "query" in own:
            own["query"] = (own["query"] * grid.scale).astype(query.dtype)
        return sums, own

    slopes = arrays["slopes"][..., None, None] if "slopes" in arrays else None
    summed: dict[str, Array | jax.ShapeDtypeStruct | None] = {"key": keys, "value": values, "slopes": slopes}
    summed |= {name: wanted.get(name) for name in (*BIASES, *TABLES)}
    start = {name: grid.zeros(x) for name, x in summed.items() if name in wanted and x is not None}
    blocks = (*map(grid.split_queries, (query, arrays["d_output"], delta[..., None])), *_split_lse(grid))
    sums, of_rows = grid.scan_queries(query_block, start, blocks)
    sums |= {name: grid.join_queries(of_rows[name])[..., 0] for name in row_sums}
    scale = arrays["scale"][..., None, None, None] if "scale" in arrays else options.scale
    finish = {
        "query": lambda: grid.join_queries(of_rows["query"]),
        "key": lambda: (grid.join_keys(sums["key"]) * scale).astype(key.dtype),
        "value": lambda: grid.join_keys(sums["value"] * options.kept_scale).astype(value.dtype),
        "slopes": lambda: sums["slopes"][..., 0, 0],
    }
    return {
        name: finish[primal(name)]() if primal(name) in finish else sums[primal(name)] for name in results
    }
