"""Under JAX's transformations, `attention` does what the dense formula does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha


def ours(query, key, value):
    return jax_fmha.attention(query, key, value, is_causal=True, return_residual=True)


def dense(query, key, value):
    query, key, value = (x.astype(jnp.float32) for x in (query, key, value))
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], axis=-2) for x in (key, value))
    scores = jnp.einsum("...tnh,...snh->...tns", query, key, precision="highest") * query.shape[-1] ** -0.5
    visible = jnp.tri(query.shape[-3], key.shape[-3], dtype=bool)[:, None]
    scores = jnp.where(jnp.broadcast_to(visible, scores.shape), scores, -jnp.inf)
    output = jnp.einsum("...tns,...snh->...tnh", jax.nn.softmax(scores), value, precision="highest")
    return output.astype(jnp.float16), jax.nn.logsumexp(scores, axis=-1)


def loss(f):
    return lambda *x: sum(jnp.sin(result.astype(jnp.float32)).sum() for result in f(*x))


def gradient(f):
    return jax.grad(loss(f), (0, 1, 2))


def scanned(f):
    return lambda q, k, v: jax.lax.scan(lambda x, _: f(x, k, v), q, length=2)


TRANSFORMATIONS = {
    "eager": lambda f, *x: f(*x),
    "no-jit": lambda f, *x: jax.disable_jit()(f)(*x),
    "eager-grad": lambda f, *x: gradient(f)(*x),
    "grad-of-value-alone": lambda f, *x: jax.jit(jax.grad(loss(f), 2))(*x),
    "grad-of-residual-alone": lambda f, *x: jax.jit(jax.grad(lambda *y: f(*y)[1].sum(), (0, 1)))(*x),
    "jvp": lambda f, *x: jax.jit(lambda *y: jax.jvp(f, y, tuple(z[::-1] for z in y)))(*x),
    "linearize": lambda f, *x: jax.linearize(f, *x)[1](*(z[::-1] for z in x)),
    "vmap-of-grad": lambda f, *x: jax.jit(jax.vmap(gradient(f)))(*x),
    "grad-of-vmap": lambda f, *x: jax.jit(gradient(jax.vmap(f, in_axes=0, out_axes=1)))(*x),
    "vmap-with-shared-keys": lambda f, q, k, v: jax.jit(gradient(jax.vmap(f, (1, None, None))))(
        q.swapaxes(0, 1), k[0], v[0]
    ),
    "jacrev": lambda f, q, k, v: jax.jit(jax.jacrev(lambda x: f(x, k, v)[0][0, -1, 0, :3]))(q),
    "checkpoint": lambda f, *x: jax.jit(gradient(jax.checkpoint(f)))(*x),
    "scan": lambda f, *x: jax.jit(gradient(scanned(f)))(*x),
    "grad-of-grad": lambda f, *x: jax.jit(gradient(gradient(f)))(*x),
    "no-jit-grad-of-grad": lambda f, *x: jax.disable_jit(f is ours)(gradient(gradient(f)))(*x),
    "jvp-of-grad": lambda f, *x: jax.jit(lambda *y: jax.jvp(gradient(f), y, tuple(z[::-1] for z in y)))(*x),
    "grad-of-jvp": lambda f, *x: jax.jit(gradient(lambda *y: jax.jvp(f, y, tuple(z[::-1] for z in y))[1]))(
        *x
    ),
}


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_matches_dense_formula(name):
    rng = np.random.default_rng(0)
    shapes = [(3, 37, 4, 64), (3, 45, 2, 64), (3, 45, 2, 64)]
    operands = [jnp.asarray(rng.standard_normal(shape), jnp.float16) for shape in shapes]
    got, want = (jax.tree.leaves(TRANSFORMATIONS[name](f, *operands)) for f in (ours, dense))
    for a, b in zip(got, want, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= 4e-3 * np.linalg.norm(b)
