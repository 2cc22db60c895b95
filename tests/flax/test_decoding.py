"""The position of a Flax layer's lone query."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jax_fmha.flax import make_attention_fn
from tests.support.compare import assert_close

pytestmark = pytest.mark.usefixtures("float32_matmuls")

LENGTH, HEADS, WIDTH = 7, 2, 16
TOKENS = np.random.default_rng(0).standard_normal((2, LENGTH, WIDTH), np.float32)
KEPT = np.array([[1, 1, 1, 0, 0, 1, 1], [1, 0, 1, 1, 1, 1, 0]], bool)[:, None, None]
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
SLOPES = np.float32([1, 0.5])

# Each option, and what it adds to the scores. ALiBi alone hides a wrong position, which moves a whole row.
OPTIONS = {
    "window": ({"local_window_size": (2, 0)}, np.where(DISTANCE <= 2, 0, -np.inf)),
    "mask_mod": ({"mask_mod": lambda b, h, p, j: p - j != 1}, np.where(DISTANCE != 1, 0, -np.inf)),
    "score_mod": ({"score_mod": lambda score, b, h, p, j: score + (p - j) % 3}, DISTANCE % 3),
    "alibi": (
        {"alibi_slopes": SLOPES, "score_mod": lambda score, *_: jnp.maximum(score, -1.0)},
        -SLOPES[:, None, None] * np.abs(DISTANCE),
    ),
}


def dense(name):
    def attention_fn(query, key, value, **_):
        scores = jnp.einsum("btnh,bsnh->bnts", query, key) * 8**-0.5 + OPTIONS[name][1]
        scores = jnp.maximum(scores, -1) if name == "alibi" else scores
        weights = jax.nn.softmax(scores, where=KEPT & (DISTANCE >= 0) & (scores > -np.inf))
        return jnp.einsum("bnts,bsnh->btnh", weights, value)

    return attention_fn


def by_linen(function, decode, tokens=TOKENS):
    layer = linen.MultiHeadDotProductAttention(HEADS, attention_fn=function, decode=decode)
    variables = layer.clone(attention_fn=linen.dot_product_attention).init(jax.random.key(0), TOKENS)
    if not decode:
        return layer.apply(variables, tokens, TOKENS, mask=KEPT)

    def step(cache, token):
        return layer.apply(variables | cache, token[:, None], mask=KEPT, mutable="cache")[::-1]

    return jax.lax.scan(step, {"cache": variables["cache"]}, tokens.swapaxes(0, 1))[1][:, :, 0].swapaxes(0, 1)


def by_nnx(function, decode, tokens=TOKENS, in_call=False):
    options = {"decode": not decode if in_call else decode, "attention_fn": function}
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, rngs=nnx.Rngs(0), **options)
    layer.init_cache(TOKENS.shape)
    call = nnx.jit(lambda layer, *x: layer(*x, mask=KEPT, decode=decode if in_call else None))
    if not decode:
        return call(layer, tokens, TOKENS)
    return np.concatenate([call(layer, token) for token in np.split(tokens, LENGTH, 1)], 1)


def by_nnx_with_decode_in_the_call(*args):
    return by_nnx(*args, in_call=True)


LAYERS = pytest.mark.parametrize("run", [by_linen, by_nnx, by_nnx_with_decode_in_the_call])


close = functools.partial(assert_close, rtol=1e-7, atol=1e-5)


@LAYERS
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.slow_except("window-by_linen", "score_mod-by_nnx")
def test_step_whose_own_token_is_masked_equals_the_full_pass(run, name):
    close(run(make_attention_fn(**OPTIONS[name][0]), True), run(dense(name), False))


@pytest.mark.parametrize("run", [by_linen, by_nnx])
@pytest.mark.slow_except("by_nnx")
def test_decoding_on_each_back_end(run, implementation):
    implementation = implementation.replace("ampere", "fma")  # For float32.
    function = make_attention_fn(is_causal=True, local_window_size=2, implementation=implementation)
    close(run(function, True), run(dense("window"), False))


@LAYERS
@pytest.mark.slow_except("by_nnx")
def test_lone_query_outside_decode_mode_is_at_the_last_kept_key(run):
    function = make_attention_fn(is_causal=True, local_window_size=2)
    found, expected = run(function, False, TOKENS[:, -1:]), run(dense("window"), False)
    close(found[0], expected[0, -1:])  # The second sequence masks its last key.


def test_linen_starts_a_cache_of_one_token():
    function = make_attention_fn(is_causal=True)
    ours = linen.MultiHeadDotProductAttention(HEADS, attention_fn=function, decode=True)
    layers = ours, ours.clone(attention_fn=linen.dot_product_attention)
    close(*(layer.init_with_output(jax.random.key(0), TOKENS[:, :1])[0] for layer in layers))


@pytest.mark.parametrize("run", [by_linen, by_nnx])
def test_position_reaches_a_wrapped_function(run):
    function = make_attention_fn(local_window_size=2)

    def with_another_mask(*operands, mask, **_):
        return function(*operands, mask=mask > 0)

    def with_checkpoint(*operands, mask, **_):
        return jax.checkpoint(lambda *x: function(*x, mask=mask))(*operands)

    for wrapper in (with_another_mask, with_checkpoint):
        close(run(wrapper, True), run(dense("window"), False))


def shard_map(function):
    mesh = jax.make_mesh((1,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(function, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))


def eagerly(function, decode):
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, decode=decode, attention_fn=function, rngs=nnx.Rngs(0))
    layer.init_cache(TOKENS.shape)
    return np.concatenate([layer(x, mask=KEPT) for x in np.split(TOKENS, LENGTH if decode else 1, 1)], 1)


@pytest.mark.parametrize("run", [by_linen, by_nnx, eagerly])
@pytest.mark.parametrize("transform", [shard_map, jax.vmap, jax.checkpoint, jax.jit])
@pytest.mark.slow_except("by_nnx")
def test_position_passes_through_a_transformation(run, transform):
    function = make_attention_fn(local_window_size=2)

    def wrapper(*operands, mask, **_):
        return transform(lambda q, k, v, mask: function(q, k, v, mask=mask))(*operands, mask)

    close(run(wrapper, True), run(dense("window"), False))


@pytest.mark.parametrize("transform", [shard_map, jax.vmap])
def test_transformation_that_keeps_no_trace_may_be_applied_once(transform):
    function = make_attention_fn(local_window_size=2)
    once = transform(lambda q, k, v, mask: function(q, k, v, mask=mask))
    for run in (by_nnx, by_nnx, eagerly):
        close(run(lambda *operands, mask, **_: once(*operands, mask), True), run(dense("window"), False))


@pytest.mark.parametrize("run", [by_linen, by_nnx])
@pytest.mark.parametrize("transform", [jax.jit, jax.checkpoint])
def test_trace_that_would_keep_one_steps_position_is_refused(run, transform):
    jitted = transform(make_attention_fn(local_window_size=2))
    with pytest.raises(ValueError, match="transform the whole layer"):
        run(lambda *operands, mask, **_: jitted(*operands, mask=mask), True)


def test_decoding_with_a_variable():
    slopes = nnx.Param(jnp.asarray(SLOPES))
    function = make_attention_fn(**OPTIONS["alibi"][0] | {"alibi_slopes": slopes})
    close(by_nnx(function, True), by_nnx(dense("alibi"), False))
