"""JAX's debugging modes: `debug_nans`, `debug_infs` and `disable_jit`."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention.ring import in_a_ring

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 32, 2, 16)).astype(np.float16)
KERNEL = RNG.standard_normal((16, 32)).astype(np.float16)
KERNEL[:, 0] = 0  # Its scale is zero.
TABLE, LENGTHS = np.int32([[1], [0]]), np.int32([20, 32])


def with_value(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def gradient(function):
    def of(x, **options):
        y, pull_back = jax.vjp(functools.partial(function, **options), x)
        return pull_back(jnp.ones_like(y))[0]

    return of


def tangent(function):
    return lambda x, **options: jax.jvp(functools.partial(function, **options), (x,), (x,))[1]


def attend(x, **options):
    return jax_fmha.attention(x, x, x, **options)


def paged(x, **options):
    return jax_fmha.paged_attention(x[:, :1], x, x, TABLE, LENGTHS, **options)


def merge(x, **_):
    return jax_fmha.merge_attention([X, X], [x[..., 0], x[..., 1]])[0]


def multiply(x, **options):
    return jax_fmha.quantized_matmul(x, jax_fmha.quantize(KERNEL, "int8"), **options)


def gemm(x, **options):
    return jax_fmha.gemm(x, KERNEL.astype(x.dtype), **options)


def quantize(x, format, **_):
    return jax_fmha.dequantize(jax_fmha.quantize(x.reshape(32, 64), format))


# Each makes a NaN of its own from infinities in a row of x.
OPERATIONS = {
    "attention": attend,
    "gradient": gradient(attend),
    "tangent": tangent(attend),
    "second-derivative": gradient(gradient(attend)),
    "paged": paged,
    "merge": merge,
    "quantized_matmul": multiply,
    "gemm": gemm,
    **{name: functools.partial(quantize, format=name) for name in ("nf4", "int8", "uint4")},
}
INFINITE = with_value(X, (0, 0), np.inf)
eager_and_jit = pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])


@eager_and_jit
@pytest.mark.parametrize("name", OPERATIONS)
@pytest.mark.slow_except("attention", "quantized_matmul")
def test_debug_nans_raises_for_a_nan_only(name, transform):
    function = transform(lambda x: OPERATIONS[name](x))
    clean, infinite = jax.device_put((X, INFINITE))
    with jax.debug_nans():
        assert np.isfinite(function(clean)).all()
        for _ in range(2):  # A program that is already compiled takes another way through JAX.
            with pytest.raises(FloatingPointError, match=r"invalid value \(nan\)"):
                function(infinite)


@eager_and_jit
@pytest.mark.parametrize("function", [attend, multiply, gemm])
@pytest.mark.slow_except("attend-jit")
def test_nan_of_the_backward_pass_is_blamed_on_it(function, transform, implementation):
    def d_x(x, d_y):
        return jax.vjp(functools.partial(function, implementation=implementation), x)[1](d_y)

    d_y = np.full(jax.eval_shape(function, X).shape, np.inf, np.float16)
    with jax.debug_nans(), pytest.raises(FloatingPointError, match=r"\(nan\) encountered in jax_fmha_"):
        transform(d_x)(X, d_y)


@eager_and_jit
@pytest.mark.parametrize("derivative", [lambda f: f, gradient], ids=["output", "gradient"])
@pytest.mark.slow
def test_ring(derivative, transform):
    function = transform(derivative(lambda x: in_a_ring(x, x, x, is_causal=True, query_seq_lengths=20)))
    with jax.default_device("cpu"), jax.debug_nans():
        with jax.debug_infs():
            assert np.isfinite(function(X)).all()
        with pytest.raises(FloatingPointError):
            function(INFINITE)


# Each has rows with no key, whose residual is -inf.
EMPTY_ROWS = {
    "padding": {"query_seq_lengths": LENGTHS, "key_value_seq_lengths": LENGTHS},
    "mask": {"mask": np.tri(32, k=-4, dtype=bool)},
    "bias": {"bias": with_value(np.zeros((32, 32), np.float32), 3, -np.inf)},
    "sinks-and-dropout": {
        "query_seq_lengths": LENGTHS,
        "sinks": np.float32([1, 2]),
        "dropout_rate": 0.5,
        "dropout_rng": np.uint32([1, 2]),
    },
}
DERIVATIVES = {
    "output": lambda f: f,
    "gradient": gradient,
    "tangent": tangent,
    "jit-of-gradient": lambda f: jax.jit(gradient(f)),
    "gradient-of-jit": lambda f: gradient(jax.jit(f)),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", EMPTY_ROWS)
@pytest.mark.slow_except("padding-gradient-of-jit")
def test_row_with_no_key_raises_nothing(name, derivative, implementation):
    given = jax.tree.map(lambda x: jnp.asarray(x) if np.ndim(x) else x, EMPTY_ROWS[name])

    def run():
        options = given | {"implementation": implementation, "reproducible": True}
        return DERIVATIVES[derivative](lambda x: attend(x, **options))(X)

    want = run()
    with jax.debug_nans(), jax.debug_infs():
        got = run()
    np.testing.assert_allclose(got, want, atol=2e-3 * abs(want).max())  # XLA fuses the two differently.


def test_explain_is_the_same():
    with jax.debug_nans(), jax.debug_infs():
        explanation = jax_fmha.explain(X, X, X, device="sm_90")
    assert explanation == jax_fmha.explain(X, X, X, device="sm_90")


def test_part_with_no_key_merges_and_raises_nothing():
    residuals = jnp.float32([X[..., 0], np.full(X.shape[:-1], -np.inf)])
    with jax.debug_nans(), jax.debug_infs():
        np.testing.assert_array_equal(jax_fmha.merge_attention(np.stack([X, 0 * X]), residuals)[0], X)
        d_residuals = jax.grad(lambda x: jax_fmha.merge_attention([X, 0 * X], x)[1].sum())(residuals)
    np.testing.assert_allclose(d_residuals.mean((1, 2, 3)), [1, 0], rtol=1e-6)


@eager_and_jit
@pytest.mark.slow
def test_nan_in_padding_raises_nothing(transform, implementation):
    def padded(x):
        return attend(x, **EMPTY_ROWS["padding"], implementation=implementation, reproducible=True)

    def in_pages(x):
        return paged(x, implementation=implementation)

    for function, garbage in (
        (padded, (0, slice(20, None))),
        (gradient(padded), (0, 31)),
        (in_pages, (1, 25)),
    ):
        want, x = transform(function)(X), jnp.asarray(with_value(X, garbage, np.nan))
        with jax.debug_nans():
            np.testing.assert_array_equal(transform(function)(x), want)


@eager_and_jit
def test_debug_infs_raises_for_an_infinite_result(transform, implementation):
    def dropping(x, **options):
        return jax_fmha.attention(X, X, x, dropout_rate=0.5, dropout_rng=np.uint32([1, 2]), **options)

    large = np.full_like(X, 6e4)
    for function in (dropping, multiply, gemm):
        with jax.debug_infs(), pytest.raises(FloatingPointError, match=r"invalid value \(inf\)"):
            transform(functools.partial(function, implementation=implementation))(large)


def test_global_flag_still_checks_compiled_programs_after_a_call():
    """Leaving `with jax.debug_nans(False)` would switch that off for good."""
    program = """
