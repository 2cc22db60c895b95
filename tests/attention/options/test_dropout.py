"""The dropout pattern, read from the output. On a GPU these run the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention import philox

KEY = jax.random.key(7)


@functools.partial(jax.jit, static_argnames=("rate", "shape", "shared"))
def factors(rng, rate, shape, shared=False):
    """What dropout multiplies each weight by, [..., N, T, S], from equal weights and one-hot values."""
    *batch, heads, queries, keys = shape
    query, key = jnp.zeros((*batch, queries, heads, 8)), jnp.zeros((*batch, keys, 1, 8))
    value = jnp.broadcast_to(jnp.eye(keys)[:, None], (*batch, keys, 1, keys))
    dropout = {"dropout_rate": rate, "dropout_rng": rng, "broadcast_dropout": shared}
    return jax_fmha.attention(query, key, value, precision="highest", **dropout).swapaxes(-2, -3) * keys


@pytest.mark.parametrize(
    ("counter_and_key", "answer"),
    [
        ("0 0 0 0 0 0", "5f6fb709 0d893f64 4f121f81 4f730a48"),
        ("ffffffff " * 6, "5207ddc2 45165e59 4d8ee751 8c52f662"),
        ("243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0", "4dfccaba 190a87f0 c47362ba b6b5242a"),
    ],
)
def test_reference_gives_the_known_answers_of_random123(counter_and_key, answer):
    words = [int(word, 16) for word in counter_and_key.split()]
    assert " ".join(f"{int(word):08x}" for word in philox.philox(words[:4], words[4:])) == answer


def test_pattern_is_as_defined_for_typed_and_raw_keys():
    want = philox.kept(KEY, 0.3, (2, 1), 2, np.arange(530), 523) / 0.7
    for rng in (KEY, jax.random.key_data(KEY)):
        np.testing.assert_allclose(factors(rng, 0.3, (2, 1, 2, 530, 523)), want, rtol=1e-5)


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.slow_except("0.1")
def test_rate_is_true_to_a_part_in_a_thousand(rate):
    # 2^27 weights: the bound is 3.8 standard deviations at the lower rate.
    query, value = jnp.zeros((4096, 8, 1)), jnp.ones((4096, 1, 1))
    output = jax_fmha.attention(query, value, value, dropout_rate=rate, dropout_rng=KEY, precision="highest")
    dropped = 1 - np.asarray(output, np.float64).mean() * (1 - rate)
    assert abs(dropped - rate) < 1e-3 * rate


def test_broadcast_shares_the_pattern_of_the_first_head():
    shared = factors(KEY, 0.5, (2, 3, 20, 24), shared=True) > 0
    np.testing.assert_array_equal(shared, np.tile(philox.kept(KEY, 0.5, (), 1, range(20), 24), (2, 3, 1, 1)))


@pytest.mark.slow
def test_vmap_over_keys_is_as_a_loop():
    keys = jax.random.split(KEY, 3)
    mapped = jax.vmap(lambda rng: factors(rng, 0.5, (2, 2, 20, 24)))(keys) > 0
    np.testing.assert_array_equal(mapped, [philox.kept(rng, 0.5, (2,), 2, range(20), 24) for rng in keys])


@pytest.mark.slow
def test_other_generators_are_as_a_loop_too():
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 2)
    draw = functools.partial(factors, rate=0.5, shape=(2, 2, 20, 24))
    first, second = jax.vmap(draw)(keys)
    np.testing.assert_array_equal(second, draw(keys[1]))
    assert (first != second).any()


def test_rate_of_one_gives_zeros_and_leaves_the_residual():
    @jax.jit
    def run(x):
        attend = functools.partial(jax_fmha.attention, dropout_rate=1, dropout_rng=KEY, return_residual=True)
        output, pull_back, residual = jax.vjp(attend, x, x, x, has_aux=True)
        return residual, output, *pull_back(x)

    # Enough weights that some have the highest random number, which passes any threshold.
    residual, *others = run(jnp.ones((512, 2, 1)))
    np.testing.assert_allclose(residual, 1 + np.log(512), rtol=1e-6)
    assert not np.any(others)
