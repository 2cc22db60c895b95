"""Attention and its gradients by the dense formula, in NumPy. It shares no code with the product."""

import numpy as np

from tests.support.attention import functions, philox


def to_tf32(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2048) / 2048, exponent)


def _per_example(x):
    return np.asarray(x, np.int64)[..., None, None, None]


def _inside(lengths, size):
    """[..., 1, size, 1]."""
    return np.arange(size)[:, None] < _per_example(size if lengths is None else lengths)


def unbroadcast(x, shape):
    sizes = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(sizes) if size == 1)).reshape(shape)


def with_biases_apart(named, name="bias"):
    """A tuple under that name becomes `name`, `name1` and so on."""
    if not isinstance(named.get(name), tuple):
        return named
    return named | {f"{name}{i or ''}": x for i, x in enumerate(named[name])}


def _visible(distances, mask, is_causal, window, segment_ids):
    visible = np.True_ if mask is None else np.asarray(mask)
    if is_causal:
        visible = visible & (distances <= 0)
    if window is not None:
        left, right = np.broadcast_to(window, 2)
        visible = visible & (distances >= -left) & (distances <= right)
    if segment_ids is not None:
        rows, columns = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        rows, columns = rows[..., None, :, None], columns[..., None, None, :]
        visible = visible & (rows == columns) & (rows >= 0) & (columns >= 0)
    return visible


