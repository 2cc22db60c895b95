"""The rounding of Q and K under precision="8bit", in plain JAX; docs/internals/8-bit-attention.md has it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import jax_fmha

SAMPLES, ROTATED = 128, 32
BOUND = 0.03  # On the error of a head's output, in norm.

# Naming the family also takes the sizes that gain nothing.
on_hopper = functools.partial(jax_fmha.attention, precision="8bit", implementation="cuda:sm90")


def _moments(x):
    """Of [batch, row, key head, group, column]."""
    index = np.arange(SAMPLES)
    sample = jnp.moveaxis(x, 3, 2)[:, index * x.shape[1] // SAMPLES, index % x.shape[3]][:, :, :, None]
    logarithms = jnp.log2(jnp.square(sample).sum(-1, keepdims=True))
    among = {"axis": 1, "keepdims": True, "where": logarithms <= logarithms.mean(1, keepdims=True) + 4}
    variance = sample.var(**among)
    return sample.mean(**among), variance / variance.mean(-1, keepdims=True) + 2.0**-12


def _rotated(x):
    x = jnp.pad(x, [(0, 0)] * 4 + [(0, -x.shape[-1] % ROTATED)])
    return x @ np.kron(np.eye(x.shape[-1] // ROTATED), scipy.linalg.hadamard(ROTATED))


def _bfloat16(x, upward=False):
    return ((x.view(jnp.uint32) + 0xFFFF * upward) >> 16 << 16).view(jnp.float32)


def _rounded_queries(x, mean):
    norm = functools.partial(jnp.linalg.norm, axis=-1, keepdims=True)
    bound = (norm(x) + norm(mean)) * 127 * x.shape[-1] ** 0.5 / (2**22 * 0.99)
    inverse = _bfloat16(1 / jnp.maximum(jnp.abs(x).max(-1, keepdims=True) / 127, bound))
    return jnp.rint(x * inverse) / inverse


def _rounded_keys(x):
    keys, block = np.arange(x.shape[1]), 128 if x.shape[-1] <= 128 else 64
    sharers = keys // block * 4 + keys % 8 // 2
    own = jnp.abs(x).max(-1, keepdims=True).swapaxes(0, 1)
    largest = jax.ops.segment_max(own, sharers, sharers.max() + 1)[sharers].swapaxes(0, 1)
    scale = _bfloat16(largest / 127, upward=True)
    return jnp.rint(x / scale) * scale


@jax.jit
@jax.default_matmul_precision("highest")
def rounded(query, key):
    """Float32 arrays, with two more columns, whose dot products are those that the kernels get."""
    batch, _, heads, dim = key.shape
    query, key = (x.astype(jnp.float32).reshape(batch, x.shape[1], heads, -1, dim) for x in (query, key))
    (query_mean, query_variance), (key_mean, key_variance) = _moments(query), _moments(key)
    balance, key = (key_variance / query_variance) ** 0.25, key - key_mean
    of_query, of_key = ((x * y).sum(-1, keepdims=True) for x, y in ((query, key_mean), (key, query_mean)))
    query, query_mean = (_rotated(x * balance / ROTATED) for x in (query - query_mean, query_mean))
    sides = (
        [_rounded_queries(query, query_mean), of_query, jnp.ones_like(of_query)],
        [_rounded_keys(_rotated(key / balance)), jnp.ones_like(of_key), of_key],
    )
    return [jax.lax.collapse(jnp.concatenate(parts, -1), 2, 4) for parts in sides]


@jax.default_matmul_precision("highest")
def float32_attention(query, key, value, is_causal=False, *, in_int8=False):
    scale = query.shape[-1] ** -0.5
    query, key = rounded(query, key) if in_int8 else (query, key)
    query, key, value = (jnp.asarray(x, jnp.float32) for x in (query, key, value))
    key, value = (x.repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("btnh,bsnh->bnts", query, key) * scale
    visible = jnp.tri(*scores.shape[2:], dtype=bool) if is_causal else None
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores, where=visible), value)


def hard_operands(kind, queries, keys, dim):
    rng = np.random.default_rng(0)
    query, key, value = (
        rng.standard_normal((1, *x, dim), np.float32) for x in ((queries, 4), (keys, 2), (keys, 2))
    )
    if kind == "outlier-channels":
        query[..., 3::50] /= 100
        key[..., 3::50] *= 100
        query[..., 7] *= 30
        key[..., 7] /= 30
    if kind == "common-parts":
        query += rng.standard_normal((1, 1, 2, dim), np.float32).repeat(2, 2) * 2
        key += rng.standard_normal((1, 1, 2, dim), np.float32) * 30
    return [x.astype(jnp.bfloat16) for x in (query, key, value)]


def errors(found, expected):
    """Each head's, relative and in norm."""
    found, expected = (np.asarray(x, np.float64) for x in (found, expected))
    return np.sqrt(np.square(found - expected).sum((0, 1, 3)) / np.square(expected).sum((0, 1, 3)))
