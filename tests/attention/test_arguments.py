"""Bad arguments get an error that names the cause, and no option is ignored."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha


def call(query=(2, 8, 4, 64), key=(2, 9, 2, 64), value=(2, 9, 2, 64), **options):
    arrays = [jnp.ones(x, jnp.bfloat16) if isinstance(x, tuple) else x for x in (query, key, value)]
    return jax_fmha.attention(*arrays, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"query": [[1.0]]}, TypeError, "query must be an array, but got list"),
        ({"value": None}, TypeError, "value must be an array"),
        ({"query": np.ones((2, 8, 4, 64), np.int32)}, TypeError, "query must be float16, .* but got int32"),
        (
            {"key": np.ones((2, 9, 2, 64), np.float16)},
            TypeError,
            "key must have query's dtype, bfloat16, but got float16",
        ),
        ({"query": (8, 64)}, ValueError, r"query must have shape .* but got \(8, 64\)"),
        ({"key": (2, 9, 0, 64)}, ValueError, "key must have at least one head"),
        ({"key": (3, 9, 2, 64)}, ValueError, r"key must have query's batch dims, \(2,\), but got \(3,\)"),
        ({"key": (2, 9, 2, 32)}, ValueError, "key must have query's head dim, 64, but got 32"),
        (
            {"value": (2, 7, 2, 64)},
            ValueError,
            r"value must have key's length and heads, \(9, 2\), but got \(7, 2\)",
        ),
        ({"query": (2, 8, 3, 64)}, ValueError, "query's heads must be a multiple of key's, 2, but got 3"),
        ({"scale": float("nan")}, ValueError, "scale must be finite"),
        ({"scale": 1e39}, ValueError, "scale must be finite"),
        ({"scale": "0.5"}, TypeError, "scale must be a number"),
        ({"scale": np.ones(4)}, TypeError, "scale must be a number"),
        ({"is_causal": "no"}, TypeError, "is_causal must be a bool"),
        ({"precision": "best"}, ValueError, "precision must be"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be .* but got 'cudnn'"),
        ({"bias": np.ones((8, 9), np.int32)}, TypeError, "bias must be an array of floats, but got int32"),
        (
            {"bias": np.ones((3, 8, 9))},
            ValueError,
            r"bias must broadcast to .*\(2, 4, 8, 9\), but got shape \(3, 8, 9\)",
        ),
        ({"mask": np.ones((8, 9))}, TypeError, "mask must be an array of bools, but got float64"),
        ({"mask": np.ones((2, 2, 4, 8, 9), bool)}, ValueError, "mask must broadcast to"),
        (
            {"query_seq_lengths": [1, 2, 3]},
            ValueError,
            r"query_seq_lengths must broadcast to the batch dims, \(2,\)",
        ),
        ({"key_value_seq_lengths": 2.5}, TypeError, "key_value_seq_lengths must be an array of integers"),
        ({"query_offset": "end"}, TypeError, "query_offset must be an array of integers, but got str"),
        ({"local_window_size": (4, -1)}, ValueError, "local_window_size must be 0 or more"),
        ({"local_window_size": (1, 2, 3)}, TypeError, "local_window_size must be an int or a pair"),
        (
            {"segment_ids": np.zeros((2, 8), int)},
            ValueError,
            "segment_ids must be a pair, for 8 queries and for 9 keys",
        ),
        (
            {"segment_ids": (np.zeros(8, int), np.zeros(8, int))},
            ValueError,
            r"segment_ids\[1\] must broadcast",
        ),
        ({"segment_ids": (np.full(8, 2**40), np.zeros(9, int))}, ValueError, "must fit in int32"),
        ({"layout": "BHTD"}, ValueError, 'layout must be "BTNH", .* or "BNTH", .* but got .BHTD.; transpose'),
        ({"layout": "BNTH"}, ValueError, "query's heads must be a multiple of key's, 9, but got 8"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"alibi_slopes": np.ones(2)}, ValueError, "alibi_slopes must broadcast .* with a last dim of 4"),
        ({"sinks": 0.5}, ValueError, "sinks must broadcast .* with a last dim of 4"),
        ({"dropout_rate": 1.5}, ValueError, "dropout_rate must be from 0 to 1"),
        ({"dropout_rate": 0.5}, ValueError, "dropout_rng must be a JAX key"),
        ({"dropout_rate": 0.5, "dropout_rng": 7}, TypeError, "dropout_rng must be one key.* but got int"),
    ],
)
def test_bad_argument(arguments, error, message):
    with pytest.raises(error, match=message):
        call(**arguments)


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"implementation": "cudnn"}, "leave it out, .* call jax.nn.dot_product_attention"),
        ({"implementation": "cuda:volta"}, "leave implementation out"),
        ({"value": np.ones((2, 9, 2, 64), np.float32)}, r"value\.astype\(query\.dtype\)"),
        ({"query": (8, 64)}, "split the features into heads"),
        ({"query": (2, 4, 8, 64), "key": (2, 2, 9, 64), "value": (2, 2, 9, 64)}, 'layout="BNTH"'),
        ({"mask": np.ones((2, 9), np.int32)}, r"mask != 0 .* also needs mask\[:, None, None, :\]$"),
        ({"mask": np.zeros((2, 1, 1, 9))}, "to be added to the scores, goes in bias"),
        ({"bias": np.ones((8, 9), bool)}, "give bools as mask"),
        ({"segment_ids": (np.ones(8, bool), np.ones(9, bool))}, r"jnp\.where\(kept, 0, -1\)"),
        *(({"local_window_size": (4, x)}, r"as in \(4, 2\*\*30\)") for x in (None, -1, np.inf)),
        ({"local_window_size": (None, 0)}, r"as in \(2\*\*30, 0\)"),
        ({"local_window_size": (jnp.int32(4), None)}, r"as in \(left, 2\*\*30\)"),
        ({"bias": np.ones((8, 9), np.int32)}, r"give mask=\(x != 0\) instead"),
        ({"mask": lambda b, h, p, j: j < p}, "goes in mask_mod"),
        ({"mask": "causal"}, "give is_causal=True"),
        ({"mask": np.ones((8, 8), bool)}, "must be the keys' length"),
        ({"key_value_seq_lengths": np.ones((2, 9), bool)}, r"mask\.sum\(-1\)"),
        ({"alibi_slopes": True}, "give each head's slope"),
        ({"query": (2, 4, 64)}, "needs a length dim of 1"),
        ({"precision": "int8"}, '"8bit"'),
        ({"scale": np.ones(4)}, "multiply the query"),
        ({"dropout_rate": 0.5, "dropout_rng": 7}, r"jax\.random\.key\(seed\)"),
    ],
)
def test_error_gives_the_remedy(arguments, remedy):
    with pytest.raises((TypeError, ValueError), match=f"; .*{remedy}"):
        call(**arguments)


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize(
    ("shape", "remedy", "mended"),
    [((2, 9), "[..., None, None, :]", (2, 1, 1, 9)), ((2, 8, 9), "[..., None, :, :]", (2, 1, 8, 9))],
)
def test_remedy_for_a_missing_dim_works(name, shape, remedy, mended):
    dtype = bool if name == "mask" else np.float32
    with pytest.raises(ValueError, match=re.escape(name + remedy)):
        jax.eval_shape(lambda: call(**{name: np.ones(shape, dtype)}))
    assert jax.eval_shape(lambda: call(**{name: np.ones(mended, dtype)})).shape == (2, 8, 4, 64)


@pytest.mark.parametrize(
    "name", ["reproducible", "is_causal", "softcap", "dropout_rate", "broadcast_dropout"]
)
def test_static_option_cannot_be_traced(name):
    with pytest.raises(TypeError, match=f"{name} must be .* known when tracing.* static_argnames"):
        jax.jit(lambda x: call(**{name: x}))(1)


@pytest.mark.parametrize(
    ("heads", "options", "error", "message"),
    [
        (8, {}, ValueError, "8 heads do not split into thirds .* give key_heads"),
        (8, {"key_heads": 3}, ValueError, "8 heads do not split .* key_heads can be 1, 2$"),
        (8, {"key_heads": 4}, ValueError, "key_heads can be 1, 2$"),
        (8, {"key_heads": 0}, ValueError, "key_heads can be 1, 2$"),
        (2, {"key_heads": 1}, ValueError, "it needs 3 or more"),
        (6, {"layout": "BNTH"}, ValueError, "5 heads do not split"),
        (6, {"key_heads": 2.0}, TypeError, "key_heads must be an int"),
        (6, {"key": 0}, TypeError, "takes key from qkv"),
        (6, {"causal": True}, TypeError, "'causal'; did you mean is_causal"),
        (6, {"softmax_scale": 0.5}, TypeError, "has is scale$"),
        (6, {"return_lse": True}, TypeError, "has is return_residual$"),
    ],
)
def test_bad_qkv(heads, options, error, message):
    with pytest.raises(error, match=message):
        jax_fmha.qkv_attention(np.ones((2, 5, heads, 8), np.float32), **options)


@pytest.mark.parametrize("window", [1.5, np.arange(3)])
def test_bad_traced_window(window):
    with pytest.raises(TypeError, match="local_window_size must be an int or a pair of ints, but got a side"):
        jax.jit(lambda x: call(local_window_size=x))(window)


@pytest.mark.parametrize("scale", [2, np.float32(2), jnp.bfloat16(2)])
def test_scale_may_be_any_concrete_number(scale):
    _, residual = call(scale=scale, return_residual=True)
    np.testing.assert_allclose(residual, 2 * 64 + np.log(9), rtol=1e-6)


def test_scale_may_be_traced():
    def residual(scale):
        return call(scale=scale, return_residual=True)[1].mean()

    np.testing.assert_allclose(jax.jit(lambda: residual(1 / jnp.sqrt(64)))(), 8 + np.log(9), rtol=1e-6)
    np.testing.assert_allclose(jax.grad(residual)(0.125), 64, rtol=1e-2)
    with pytest.raises(TypeError, match=r"scale must be a number, but got float32\[4\]"):
        jax.jit(residual)(np.ones(4))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 8, 9), (2, 0, 9), (2, 8, 0), (0, 0, 0)])
def test_empty_arrays(batch, queries, keys):
    operands = [jnp.ones((batch, length, 2, 64), jnp.bfloat16) for length in (queries, keys, keys)]
    (output, residual), pull_back = jax.vjp(
        lambda *x: jax_fmha.attention(*x, return_residual=True), *operands
    )
    np.testing.assert_array_equal(output, np.zeros((batch, queries, 2, 64), jnp.bfloat16), strict=True)
    np.testing.assert_array_equal(residual, np.full((batch, queries, 2), -np.inf, np.float32), strict=True)
    for gradient, operand in zip(
        pull_back((jnp.ones_like(output), jnp.ones_like(residual))), operands, strict=True
    ):
        np.testing.assert_array_equal(gradient, np.zeros_like(operand), strict=True)
