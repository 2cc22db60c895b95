"""The sm90 kernel in TF32, int8 and FP8: each way in for the operands, and each way out for the result."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention.dense import to_tf32
from tests.support.backends import poisoned
from tests.support.matrices import FLOAT8, LAYOUTS, assert_matches, drawn, stored

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("strict_promotion")]

E4M3, E5M2 = FLOAT8
DTYPES = "float32", "int8", E4M3


def multiply(a, b, layout, c=None, alpha=1, **options):
    *operands, flips = stored(a, b, layout)
    function = functools.partial(jax_fmha.gemm, implementation="cuda:sm90", **flips, **options)
    with poisoned():
        scales = {} if alpha == 1 else {"alpha": alpha}
        return np.asarray(jax.jit(function)(*operands, c, **scales))


def small_integers(rng, shape, dtype):
    """Their products and sums are exact in every dtype."""
    return rng.integers(-4, 5, shape).astype(jnp.dtype(dtype))


def exact(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


# Tiles of each width, with tails on every side. In the last, a block has several tiles.
@pytest.mark.parametrize("sizes", [(16, 48, 16), (1296, 1168, 144), (3600, 4112, 592)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtypes", [*((x, x) for x in DTYPES), (E5M2, E4M3)], ids="-".join)
def test_small_integers_are_exact(dtypes, layout, sizes):
    rng, (m, n, k) = np.random.default_rng(0), sizes
    a, b = small_integers(rng, (m, k), dtypes[0]), small_integers(rng, (k, n), dtypes[1])
    got = multiply(a, b, layout, out_dtype=None if a.dtype == np.int8 else "float32")
    np.testing.assert_array_equal(got, exact(a, b))


@pytest.mark.parametrize("k", [16, 2832])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_stores_that_wait_for_the_next_tile(dtype, k):
    rng = np.random.default_rng(6)
    a, b = small_integers(rng, (2, 2040, k), dtype), small_integers(rng, (k, 4084), dtype)
    np.testing.assert_array_equal(multiply(a, b, LAYOUTS[1]), exact(a, b))


@pytest.mark.parametrize(("m", "n", "layout"), [(1, 80, 0), (67, 133, 1), (259, 134, 1), (48, 3, 3)])
@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
def test_a_k_major_operand_has_any_number_of_rows(dtype, m, n, layout):
    rng = np.random.default_rng(1)
    a, b, c = small_integers(rng, (m, 208), dtype), small_integers(rng, (208, n), dtype), np.arange(n) % 7
    got = multiply(a, b, LAYOUTS[layout], c.astype(np.float32), beta=1, out_dtype="float32")
    np.testing.assert_array_equal(got, exact(a, b) + c)


@pytest.mark.parametrize(
    ("out_dtype", "c_shape", "scale_shapes"),
    [
        ("bfloat16", (272,), ((144,), (272,))),
        ("float16", (2, 1, 144, 272), ((), ())),
        ("float32", (3, 144, 1), ((2, 1, 144), (3, 272))),
    ],
    ids=str,
)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", DTYPES)
def test_scales_and_c_in_batches_that_broadcast(dtype, layout, out_dtype, c_shape, scale_shapes):
    rng = np.random.default_rng(2)
    a, b = small_integers(rng, (2, 1, 144, 160), dtype), small_integers(rng, (3, 160, 272), dtype)
    c = small_integers(rng, c_shape, out_dtype)
    rows, columns = (np.float32(2.0 ** rng.integers(-2, 3, shape)) for shape in scale_shapes)
    has_scales = dtype != "float32"
    got = multiply(a, b, layout, c, (rows, columns) if has_scales else 0.5, beta=3, out_dtype=out_dtype)
    factors = np.atleast_1d(rows)[..., None] * np.atleast_1d(columns)[..., None, :] if has_scales else 0.5
    want = (exact(a, b) * factors + 3 * c.astype(np.float32)).astype(got.dtype)
    np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_tf32_rounds_both_operands_to_nearest(layout):
    x, identity = drawn(np.random.default_rng(3), (64, 64), "float32"), np.eye(64, dtype=np.float32)
    x[x.view(np.uint32) % 2**13 == 2**12] = 1  # A tie may go either way.
    np.testing.assert_array_equal(multiply(x, identity, layout), to_tf32(x))
    np.testing.assert_array_equal(multiply(identity, x, layout), to_tf32(x))


@pytest.mark.parametrize("dtype", ["float32", E5M2])
def test_nan_and_infinity_stay_in_their_rows(dtype):
    a, b = np.ones((16, 16), np.float32), np.ones((16, 16), jnp.dtype(dtype))
    a[1, 2], a[2, 3], a[3, 4] = np.nan, np.inf, -np.inf
    a.view(np.uint32)[4:6, 5] = 0x7FFFFFFF, 0x7FC00001  # Rounding must not carry out of a NaN.
    with np.errstate(invalid="ignore"):
        got = multiply(a.astype(b.dtype), b, LAYOUTS[1], out_dtype="float32")
        np.testing.assert_array_equal(got, exact(a, b))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_int32_sums_wrap_round(layout):
    rng = np.random.default_rng(4)
    a, b = drawn(rng, (16, 2**17 + 48), "int8"), drawn(rng, (2**17 + 48, 16), "int8")
    a[0], b[:, 0] = -128, -128
    got = multiply(a, b, layout)
    assert got[0, 0] < 0
    assert_matches(got, a, b)


@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("k", [128, 4096, 65536])
def test_the_error_of_fp8_sums_does_not_grow_with_k(k, mean):
    """The instruction truncates its sums to about 14 bits, up to eight times before each promotion."""
    rng = np.random.default_rng(5)
    a, b = ((mean + rng.standard_normal(shape)).astype(jnp.dtype(E4M3)) for shape in ((64, k), (k, 64)))
    want = a.astype(float) @ b.astype(float)
    got = multiply(a, b, LAYOUTS[1], out_dtype="float32")
    assert np.linalg.norm(got - want) <= 2**-11 * np.linalg.norm(want)
    assert_matches(multiply(a, b, LAYOUTS[1]), a, b)
