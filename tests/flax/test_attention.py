"""The Flax adapters against Flax's own attention. bfloat16 and head dim 64, so a GPU runs the kernels."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

from jax_fmha.flax import _attention as adapter
from jax_fmha.flax import attention_fn, make_attention_fn
from tests.support.arrays import normal

BATCH, LENGTH, HEADS, HEAD_DIM = 2, 37, 2, 64
WIDTH = HEADS * HEAD_DIM


def operands(dtype=jnp.bfloat16):
    return [normal(BATCH, LENGTH, HEADS, HEAD_DIM, dtype=dtype, seed=seed) for seed in range(3)]


def linen_layer(call_options=None, **options):
    """A layer as `(apply, parameters)`. No biases: the key's has a zero gradient, so no relative error."""
    layer = linen.MultiHeadDotProductAttention(HEADS, use_bias=False, **options)
    shapes = dict.fromkeys(("query", "key", "value"), (WIDTH, HEADS, HEAD_DIM))
    shapes["out"] = (HEADS, HEAD_DIM, WIDTH)
    parameters = {
        name: {"kernel": normal(*shape, seed=seed) * WIDTH**-0.5}
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return lambda p, *inputs: layer.apply({"params": p}, *inputs, **(call_options or {})), parameters


def nnx_layer(call_options=None, **options):
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, use_bias=False, decode=False, rngs=nnx.Rngs(0), **options)
    graph, parameters, rest = nnx.split(layer, nnx.Param, ...)
    return lambda p, *inputs: nnx.merge(graph, p, rest, copy=True)(
        *inputs, **(call_options or {})
    ), parameters


both_layers = pytest.mark.parametrize("make_layer", [linen_layer, nnx_layer])


def call(layer):
    apply, parameters = layer
    return jax.jit(apply)(parameters, normal(BATCH, LENGTH, WIDTH, seed=10))


def output_and_gradients(layer, key_length):
    apply, parameters = layer

    @jax.jit
    def run(*arguments):
        output, pull_back = jax.vjp(lambda *a: apply(*a).astype(jnp.float32), *arguments)
        return output, pull_back(normal(*output.shape, seed=12))

    return jax.tree.leaves(
        run(parameters, normal(BATCH, LENGTH, WIDTH, seed=10), normal(BATCH, key_length, WIDTH, seed=11))
    )


def assert_layers_agree(ours, theirs, key_length=LENGTH, tolerance=0.02):
    results, expected = output_and_gradients(ours, key_length), output_and_gradients(theirs, key_length)
    assert len(results) == 7  # The output, and the gradients of four kernels and two inputs.
    for result, reference in zip(jax.device_get(results), jax.device_get(expected), strict=True):
        assert np.linalg.norm(result - reference) < tolerance * np.linalg.norm(reference)


def causal_mask():
    return linen.make_causal_mask(np.ones((BATCH, LENGTH)))


@pytest.fixture
def received(monkeypatch):
    """The keywords with which the adapter calls `attention`."""
    keywords = {}

    def spy(query, key, value, **options):
        keywords.update(options)
        return query

    monkeypatch.setattr(adapter, "attention", spy)
    return keywords


@both_layers
def test_cross_attention_matches_flax(make_layer):
    assert_layers_agree(
        make_layer(attention_fn=attention_fn, dtype=jnp.bfloat16), make_layer(), key_length=50
    )


@both_layers
def test_fixed_is_causal_matches_flax_with_a_causal_mask(make_layer):
    ours = make_layer(attention_fn=make_attention_fn(is_causal=True), dtype=jnp.bfloat16)
    assert_layers_agree(ours, make_layer({"mask": causal_mask()}))


def test_nnx_is_causal_with_grouped_heads_matches_flax():
    ours = nnx_layer({"is_causal": True}, attention_fn=attention_fn, num_kv_heads=1, dtype=jnp.bfloat16)
    assert_layers_agree(ours, nnx_layer({"mask": causal_mask()}, num_kv_heads=1))


def test_float32_at_highest_precision_matches_flax_closely():
    ours = linen_layer(attention_fn=make_attention_fn(implementation="xla"), precision="highest")
    assert_layers_agree(ours, linen_layer(precision="highest"), tolerance=1e-5)


