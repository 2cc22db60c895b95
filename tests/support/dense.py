"""Attention and its gradients by the dense formula, in NumPy. It shares no code with the product."""

import numpy as np


def _to_tf32(x):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.round(fraction * 2048) / 2048, exponent)


def dense_attention(query, key, value, d_output, d_residual, *, scale, is_causal, dtype, tf32=False):
    """Rounds every intermediate array to `dtype`: float64 gives the reference, and the inputs' dtype gives
    the plain formula, whose error is the yardstick. `tf32` also rounds the operands of products to TF32."""
    working = np.float64 if dtype == np.float64 else np.float32

    def rounded(x):
        return x.astype(dtype).astype(working)

    def by_head(x):
        return np.swapaxes(x.astype(working), -2, -3)

    def transposed(x):
        return np.swapaxes(x, -1, -2)

    def product(a, b):
        return _to_tf32(a) @ _to_tf32(b) if tf32 else a @ b

    group = query.shape[-2] // key.shape[-2]
    q, d_o = by_head(query), by_head(d_output)
    k, v = (np.repeat(by_head(x), group, axis=-3) for x in (key, value))
    scale = working(scale)

    scores = rounded(rounded(product(q, transposed(k))) * scale)
    if is_causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    weights = rounded(weights / total)

    d_weights = rounded(product(d_o, transposed(v)))
    delta = (weights * d_weights).sum(-1, keepdims=True) - by_head(d_residual[..., None])
    d_scores = rounded(rounded(weights * (d_weights - delta)) * scale)

    def over_group(x):
        return x.reshape(*x.shape[:-3], -1, group, *x.shape[-2:]).sum(-3)

    return {
        "output": by_head(rounded(product(weights, v))),
        "residual": by_head(top + np.log(total))[..., 0],
        "d_query": by_head(rounded(product(d_scores, k))),
        "d_key": by_head(rounded(over_group(product(transposed(d_scores), q)))),
        "d_value": by_head(rounded(over_group(product(transposed(weights), d_o)))),
    }
