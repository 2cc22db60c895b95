"""The differences that docs/reference/differences.md lists are real, on both sides."""

import functools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_fmha

BOTH = jax.nn.dot_product_attention, jax_fmha.attention
QUERY, KEY, VALUE = np.random.default_rng(0).standard_normal((3, 1, 4, 1, 8), np.float32)
close = functools.partial(np.testing.assert_allclose, atol=1e-2)


@pytest.fixture(autouse=True)
def _on_cpu():
    with jax.default_device("cpu"):
        yield


def on_both(value=VALUE, **options):
    return [jax.jit(functools.partial(function, **options))(QUERY, KEY, value) for function in BOTH]


def test_rows_that_see_nothing():
    """Row 0 is masked, row 1 has a bias of -inf, and row 2 the least finite bias."""
    bias = np.float32([0, -np.inf, np.finfo(np.float32).min, 0])[:, None]
    mask = np.tri(4, dtype=bool) & (np.arange(4) > 0)[:, None]
    mask[1] = True
    (theirs, their_residual), (ours, residual) = on_both(bias=bias, mask=mask, return_residual=True)
    close(theirs[0, :3], [VALUE[0].mean(0), np.full((1, 8), np.nan), VALUE[0, 3]])
    close(ours[0, :3], [np.zeros((1, 8)), np.zeros((1, 8)), VALUE[0, :3].mean(0)])
    assert (their_residual[0, 0, 0], residual[0, 0, 0]) == (pytest.approx(-2.4e38, rel=0.01), -np.inf)


def test_nan_past_a_length():
    value = np.where(np.arange(4)[:, None, None] < 3, VALUE, np.nan)
    theirs, ours = on_both(value, key_value_seq_lengths=np.int32([3]))
    assert np.isnan(theirs).all() and np.isfinite(ours).all()


def test_residual():
    def described(function):
        def total(x):
            return function(x, x, x, return_residual=True)[1].sum()

        found, gradient = jax.jit(jax.value_and_grad(total))(QUERY.astype(jnp.bfloat16))
        return found.dtype, np.asarray(gradient).any()

    assert list(map(described, BOTH)) == [(jnp.bfloat16, False), (jnp.float32, True)]


UNBATCHED = {"query": QUERY[0], "key": KEY[0], "value": VALUE[0]}
ONLY_THEIRS = {
    "integers": dict.fromkeys(UNBATCHED, np.int32(QUERY)),
    "lists": dict.fromkeys(UNBATCHED, QUERY.tolist()),
    "no length": dict.fromkeys(UNBATCHED, QUERY[0, 0]),
    "batched keys": {"query": QUERY[0]},
    "batched lengths": UNBATCHED | {"query_seq_lengths": np.int32([2])},
    "integer bias": {"bias": np.ones((4, 4), np.int32)},
    "negative window": {"local_window_size": (2, -1)},
    "several scales": {"scale": np.ones((4, 1))},
}
ONLY_OURS = {
    "two batch dims": dict.fromkeys(UNBATCHED, QUERY[None]),
    "narrow value": {"value": VALUE[..., :4]},
    "int16 lengths": {"query_seq_lengths": np.int16([2])},
}


@pytest.mark.parametrize("name", ONLY_THEIRS | ONLY_OURS)
def test_arguments_that_only_one_takes(name):
    arguments = {"query": QUERY, "key": KEY, "value": VALUE} | (ONLY_THEIRS | ONLY_OURS)[name]
    takes, refuses = BOTH if name in ONLY_THEIRS else BOTH[::-1]
    assert jax.eval_shape(lambda: takes(**arguments)).size
    with pytest.raises((TypeError, ValueError)):
        jax.eval_shape(lambda: refuses(**arguments))


def test_mask_and_bias_may_have_a_batch_dim_that_the_query_lacks():
    mask, bias = np.tri(4, dtype=bool)[None, None], KEY.reshape(2, 1, 4, 4)[:1]

    def both_passes(function):
        def total(bias):
            return function(*UNBATCHED.values(), bias=bias, mask=mask).sum()

        return jax.jit(jax.value_and_grad(total))(bias)

    for theirs, ours in zip(*map(both_passes, BOTH), strict=True):
        close(ours, theirs, strict=True)


FLAX_AND_OURS = linen.dot_product_attention, nnx.dot_product_attention, jax_fmha.flax.attention_fn


def test_flax_row_that_sees_nothing():
    mask = np.tri(4, k=-1)[None, None]
    *theirs, ours = (jax.jit(f)(QUERY, KEY, VALUE, mask=mask)[0, 0] for f in FLAX_AND_OURS)
    close(theirs, [VALUE[0].mean(0)] * 2)
    assert not ours.any()


def test_float16_scores_overflow_only_in_flax():
    options = {"dtype": jnp.float16, "dropout_rate": 0.1, "deterministic": True}
    found = (jax.jit(functools.partial(f, **options))(300 * KEY, 300 * KEY, VALUE) for f in FLAX_AND_OURS)
    assert [np.isfinite(x).all() for x in found] == [False, False, True]


def test_precision_is_lost_only_in_nnx():
    traced = (jax.make_jaxpr(functools.partial(f, precision="highest")) for f in FLAX_AND_OURS)
    assert ["HIGHEST" in str(trace(QUERY, KEY, VALUE)) for trace in traced] == [True, False, True]


def test_causal_query_in_decode_mode():
    def decoded(is_causal, **options):
        layer = nnx.MultiHeadAttention(1, 8, decode=True, rngs=nnx.Rngs(0), **options)
        layer.init_cache((1, 4, 8))
        step = nnx.jit(lambda layer, x: layer(x, is_causal=is_causal))
        return np.stack([step(layer, QUERY[:, i]) for i in range(4)])

    filled, theirs = decoded(False), decoded(True)
    close(decoded(True, attention_fn=jax_fmha.flax.attention_fn), filled)
    version = tuple(map(int, flax.__version__.split(".")[:3]))
    if version <= (0, 12, 8):
        close(theirs, filled[[0] * 4])
    elif version >= (0, 12, 12):
        close(theirs, filled)


def test_causal_query_in_a_direct_call():
    options = {"mask": np.ones((1, 1, 1, 4)), "is_causal": True}
    theirs, ours = (
        jax.jit(functools.partial(f, **options))(QUERY[:, 3:], KEY, VALUE) for f in FLAX_AND_OURS[1:]
    )
    close(theirs, VALUE[:, :1])
    close(ours, jax.jit(BOTH[0])(QUERY[:, 3:], KEY, VALUE))