@both_layers
def test_deterministic_turns_dropout_off(make_layer):
    options = {"attention_fn": attention_fn, "dtype": jnp.bfloat16}
    without, disabled = make_layer(**options), make_layer(dropout_rate=0.5, deterministic=True, **options)
    np.testing.assert_array_equal(call(disabled), call(without))


@both_layers
def test_mask_matches_flax(make_layer):
    mask = np.random.default_rng(0).random((BATCH, 1, LENGTH, 50)) < 0.6
    ours = make_layer({"mask": mask}, attention_fn=attention_fn, dtype=jnp.bfloat16)
    assert_layers_agree(ours, make_layer({"mask": mask}), key_length=50)


@pytest.mark.parametrize("shared", [False, True])
def test_dropout_follows_the_key_and_broadcast_dropout(shared):
    options = {"dropout_rate": 0.5, "broadcast_dropout": shared, "deterministic": False}
    layer = linen.MultiHeadDotProductAttention(
        HEADS, attention_fn=attention_fn, dtype=jnp.bfloat16, **options
    )
    twins = jnp.tile(normal(1, LENGTH, WIDTH, seed=0), (2, 1, 1))
    parameters = jax.jit(layer.init)(jax.random.key(0), twins)
    apply = jax.jit(lambda seed: layer.apply(parameters, twins, rngs={"dropout": jax.random.key(seed)}))
    first, again, other = jax.device_get([apply(1), apply(1), apply(2)])
    assert np.array_equal(first, again) and not np.array_equal(first, other)
    assert np.array_equal(*first) == shared


def test_nnx_draws_a_new_pattern_at_each_step():
    options = {"dropout_rate": 0.5, "deterministic": False, "decode": False, "rngs": nnx.Rngs(0)}
    layer = nnx.MultiHeadAttention(HEADS, WIDTH, attention_fn=attention_fn, dtype=jnp.bfloat16, **options)
    step = nnx.jit(lambda layer: layer(normal(BATCH, LENGTH, WIDTH, seed=0)))
    assert not np.array_equal(step(layer), step(layer))


def decoded_by_linen(tokens, function, mask):
    def layer(**options):
        return linen.MultiHeadDotProductAttention(HEADS, **options)

    state = jax.jit(layer(decode=True).init)(jax.random.key(0), tokens)
    parameters, cache = {"params": state["params"]}, {"cache": state["cache"]}
    ours = layer(decode=True, attention_fn=function, dtype=jnp.float32)

    def step(cache, token):
        return ours.apply(parameters | cache, token, mutable="cache")[::-1]

    whole = layer().apply(parameters, tokens, mask=mask)
    return jax.lax.scan(step, cache, tokens.swapaxes(0, 1)[:, :, None])[1][:, :, 0].swapaxes(0, 1), whole


def decoded_by_nnx(tokens, function, mask):
    ours, theirs = (
        nnx.MultiHeadAttention(HEADS, WIDTH, rngs=nnx.Rngs(0), **options)
        for options in ({"decode": True, "attention_fn": function}, {"decode": False})
    )
    ours.init_cache(tokens.shape)
    step = nnx.jit(lambda layer, token: layer(token))
    steps = [step(ours, token) for token in np.split(np.asarray(tokens), LENGTH, axis=1)]
    return np.concatenate(steps, axis=1), theirs(tokens, mask=mask)


@pytest.mark.parametrize("decoded", [decoded_by_linen, decoded_by_nnx])
@pytest.mark.parametrize(
    "options", [{}, {"is_causal": True, "local_window_size": 5}], ids=["plain", "window"]
)
def test_decode_mode_gives_what_the_whole_sequence_gives(decoded, options):
    mask = np.triu(causal_mask(), -options.get("local_window_size", LENGTH))
    with jax.default_matmul_precision("highest"):
        got, want = decoded(normal(BATCH, LENGTH, WIDTH, seed=0), make_attention_fn(**options), mask)
    np.testing.assert_allclose(got, want, atol=1e-5)


