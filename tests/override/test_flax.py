"""linen and nnx under an override, against themselves without one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jax_fmha
from jax_fmha._cli.program_kernels import kernels_of
from tests.override.support import assert_drops, assert_left, assert_taken, mask_with_empty_rows
from tests.support import plans
from tests.support.arrays import normal

LINEN, NNX = "flax.linen.dot_product_attention", "flax.nnx.dot_product_attention"
B, T, N, H = 2, 7, 2, 8
X = normal(B, T, N * H)
PADDING = linen.make_attention_mask(*[np.arange(T) < np.array([[T], [4]])] * 2)
OPERANDS = [normal(B, T, N, H, seed=seed) for seed in range(3)]


def random_like(shapes):
    return jax.tree.map(lambda x: (normal(*x.shape, seed=x.size) / 4).astype(x.dtype), shapes)


def test_linen_layer_with_padded_rows():
    layer = linen.MultiHeadDotProductAttention(N)
    variables = random_like(jax.eval_shape(layer.init, jax.random.key(0), X))
    assert_taken(functools.partial(layer.apply, mask=PADDING), variables, X, by=LINEN)


@pytest.mark.slow_except("0.1")
@pytest.mark.parametrize(("rate", "by"), [(0.0, "jax.nn.dot_product_attention"), (0.1, NNX)])
def test_nnx_layer_with_padded_rows_and_grouped_heads(rate, by):
    options = {"num_kv_heads": 1, "dropout_rate": rate, "deterministic": True, "keep_rngs": False}
    layer = random_like(nnx.eval_shape(lambda: nnx.MultiHeadAttention(N, N * H, rngs=nnx.Rngs(0), **options)))
    assert_taken(lambda layer, x: layer(x, mask=PADDING, is_causal=True, decode=False), layer, X, by=by)


@pytest.mark.parametrize(("precision", "by"), [("highest", NNX), ("default", "jax.nn.dot_product_attention")])
def test_nnx_keeps_its_results_at_any_precision(precision, by):
    function = functools.partial(nnx.dot_product_attention, mask=PADDING, is_causal=True, precision=precision)
    assert_taken(function, *OPERANDS, by=by)


@pytest.mark.parametrize("api", [linen, nnx], ids=["linen", "nnx"])
def test_highest_precision_reaches_the_kernels(api):
    def lowered(function):
        call = jax.jit(functools.partial(function, precision="highest")).trace(*OPERANDS)
        program = call.lower(lowering_platforms=("cuda",)).as_text().encode()
        return [kernel.source for kernel in kernels_of(program, plans.H100)]

    with jax_fmha.override():
        assert lowered(api.dot_product_attention) == lowered(jax_fmha.attention) != []


@pytest.mark.slow
def test_linen_decodes_from_its_cache():
    layer = linen.MultiHeadDotProductAttention(N, decode=True)
    variables = random_like(jax.eval_shape(layer.init, jax.random.key(0), X))

    def decode(x):
        def step(cache, token):
            output, changed = layer.apply(variables | {"cache": cache}, token, mutable="cache")
            return changed["cache"], output

        return jax.lax.scan(
            step, jax.tree.map(jnp.zeros_like, variables["cache"]), x.swapaxes(0, 1)[:, :, None]
        )[1]

    assert_taken(decode, X, by=LINEN)


MASKING_BIASES = {  # The operands' dtype, the bias, and the tolerance.
    "lowest": (np.float32, jnp.finfo(np.float32).min, 2e-5),
    "infinite": (np.float32, np.float32(-np.inf), 2e-5),
    "above_lowest": (np.float32, jnp.finfo(jnp.bfloat16).min, 2e-5),
    "below_bfloat16": (jnp.bfloat16, jnp.finfo(np.float32).min, 2**-6),
    "lowest_float16": (np.float16, jnp.finfo(np.float16).min, 2**-9),
    "below_float16": (np.float16, np.float32(-1e9), 2**-9),
}


@pytest.mark.slow_except("below_float16")
@pytest.mark.parametrize("name", MASKING_BIASES)
def test_row_whose_visible_keys_have_a_masking_bias(name, float32_matmuls):
    dtype, fill, tolerance = MASKING_BIASES[name]
    bias = np.where(np.arange(T) < 3, fill, 0).astype(fill.dtype)
    function = functools.partial(
        linen.dot_product_attention, dtype=dtype, bias=bias, mask=np.tri(T) * mask_with_empty_rows(T, T)
    )
    assert_taken(function, *OPERANDS, by=LINEN, tolerance=tolerance, jit=jax.jit)


@pytest.mark.parametrize(
    "options", [{"dtype": jnp.bfloat16}, {"dtype": jnp.bfloat16, "force_fp32_for_softmax": True}, {}]
)
def test_result_has_the_dtype_that_linen_gives(options):
    def result():
        mixed = OPERANDS[0].astype(np.float16), *OPERANDS[1:]
        return jax.eval_shape(lambda: linen.dot_product_attention(*mixed, **options))

    with jax_fmha.override() as fused:
        found = result()
    assert (found, len(fused.report().taken)) == (result(), 1)


@pytest.mark.parametrize(("api", "shared"), [(linen, True), (nnx, False)], ids=["linen", "nnx"])
def test_dropout_keeps_its_rate_its_key_and_its_sharing(api, shared):
    zeros, identity = (
        np.zeros((B, 32, N, 32), np.float32),
        np.tile(np.eye(32, dtype=np.float32)[:, None], (B, 1, N, 1)),
    )

    @jax.jit
    def weights(key):
        options = {"dropout_rng": key, "dropout_rate": 0.25, "broadcast_dropout": shared}
        return api.dot_product_attention(zeros, zeros, identity, **options).swapaxes(1, 2)

    with jax_fmha.override() as fused:
        first, again, other = (assert_drops(weights(jax.random.key(seed)), 0.25) for seed in (0, 0, 1))
    assert fused.report().taken
    assert ((first == again).all(), (first == other).all()) == (True, False)
    assert ((first[0] == first[1]).all(), (first[:, 0] == first[:, 1]).all()) == (shared, shared)


def test_layer_that_sows_its_weights_runs_as_before():
    layer = linen.MultiHeadDotProductAttention(N)
    variables = jax.eval_shape(layer.init, jax.random.key(0), X)
    function = functools.partial(layer.apply, sow_weights=True, mutable="intermediates")
    assert_left(function, variables, X, because="sow_weights")


def test_argument_that_we_do_not_know_leaves_the_call():
    function = functools.partial(linen.dot_product_attention, einsum_dot_general=jax.lax.dot_general)
    assert_left(function, *OPERANDS, because="no counterpart of the argument einsum_dot_general")