def dense_attention(
    query,
    key,
    value,
    d_output,
    d_residual,
    *,
    dtype,
    tf32=False,
    wide_softmax=False,
    wide_gradients=False,
    scale=None,
    is_causal=False,
    bias=None,
    mask=None,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    query_offset=0,
    segment_ids=None,
    softcap=None,
    alibi_slopes=None,
    sinks=None,
    dropout_rate=0.0,
    dropout_rng=None,
    broadcast_dropout=False,
    score_mod=None,
    mask_mod=None,
    return_max_score=False,
    first_row=0,
    with_terms=False,
    tangents=None,
    **tables,
):
    """Rounds every intermediate array to `dtype`: float64 gives the reference, and the inputs' dtype gives
    the plain formula, whose error is the yardstick. `tf32` also rounds the operands of products to TF32.
    `wide_softmax` keeps the scores and the softmax in float32, as `jax.nn` does, and `wide_gradients` their
    gradients too, as it does on a CPU.
    `first_row` says, for dropout, where the queries lie in a longer array. `with_terms` also returns what
    each option's gradient is the sum of. With `tangents` of some arguments, by name, it returns only those of
    the output and the residual. The rest is as in `attention`, with the functions and `tables` of
    functions.py."""
    working = np.float64 if dtype == np.float64 else np.float32

    def rounded(x, like=None):
        """A bias and its gradient may be wider than the inputs, and then stay so."""
        wider = like is not None and like.dtype.itemsize > np.dtype(dtype).itemsize
        return x if wider else x.astype(dtype).astype(working)

    def inner(x, like=None):
        return x if wide_softmax else rounded(x, like)

    def by_head(x):
        return np.swapaxes(x.astype(working), -2, -3)

    def transposed(x):
        return np.swapaxes(x, -1, -2)

    def product(a, b):
        return to_tf32(a) @ to_tf32(b) if tf32 else a @ b

    *batch, queries, heads, head_dim = query.shape
    keys, group = key.shape[-3], heads // key.shape[-2]
    real_queries, real_keys = _inside(query_seq_lengths, queries), _inside(key_value_seq_lengths, keys)
    q, d_o, d_r = (np.where(real_queries, by_head(x), 0) for x in (query, d_output, d_residual[..., None]))
    k, v = (np.where(real_keys, np.repeat(by_head(x), group, axis=-3), 0) for x in (key, value))
    given_scale, scale = scale, working(head_dim**-0.5 if scale is None else scale)
    positions = np.arange(queries)[:, None] + _per_example(query_offset).clip(-(2**29), 2**29)
    distances = np.arange(keys) - positions

    products = inner(product(q, transposed(k)))
    scores = inner(products * scale)
    if softcap is not None:
        tanh = inner(np.tanh(scores / working(softcap)))
        scores = inner(tanh * working(softcap))
    if alibi_slopes is not None:
        alibi = -np.abs(distances).astype(working)
        scores = inner(scores + alibi_slopes.astype(working)[..., None, None] * alibi, alibi_slopes)
    biases = {} if bias is None else with_biases_apart({"bias": bias})
    if biases:
        widest = max(biases.values(), key=lambda x: x.dtype.itemsize)
        scores = inner(scores + sum(x.astype(working) for x in biases.values()), widest)
    visible = _visible(distances, mask, is_causal, local_window_size, segment_ids)
    visible = visible & real_queries & transposed(real_keys)
    if mask_mod is not None:
        visible = visible & functions.on_all_cells(mask_mod, tables, positions, scores.shape)
    if score_mod is not None:
        # A hidden cell takes the place of one where any function here is defined.
        safe = np.where(visible, positions, keys), scores.shape, np.where(visible, scores, 0)
        scores, through_mod = functions.on_all_cells(score_mod, tables, *safe)
        scores = np.where(np.abs(scores) < 1e4, inner(scores), scores).astype(working)
    scores = np.where(visible, scores, -np.inf)
    sink = working(-np.inf) if sinks is None else sinks.astype(working)[..., None, None]
    sink = np.where(real_queries, sink, -np.inf)

    top = np.maximum(scores.max(-1, keepdims=True, initial=-np.inf), sink)
    empty = top == -np.inf
    weights, sink_weight = (np.exp(x - np.where(empty, 0, top)) for x in (scores, sink))
    total = np.where(empty, 1, weights.sum(-1, keepdims=True) + sink_weight)
    weights, sink_weight = inner(weights / total), inner(sink_weight / total)

    kept_weights, d_weights = rounded(weights), rounded(product(d_o, transposed(v)))
    if dropout_rate:
        patterns = ((), 1) if broadcast_dropout else (batch, heads)
        kept = philox.kept(dropout_rng, dropout_rate, *patterns, first_row + np.arange(queries), keys)
        factors = kept * working(0 if dropout_rate == 1 else 1 / (1 - dropout_rate))
        kept_weights, d_weights = rounded(weights * factors), rounded(d_weights * factors)
    if tangents is not None:
        d_q = np.where(real_queries, by_head(tangents.get("query", np.zeros_like(query))), 0)
        d_k, d_v = (
            np.where(real_keys, np.repeat(by_head(tangents.get(name, np.zeros_like(x))), group, axis=-3), 0)
            for name, x in (("key", key), ("value", value))
        )
        moved = inner(product(d_q, transposed(k)) + product(q, transposed(d_k)))
        moved = inner(moved * scale + products * working(tangents.get("scale", 0)))
        if softcap is not None:
            moved = inner(moved * (1 - tanh * tanh))
        if "alibi_slopes" in tangents:
            moved = inner(moved + tangents["alibi_slopes"].astype(working)[..., None, None] * alibi)
        if "bias" in tangents:
            d_biases = with_biases_apart({"bias": tangents["bias"]}).values()
            moved = inner(moved + sum(x.astype(working) for x in d_biases), widest)
        moved = np.where(visible, moved, 0)
        if score_mod is not None:
            moved = inner(through_mod(moved)[0].astype(working))
        mean = (weights * moved).sum(-1, keepdims=True)
        moved = rounded(weights * (moved - mean) * (factors if dropout_rate else 1))
        output = rounded(product(moved, v) + product(kept_weights, d_v))
        return {"output": by_head(output), "residual": by_head(mean)[..., 0]}
    delta = (weights * d_weights).sum(-1, keepdims=True) - d_r
    d_scores = inner(weights * (d_weights - delta))
    d_modified, d_tables = d_scores, {}
    if score_mod is not None:
        d_scores, d_tables = through_mod(d_modified)
        d_scores = inner(d_scores.astype(working))
    d_uncapped = d_scores if softcap is None else inner(d_scores * (1 - tanh * tanh))
    d_products = d_uncapped * scale if wide_gradients else rounded(d_uncapped * scale)

    def over_group(x):
        return x.reshape(*batch, heads // group, group, *x.shape[-2:]).sum(-3)

    results = {
        "output": by_head(rounded(product(kept_weights, v))),
        "residual": by_head(top + np.log(total))[..., 0],
        "d_query": by_head(rounded(product(d_products, k))),
        "d_key": by_head(rounded(over_group(product(transposed(d_products), q)))),
        "d_value": by_head(rounded(over_group(product(transposed(kept_weights), d_o)))),
    }
    if return_max_score:
        results["max_score"] = scores.max((-2, -1), initial=-np.inf)
    terms = {}

    def add_gradient(name, option, summands, more_axes=(1, 1)):
        total = unbroadcast(summands, (*option.shape, *more_axes))
        results[name], terms[name] = rounded(total.reshape(option.shape), option), (summands, total.shape)

    if isinstance(given_scale, np.ndarray):
        add_gradient("d_scale", given_scale, d_uncapped * np.where(visible, products, 0))
    for name, x in biases.items():
        add_gradient(f"d_{name}", x, d_scores, more_axes=())
    if alibi_slopes is not None:
        add_gradient("d_alibi_slopes", alibi_slopes, d_scores * alibi)
    if sinks is not None:
        add_gradient("d_sinks", sinks, rounded(-sink_weight * delta))
    for name, gradient in d_tables.items():
        results[f"d_{name}"] = (
            gradient if dtype == np.float64 else gradient.astype(tables[name].dtype).astype(working)
        )
    if score_mod is not None:
        terms["tables"] = d_modified, lambda x: {f"d_{name}": y for name, y in through_mod(x)[1].items()}
    return (results, terms) if with_terms else results