@both_layers
def test_mask_dropout_and_precision_reach_attention(make_layer, received):
    rng = {"dropout_rng": jax.random.key(0)} if make_layer is linen_layer else {}
    apply, parameters = make_layer(
        {"mask": causal_mask(), **rng},
        attention_fn=make_attention_fn(scale=0.5),
        dropout_rate=0.25,
        deterministic=False,
        broadcast_dropout=False,
        precision="highest",
    )
    apply(parameters, normal(BATCH, LENGTH, WIDTH, seed=10))
    assert received["mask"].dtype == bool
    np.testing.assert_array_equal(received["mask"][0, 0], np.tri(LENGTH, dtype=bool))
    assert received["dropout_rng"] is not None
    names = ("dropout_rate", "broadcast_dropout", "precision", "scale")
    assert [received[name] for name in names] == [0.25, False, "highest", 0.5]


@both_layers
def test_8_bits_take_the_place_of_the_layers_precision(make_layer, received):
    call(make_layer(attention_fn=make_attention_fn(precision="8bit"), precision="highest"))
    assert received["precision"] == "8bit"


def test_bias_comes_from_the_call_or_the_options_but_not_both(received):
    fixed, given = normal(HEADS, LENGTH, LENGTH, seed=0), normal(HEADS, LENGTH, LENGTH, seed=1)
    attention_fn(*operands(), given)
    assert received["bias"] is given
    make_attention_fn(bias=fixed)(*operands())
    assert received["bias"] is fixed
    with pytest.raises(ValueError, match="give it once"):
        make_attention_fn(bias=fixed)(*operands(), given)


def test_dtype_casts_the_operands():
    output = attention_fn(*operands(np.float32), dtype=jnp.bfloat16)
    assert output.dtype == jnp.bfloat16
    np.testing.assert_array_equal(
        output, attention_fn(*(x.astype(jnp.bfloat16) for x in operands(np.float32)))
    )


def test_integers_are_promoted_as_flax_does():
    query, key, value = (jnp.round(x).astype(int) for x in operands(np.float32))
    found = (f(query, key, value, precision="highest") for f in (attention_fn, linen.dot_product_attention))
    np.testing.assert_allclose(*found, atol=1e-5, strict=True)


def test_mixed_dtypes_are_promoted_as_flax_does():
    query, key, value = operands()
    portable = make_attention_fn(implementation="xla")
    assert jax.eval_shape(portable, query, key.astype(jnp.float32), value).dtype == jnp.float32


@both_layers
def test_sown_weights_are_refused(make_layer):
    with pytest.raises(ValueError, match="sow_weights"):
        call(make_layer({"sow_weights": True}, attention_fn=attention_fn))


@pytest.mark.parametrize("name", ["qk_attn_weights_einsum", "attn_weights_value_einsum"])
def test_custom_einsums_are_refused(name):
    with pytest.raises(ValueError, match=name):
        call(linen_layer(attention_fn=attention_fn, **{f"{name}_cls": lambda: jnp.einsum}))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"causal": True}, TypeError, "unknown option 'causal'.*is_causal"),
        ({"query": None}, TypeError, "unknown option 'query'"),
        ({"return_residual": True}, TypeError, "return_residual"),
        ({"mask": True}, TypeError, "when you call the layer"),
        ({"dropout_rate": 0.1}, TypeError, "on the layer"),
        ({"precision": "highest"}, TypeError, "on the layer"),
        ({"is_causal": "yes"}, TypeError, "is_causal"),
        ({"implementation": "cudnn"}, ValueError, "implementation"),
    ],
)
def test_bad_options_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        make_attention_fn(**options)


def test_equal_options_give_one_function():
    make = make_attention_fn
    assert make(is_causal=True, scale=0.5) is make(scale=0.5, is_causal=True)
    assert make(is_causal=True) is not make(is_causal=False)


def test_equal_windows_give_one_function_and_a_bad_one_is_not_mistaken_for_it():
    make = make_attention_fn
    assert make(local_window_size=(2, 0)) is make(local_window_size=(2, 0))
    assert make(local_window_size=2.0) is not make(local_window_size=2)


def test_malformed_mask_of_one_query_is_named():
    query, key = np.ones((2, 1, 2, 8), np.float32), np.ones((2, 6, 2, 8), np.float32)
    with pytest.raises(ValueError, match="mask must broadcast"):
        attention_fn(query, key, key, mask=np.ones((2, 1, 1, 5)), is_causal=True)
