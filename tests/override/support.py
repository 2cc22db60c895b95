import re

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.support.arrays import normal
from tests.support.compare import assert_close


def kernels_in(jitted, *arguments):
    """The handlers that its lowering for CUDA calls."""
    text = jitted.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return set(re.findall(r"custom_call @jax_fmha_attention_(forward|backward)", text))


def with_gradients(function):
    """Jitted, in float32 on a GPU too. The cotangent is random, in every row."""

    @jax.jit
    def run(*arguments):
        with jax.default_matmul_precision("highest"):
            results, pull_back = jax.vjp(function, *arguments)
            cotangents = jax.tree.map(lambda x: jnp.asarray(normal(*x.shape, seed=99), x.dtype), results)
            return results, pull_back(cotangents)

    return run


def assert_like(got, want, tolerance=2e-5):
    assert list(map(jax.typeof, jax.tree.leaves(got))) == list(map(jax.typeof, jax.tree.leaves(want)))
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(want))
    assert_close(got, want, rtol=tolerance, atol=tolerance)


def assert_taken(function, *arguments, by, tolerance=2e-5, jit=with_gradients):
    """The override takes it, as a call of `by`, and its results and gradients stay what they were."""
    run = jit(function)
    with jax_fmha.override() as fused:
        got = run(*arguments)
    report = fused.report()
    assert ({call.function for call in report.taken}, report.left) == ({by}, ())
    assert_like(got, run(*arguments), tolerance)


def assert_left(function, *arguments, because):
    """The override says why, and the program is exactly what it was."""
    with jax_fmha.override() as fused:
        program = jax.jit(function).lower(*arguments).as_text()
    assert (fused.report().taken, len(fused.report().left)) == ((), 1)
    assert re.search(because, fused.report().left[0].reason)
    assert program == jax.jit(function).lower(*arguments).as_text()


def mask_with_empty_rows(*shape):
    mask = np.random.default_rng(5).random(shape) < 0.6
    mask[..., 1, :] = False
    return mask


def assert_drops(weights, rate):
    """`weights` are those of equal scores, [..., T, S], so each is dropped or has one other value."""
    kept = np.asarray(weights) != 0
    assert abs(kept.mean() - (1 - rate)) < 4 * np.sqrt(rate * (1 - rate) / kept[(0,) * (kept.ndim - 2)].size)
    assert_close(np.asarray(weights)[kept], 1 / (1 - rate) / kept.shape[-1], rtol=2e-3)  # TF32 on a GPU.
    return kept
