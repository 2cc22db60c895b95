"""64-bit mode: float64 operands run as plain JAX at their own accuracy, and narrower ones as without it."""

import functools

import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import pytest

import jax_fmha
from tests.support import arrays
from tests.support.accuracy import check
from tests.support.attention import paging
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.attention.ring import in_a_ring
from tests.support.backends import both_passes
from tests.support.compare import assert_close


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


normal = functools.partial(arrays.normal, dtype=np.float64)


def assert_float64(got, want, name=""):
    assert got.dtype == np.float64, name
    assert_close(got, want, atol=1e-12, of_largest=1e-12, name=name)


def in_all_bits(x):
    """The cases draw float32, which would hide a rounding to it."""
    is_float = isinstance(x, np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
    return np.asarray(x.astype(np.float64) * (np.pi / 3)) if is_float else x


def assert_like_dense(case, attention=jax_fmha.attention):
    inputs, options = jax.tree.map(in_all_bits, (case.inputs(), case.options()))
    want = dense_attention(*inputs, dtype=np.float64, **options)
    for name, got in both_passes(case, inputs, options, None, attention).items():
        assert_float64(got, want[name], name)


wide = functools.partial(Case, head_dim=8, dtype="float64", heads=(4, 2), residual_gradient=True)
MANY = {"lengths": "qk", "softcap": 2.1, "alibi": True, "sinks": True, "traced_scale": True}
LEARNED = "bias", "sinks", "scale", "alibi_slopes"


@pytest.mark.parametrize(
    "case",
    [
        wide(600, 700, is_causal=True, batch=()),
        wide(20, 30, bias="nts", mask="bts", dropout=0.3, gradients=LEARNED, **MANY),
        wide(24, 24, bias="bt", segments="packed", window=(5, 2), offset="each", sinks=True, scale=0.3),
        wide(20, 30, mods="every-index"),
        wide(3, 0, sinks=True),
        wide(3, 0),
    ],
    ids=str,
)
@pytest.mark.slow_except("24x24x8")
def test_attention_and_its_gradients(case, strict_promotion):
    assert_like_dense(case)


@pytest.mark.slow
def test_ring():
    with jax.default_device("cpu"):
        assert_like_dense(wide(32, 32, is_causal=True, gradients=LEARNED, **MANY), in_a_ring)


def test_paged():
    case = wide(3, 48, lengths="k", is_causal=True)
    inputs = jax.tree.map(in_all_bits, case.inputs())
    operands, options = paging.paged(case, inputs, 16)
    want = dense_attention(*inputs, dtype=np.float64, **case.options() | paging.as_contiguous(case))
    assert_float64(jax_fmha.paged_attention(*operands, **options), want["output"])


def test_merge():
    query, key = normal(5, 2, 8), normal(12, 2, 8, seed=1)
    parts = [jax_fmha.attention(query, x, x, return_residual=True) for x in (key[:4], key[4:])]
    whole = jax_fmha.attention(query, key, key, return_residual=True)
    for got, want in zip(jax_fmha.merge_attention(*zip(*parts, strict=True)), whole, strict=True):
        assert_float64(got, np.asarray(want))


@pytest.mark.slow
def test_derivatives_match_differences():
    def attend(x, bias, scale, sinks):
        return jax_fmha.attention(x, x, x, bias, scale=scale, sinks=sinks, is_causal=True, softcap=3.0)

    operands = normal(5, 2, 4), normal(5, 5, seed=1), normal(seed=2), normal(2, seed=3)
    jax.test_util.check_grads(jax.jit(attend), operands, order=2, eps=1e-5, atol=1e-6, rtol=1e-6)


def test_memory_is_linear():
    def temporary_bytes(length):
        x = jax.ShapeDtypeStruct((length, 1, 8), jnp.float64)
        gradient = jax.jit(jax.grad(lambda x: jax_fmha.attention(x, x, x).sum()))
        return gradient.lower(x).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16384) <= 4 * temporary_bytes(4096)


