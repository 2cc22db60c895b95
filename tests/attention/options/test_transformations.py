"""With every option at once, JAX's transformations give what they give for the dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention import philox

pytestmark = pytest.mark.usefixtures("strict_promotion")

QUERIES, KEYS, HEADS, REAL_QUERIES, REAL_KEYS, OFFSET = 19, 27, 4, 16, 22, 5
RNG, RATE, SOFTCAP, WINDOW = jax.random.key(1), 0.2, 3.0, 14
MASK = np.random.default_rng(0).random((HEADS, 1, KEYS)) < 0.8
SEGMENTS = np.arange(QUERIES) // 9, np.arange(KEYS) // 14
SHAPES = {
    "query": (QUERIES, HEADS, 8),
    "key": (KEYS, 2, 8),
    "value": (KEYS, 2, 8),
    "bias": (1, QUERIES, KEYS),
    "alibi_slopes": (HEADS,),
    "sinks": (HEADS,),
}


def ours(x, implementation=None):
    output, residual = jax_fmha.attention(
        **x,
        mask=MASK,
        is_causal=True,
        query_seq_lengths=REAL_QUERIES,
        key_value_seq_lengths=REAL_KEYS,
        local_window_size=WINDOW,
        query_offset=OFFSET,
        segment_ids=SEGMENTS,
        softcap=SOFTCAP,
        dropout_rate=RATE,
        dropout_rng=RNG,
        precision="highest",
        return_residual=True,
        implementation=implementation,
    )
    return output, residual[:REAL_QUERIES]


KEPT = philox.kept(RNG, RATE, (), HEADS, range(REAL_QUERIES), REAL_KEYS)


def dense(x):
    rows, columns = slice(REAL_QUERIES), slice(REAL_KEYS)
    key, value = (jnp.repeat(x[name][columns], 2, axis=1) for name in ("key", "value"))
    behind = (np.arange(REAL_QUERIES)[:, None] + OFFSET - np.arange(REAL_KEYS))[None]
    scores = jnp.einsum("tnh,snh->nts", x["query"][rows], key, precision="highest") * 8**-0.5
    scores = SOFTCAP * jnp.tanh(scores / SOFTCAP) + x["bias"][:, rows, columns]
    scores -= x["alibi_slopes"][:, None, None] * np.abs(behind).astype(np.float32)
    visible = MASK[..., columns] & (behind >= 0) & (behind <= WINDOW)
    scores = jnp.where(visible & (SEGMENTS[0][rows, None] == SEGMENTS[1][columns]), scores, -jnp.inf)
    sinks = jnp.broadcast_to(x["sinks"][:, None, None], (HEADS, REAL_QUERIES, 1))
    residual = jax.nn.logsumexp(jnp.concatenate([scores, sinks], -1), -1, keepdims=True)
    weights = jnp.where(KEPT, jnp.exp(scores - residual) / (1 - RATE), 0)
    output = jnp.einsum("nts,snh->tnh", weights, value, precision="highest")
    return jnp.pad(output, [(0, QUERIES - REAL_QUERIES), (0, 0), (0, 0)]), residual[..., 0].T


def arrays(seed, *batch):
    """With NaN past the lengths."""
    rng = np.random.default_rng(seed)
    x = {name: rng.standard_normal((*batch, *shape), np.float32) for name, shape in SHAPES.items()}
    x["alibi_slopes"] *= 0.1
    x["query"][..., REAL_QUERIES:, :, :] = x["bias"][..., REAL_QUERIES:, :] = np.nan
    x["key"][..., REAL_KEYS:, :, :] = x["value"][..., REAL_KEYS:, :, :] = x["bias"][..., REAL_KEYS:] = np.nan
    return x


def loss(f):
    return lambda x: sum(jnp.sin(result).sum() for result in jax.tree.leaves(f(x)))


def gradient(f):
    return jax.grad(loss(f))


def tangent(f, directions):
    return lambda x: jax.jvp(f, (x,), (directions,))[1]


def mapped(f, name):
    """Over one of the arrays. The examples share the others."""
    return lambda x: jax.vmap(lambda one: f(x | {name: one}))(arrays(2, 3)[name])


def only(f, name):
    return lambda x: jax.grad(loss(lambda one: f(x | {name: one})))(x[name])


TRANSFORMATIONS = {
    "jvp": lambda f: tangent(f, arrays(1)),
    "vmap-of-grad": lambda f: mapped(gradient(f), "query"),
    "grad-of-vmap": lambda f: gradient(mapped(f, "query")),
    "vmap-over-bias": lambda f: mapped(f, "bias"),
    "grad-of-vmap-over-sinks": lambda f: gradient(
        lambda x: jax.vmap(lambda s: f(x | {"sinks": x["sinks"] + s}))(np.float32([0, 1]))
    ),
    "grad-of-sinks-alone": lambda f: only(f, "sinks"),
    "grad-of-bias-under-checkpoint": lambda f: only(jax.checkpoint(f), "bias"),
    "gradient-penalty": lambda f: gradient(gradient(f)),
    "grad-of-batched-jvp": lambda f: gradient(lambda x: jax.vmap(lambda d: tangent(f, d)(x))(arrays(1, 2))),
}


def assert_like_dense(name, attend):
    got, want = (jax.tree.leaves(jax.jit(TRANSFORMATIONS[name](f))(arrays(0))) for f in (attend, dense))
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.linalg.norm(np.asarray(a) - np.asarray(b)) <= 1e-4 * np.linalg.norm(b)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow_except("vmap-over-bias", "grad-of-batched-jvp")
def test_matches_dense_formula(name):
    assert_like_dense(name, ours)


@pytest.mark.parametrize("name", ["vmap-of-grad", "grad-of-vmap", "vmap-over-bias"])
@pytest.mark.slow
def test_shared_arrays_on_the_standin(name, standin):
    with standin.as_gpu():
        assert_like_dense(name, functools.partial(ours, implementation="cuda:fma"))


@pytest.mark.parametrize("shared", [None, "bias", "sinks"])
@pytest.mark.slow
def test_vmap_of_grad_over_heads(shared):
    def one_head(x):
        rows = {name: x[name][:, None] for name in ("query", "key", "value")}
        return jax_fmha.attention(**rows, bias=x["bias"], sinks=x["sinks"][None], precision="highest")

    rng = np.random.default_rng(0)
    shapes = {"query": (5, 4), "key": (7, 4), "value": (7, 4), "bias": (5, 7), "sinks": ()}
    x = {name: rng.standard_normal((3, *shape), np.float32) for name, shape in shapes.items()}
    if shared:
        x[shared][:] = x[shared][0]
    axes = {name: None if name == shared else 0 for name in x}
    got = jax.jit(jax.vmap(gradient(one_head), (axes,)))(
        {name: a[0] if name == shared else a for name, a in x.items()}
    )
    want = jax.jit(lambda x: jax.lax.map(gradient(one_head), x))(x)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), got, want)


def test_jacobian_in_float16():
    rng = np.random.default_rng(0)
    query, key, value = rng.standard_normal((3, 2, 4, 16, 32)).astype(np.float16)
    mask = rng.random((2, 1, 4, 4)) < 0.7
    mask[..., 0] = True

    def jacobian(f, dtype):
        def some_of_the_output(q):
            return f(q, key.astype(dtype), value.astype(dtype), mask=mask)[:, :, 3, :2]

        return np.asarray(jax.jit(jax.jacobian(some_of_the_output))(query.astype(dtype)), np.float64)

    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        want = jacobian(jax.nn.dot_product_attention, np.float32)
    assert np.linalg.norm(jacobian(jax_fmha.attention, np.float16) - want) < 2e-3 * np.linalg.norm(want)


@pytest.mark.slow
def test_padding_does_not_reach_a_traced_scale():
    x = arrays(0)
    scaled = jax.jit(jax.grad(loss(lambda scale: ours(x | {"scale": scale}))))(8**-0.5)
    query = np.nan_to_num(x["query"]) * 8**0.5
    want = jax.jit(jax.grad(loss(lambda scale: dense(x | {"query": query * scale}))))(8**-0.5)
    np.testing.assert_allclose(scaled, want, rtol=1e-4)
