"""Under JAX's transformations, `attention` does what the dense formula does, with no needless kernel call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")


def dense(query, key, value):
    query, key, value = (x.astype(jnp.float32) for x in (query, key, value))
    key, value = (jnp.repeat(x, query.shape[-2] // x.shape[-2], axis=-2) for x in (key, value))
    scores = jnp.einsum("...tnh,...snh->...tns", query, key, precision="highest") * query.shape[-1] ** -0.5
    visible = np.tri(query.shape[-3], key.shape[-3], dtype=bool)[:, None]
    scores = jnp.where(np.broadcast_to(visible, scores.shape), scores, -jnp.inf)
    output = jnp.einsum("...tns,...snh->...tnh", jax.nn.softmax(scores), value, precision="highest")
    return output.astype(jnp.float16), jax.nn.logsumexp(scores, axis=-1)


def loss(f):
    return lambda *x: sum(jnp.sin(result.astype(jnp.float32)).sum() for result in f(*x))


def gradient(f):
    return jax.grad(loss(f), (0, 1, 2))


def tangent(f):
    return lambda *x: jax.jvp(f, x, tuple(y[::-1] for y in x))[1]


def scanned(f):
    return lambda q, k, v: jax.lax.scan(lambda x, _: f(x, k, v), q, length=2)


def mapped(f, *shared):
    """Over the first axis, of which the operands at the positions `shared` have only their first item."""
    axes = tuple(None if i in shared else 0 for i in range(3))
    return lambda *x: jax.vmap(f, axes)(*(y[0] if i in shared else y for i, y in enumerate(x)))


def every_pair(f):
    """Each query with each key, and one value for all, which is shared between two dims that are real."""
    return lambda q, k, v: jax.vmap(jax.vmap(f, (None, 0, None)), (0, None, None))(
        jnp.stack([q, -q]), jnp.stack([k, v]), v
    )


def head_by_head(f, *shared):
    """As Equinox does: a function of one head of one example, mapped over the heads and then the batch."""

    def one_head(*x):
        return tuple(result[:, 0] for result in f(*(y[:, None] for y in x)))

    axes = tuple(None if i in shared else 1 for i in range(3))
    return lambda q, *x: jax.vmap(jax.vmap(one_head, axes, 1))(
        *(y[:, :, 0] if i in shared else y[:, :, :2] for i, y in enumerate((q, *x)))
    )


def of_a_few_values(transform, f):
    """For whole Jacobians: three of the query's values in, and three of the output's out."""
    return lambda q, k, v: transform(lambda x: f(q.at[0, -1, 0, :3].set(x), k, v)[0][0, -1, 0, :3])(
        q[0, 0, 0, :3]
    )


# Each with the calls of the forward and of the backward kernel that its program has. A tangent alone
# needs neither.
TRANSFORMATIONS = {
    "grad-of-value-alone": (lambda f: jax.grad(loss(f), 2), 1, 1),
    "grad-of-residual-alone": (lambda f: jax.grad(lambda *x: f(*x)[1].sum(), (0, 1)), 1, 1),
    "jvp": (tangent, 0, 0),
    "linearize": (lambda f: lambda *x: jax.linearize(f, *x)[1](*(y[::-1] for y in x)), 0, 0),
    "vmap-of-grad": (lambda f: mapped(gradient(f)), 1, 1),
    "grad-of-vmap": (lambda f: gradient(jax.vmap(f, out_axes=1)), 1, 1),
    "vmap-of-grad-with-shared-keys": (lambda f: mapped(gradient(f), 1, 2), 1, 1),
    "grad-of-vmap-with-a-shared-query": (lambda f: gradient(mapped(f, 0)), 1, 1),
    "grad-of-nested-vmap": (lambda f: gradient(every_pair(f)), 1, 1),
    "grad-of-vmap-over-heads": (lambda f: gradient(head_by_head(f)), 1, 1),
    "grad-of-vmap-over-query-heads": (lambda f: gradient(head_by_head(f, 1, 2)), 1, 1),
    "jvp-of-vmap": (lambda f: tangent(mapped(f, 2)), 0, 0),
    "jacfwd": (functools.partial(of_a_few_values, jax.jacfwd), 0, 0),
    "jacrev": (functools.partial(of_a_few_values, jax.jacrev), 1, 1),
    "hessian": (functools.partial(of_a_few_values, jax.hessian), 1, 0),
    "checkpoint": (lambda f: gradient(jax.checkpoint(f)), 2, 1),
    "checkpoint-with-the-policy": (
        lambda f: gradient(jax.checkpoint(f, policy=jax_fmha.checkpoint_policy)),
        1,
        1,
    ),
    "policy-in-scan-in-vmap": (
        lambda f: gradient(mapped(scanned(jax.checkpoint(f, policy=jax_fmha.checkpoint_policy)))),
        1,
        1,
    ),
    "scan": (lambda f: gradient(scanned(f)), 1, 1),
    "grad-of-grad": (lambda f: gradient(gradient(f)), 1, 2),
    "jvp-of-grad": (lambda f: tangent(gradient(f)), 1, 0),
    "grad-of-jvp": (lambda f: gradient(tangent(f)), 1, 1),
}
EAGER = {
    "call": lambda f: f,
    "grad": gradient,
    "grad-without-jit": lambda f: jax.disable_jit()(gradient(f)),
}


def operands():
    rng = np.random.default_rng(0)
    return [
        rng.standard_normal((3, rows, heads, 16)).astype(np.float16)
        for rows, heads in ((37, 4), (45, 2), (45, 2))
    ]


def ours(implementation):
    return functools.partial(
        jax_fmha.attention, is_causal=True, return_residual=True, implementation=implementation
    )


@functools.cache
def wanted(transform):
    with jax.default_device("cpu"):
        return jax.jit(transform(dense))(*operands())


def assert_close_in_norm(got, want):
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= 4e-3 * np.linalg.norm(b)


@pytest.mark.parametrize("name", TRANSFORMATIONS)
# Batching, forward mode, second derivatives and rematerialization.
@pytest.mark.slow_except("grad-of-vmap-over-heads", "xla-jvp-of-grad", "checkpoint-with-the-policy")
def test_matches_dense_formula(name, implementation):
    transform, *calls = TRANSFORMATIONS[name]
    compiled = jax.jit(transform(ours(implementation))).lower(*operands()).compile()
    assert_close_in_norm(compiled(*operands()), wanted(transform))
    if name == "checkpoint" and jax.__version_info__ < (0, 11) and implementation == "cuda:ampere":
        calls[0] = 1  # This XLA:CPU ignores the barrier between the two calls, and merges them.
    found = programs.kernel_calls(compiled.as_text())
    assert [found["forward"], found["backward"]] == ([0, 0] if implementation == "xla" else calls)


@pytest.mark.parametrize("name", EAGER)
@pytest.mark.slow_except("grad-without-jit")
def test_eager(name):
    assert_close_in_norm(
        EAGER[name](ours(None))(*map(jnp.asarray, operands())),
        wanted(EAGER["call" if name == "call" else "grad"]),
    )


def test_forward_mode_takes_linear_memory():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((length, 2, 16), jnp.float16)
        return jax.jit(tangent(ours(None))).lower(x, x, x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(131072) <= 4.2 * temporary_bytes(32768)