def test_flax_layer():
    nnx = pytest.importorskip("flax.nnx")
    layer = functools.partial(nnx.MultiHeadAttention, 2, 8, decode=False, param_dtype=jnp.float64)
    ours = layer(rngs=nnx.Rngs(0), attention_fn=jax_fmha.flax.make_attention_fn())
    query, key, value = (np.asarray(part(normal(3, 5, 8))) for part in (ours.query, ours.key, ours.value))
    want = dense_attention(query, key, value, query, query[..., 0], dtype=np.float64)["output"]
    assert_float64(ours(normal(3, 5, 8)), np.asarray(ours.out(want)))


def attend(x, **options):
    return jax_fmha.attention(x, x, x, **options)


def multiply(x, **options):
    return jax_fmha.quantized_matmul(x, jax_fmha.quantize(normal(8, 16, seed=1), "int8"), **options)


@pytest.mark.parametrize("function", [attend, multiply])
def test_cuda_takes_plain_jax_unless_it_is_forced(function):
    x = normal(4, 2, 8)
    lowered = jax.jit(jax.grad(lambda x: function(x).sum())).trace(x).lower(lowering_platforms=("cuda",))
    assert "custom_call @jax_fmha" not in lowered.as_text()
    with pytest.raises(TypeError, match='implementation="cuda" has no kernel for float64; cast'):
        function(x, implementation="cuda")


def test_explain():
    x = normal(4, 2, 8)
    assert str(jax_fmha.explain(x, x, x, device="sm_90")) == "xla: no kernel takes float64"
    with pytest.raises(TypeError, match="no kernel for float64"):
        jax_fmha.explain(x, x, x, device="sm_90", implementation="cuda")


@pytest.mark.parametrize("tokens", [3, 300])
@pytest.mark.parametrize("format", ["nf4", "uint8"])
@pytest.mark.slow_except("nf4-3")
def test_quantized_product(format, tokens, strict_promotion):
    shapes = (96, 40), (tokens, 96), (40,), (tokens, 40)
    kernel, x, bias, d_y = (normal(*shape, seed=seed) for seed, shape in enumerate(shapes))
    weight = jax_fmha.quantize(kernel, format)
    decoded = np.asarray(jax_fmha.dequantize(weight))
    assert decoded.dtype == np.float64
    np.testing.assert_array_equal(decoded, jax_fmha.dequantize(jax_fmha.quantize(np.float32(kernel), format)))
    y, pull_back = jax.vjp(lambda x, bias: jax_fmha.quantized_matmul(x, weight, bias), x, bias)
    for got, want in zip(
        (y, *pull_back(d_y)), (x @ decoded + bias, d_y @ decoded.T, d_y.sum(0)), strict=True
    ):
        assert_float64(got, want)


@pytest.mark.parametrize(
    "options", [{"bias": "nts", "dropout": 0.3, **MANY}, {"mods": "every-index"}], ids=["arrays", "functions"]
)
@pytest.mark.slow_except("xla-arrays")
def test_narrow_attention_is_as_without_the_mode(options, backend):
    case = Case(20, 30, 16, "float16", heads=(4, 2), is_causal=True, segments="packed", **options)
    assert not check(case, backend)


@pytest.mark.slow
def test_narrow_operands_take_wide_options(implementation):
    x, weight = np.float16(normal(5, 2, 16)), jax_fmha.quantize(normal(16, 32, seed=1), "int8")

    @jax.jit
    def results(bias, per_head, scale, length):
        options = {
            "scale": scale,
            "sinks": per_head,
            "alibi_slopes": per_head,
            "key_value_seq_lengths": length,
        }
        return (
            attend(x, bias=bias[:5], implementation=implementation, **options),
            jax_fmha.quantized_matmul(x, weight, bias, implementation=implementation),
            jax_fmha.gemm(
                x, x, bias[:2], alpha=scale, beta=scale, transpose_b=True, implementation=implementation
            ),
        )

    floats = [np.float32(normal(*shape, seed=seed)) for seed, shape in enumerate([(32,), (2,), ()], 2)]
    wide_ones = results(*(np.asarray(x, np.float64) for x in floats), np.int64(4))
    for got, want in zip(wide_ones, results(*floats, np.int32(4)), strict=True):
        np.testing.assert_array_equal(got, want, strict=True)