import jax, jax.numpy as jnp, jax_fmha
jax.config.update("jax_debug_nans", True)
x, divide = jnp.ones((1, 8, 1, 8)), jax.jit(lambda x: x / x)
divide(jax_fmha.attention(x, x, x))
divide(x - x)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "FloatingPointError: invalid value (nan) encountered in div" in process.stderr


def round_trip(x):
    weight = jax_fmha.quantize(x.reshape(32, 64), "nf4")
    (weight,) = jax_fmha.from_state_dict(jax_fmha.to_state_dict({"w": weight})).values()
    return jax_fmha.dequantize(weight)


def imported(x):
    table = np.linspace(-1, 1, 16)
    codes = np.arange(256, dtype=np.uint8)
    weight = jax_fmha.QuantizedWeight.from_flat_blocks(
        codes, x[0, 0, 0], table, shape=(32, 16), block_size=32
    )
    return jax_fmha.quantized_matmul(x, weight)


WITHOUT_JIT = OPERATIONS | {
    "functions": gradient(lambda x: attend(x, score_mod=lambda s, b, h, p, j: s * x[0, j, h, 0])),
    "product-gradient": gradient(multiply),
    "gemm-gradient": gradient(gemm),
    "own-table": functools.partial(quantize, format=np.linspace(-1, 1, 16)),
    "state-dict": round_trip,
    "flat-blocks": imported,
    "ring": lambda x: in_a_ring(*jax.device_get([x] * 3), is_causal=True),
}


@pytest.mark.parametrize("name", WITHOUT_JIT)
@jax.default_matmul_precision("highest")
@pytest.mark.slow_except("attention", "gemm", "nf4")
def test_disable_jit_changes_no_result(name):
    x = jnp.asarray(X, jnp.float32)
    with jax.disable_jit(), jax.debug_nans():
        got = np.asarray(WITHOUT_JIT[name](x))
    want = np.asarray(WITHOUT_JIT[name](x))
    np.testing.assert_allclose(got, want, atol=1e-5 * abs(want).max())
