"""FP8 operands: their values, scales, derivatives and transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.marks import on_gpu
from tests.support.matrices import FLOAT8, LAYOUTS, assert_matches, drawn, stored
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

E4M3, E5M2 = FLOAT8


def operands(seed, m=16, n=32, k=48):
    rng = np.random.default_rng(seed)
    scales = tuple(rng.uniform(0.5, 2, size).astype(np.float32) for size in (m, n))
    return drawn(rng, (2, m, k), E4M3), drawn(rng, (k, n), E5M2), scales


def scaled_by(scales):
    return lambda x: x * scales[0][:, None] * scales[1]


@pytest.mark.parametrize(
    "forced", ["xla", *on_gpu(*(f"cuda:{x}" for x in ("sm90", "ampere", "volta", "fma")))]
)
@pytest.mark.parametrize("dtype", FLOAT8)
def test_every_value_is_exact(dtype, forced):
    values = np.zeros((256, 16), jnp.dtype(dtype))
    values.view(np.uint8)[:, 5] = np.arange(256)
    ones = np.ones((16, 16), jnp.dtype(E4M3))
    multiply = functools.partial(jax_fmha.gemm, transpose_b=True, out_dtype="float32", implementation=forced)
    for got in (multiply(values, ones)[:, 0], multiply(ones, values)[0]):
        np.testing.assert_array_equal(got, values[:, 5].astype(np.float32))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.slow_except("(False, False)")
def test_linear_layer_of_mixed_dtypes(layout, implementation):
    a, b, scales = operands(0)
    bias = np.linspace(-9, 9, 32, dtype=np.float32)
    *given, flips = stored(a, b, layout)
    got = jax_fmha.gemm(*given, bias, alpha=scales, beta=1, **flips, implementation=implementation)
    assert got.dtype == jnp.bfloat16
    assert_matches(got, a, b, lambda x: scaled_by(scales)(x) + bias)


@pytest.mark.parametrize("forced", ["xla", *on_gpu("cuda")])
def test_highest_sums_in_float32(forced):
    a, b, _ = operands(1, k=256)
    assert_matches(jax_fmha.gemm(a, b, precision="highest", out_dtype="float32", implementation=forced), a, b)


def assert_within_a_rounding(got, want):
    """Of `got`'s dtype, or of bfloat16, to which a cotangent is rounded."""
    error = np.abs(np.asarray(got, np.float32) - want)
    assert (error <= float(jnp.finfo(got.dtype).eps) / 2 * np.abs(want) + 2**-7 * np.abs(want).max()).all()


@pytest.mark.parametrize("has_scales", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS[1:3], ids=str)
@pytest.mark.slow_except("xla-(False, True)-True")
def test_derivatives(layout, has_scales, implementation):
    a, b, scales = operands(2)
    *given, flips = stored(a, b, layout)
    # Beyond the range of FP8, until the scales shrink it.
    cotangent = 2**20 * drawn(np.random.default_rng(2), (2, 16, 32), "float32")
    primals = *given, (scales[0] / 2**20, scales[1]) if has_scales else np.float32(2**-20)

    def plain(a, b, alpha):
        product = jnp.matmul(a.mT if layout[0] else a, (b.mT if layout[1] else b)[None], precision="highest")
        return product * (alpha[0][None, :, None] * alpha[1][None, None] if has_scales else alpha)

    def ours(a, b, alpha):
        return jax_fmha.gemm(a, b, alpha=alpha, out_dtype="float32", **flips, implementation=implementation)

    def both_modes(f, *primals):
        return jax.vjp(f, *primals)[1](cotangent), jax.jvp(f, primals, primals)[1]

    got = jax.jit(functools.partial(both_modes, ours))(*primals)
    want = jax.jit(functools.partial(both_modes, plain))(*jax.tree.map(np.float32, primals))
    assert [x.dtype for x in got[0][:2]] == [a.dtype, b.dtype]
    jax.tree.map(assert_within_a_rounding, got, jax.device_get(want))


@pytest.mark.slow_except("xla")
def test_vmap(implementation):
    a, b, (rows, columns) = operands(3)
    rows = np.stack([rows, -rows])
    got = jax.vmap(lambda a, x: jax_fmha.gemm(a, b, alpha=(x, columns), implementation=implementation))(
        a, rows
    )
    assert_matches(got, a, b, lambda x: x * rows[..., None] * columns)


@pytest.mark.parametrize("kind", ["explicit", "auto"])
@pytest.mark.slow_except("xla-explicit")
def test_shards_of_n_and_k(kind, cpu_implementation):
    a, b, scales = operands(4)
    mesh = programs.mesh_of(jax.devices("cpu"), kind, x=2, y=2)
    shardings = tuple(jax.NamedSharding(mesh, x) for x in (jax.P(None, None, "x"), jax.P("x", "y")))
    multiply = jax.jit(functools.partial(jax_fmha.gemm, alpha=scales, implementation=cpu_implementation))
    assert_matches(multiply(*jax.device_put((a, b), shardings)), a, b, scaled_by(scales))


def test_export_with_a_symbolic_k():
    a, b, scales = operands(5)
    exported = jax.export.export(
        jax.jit(functools.partial(jax_fmha.gemm, alpha=scales)),
        platforms=("cpu", "cuda"),
        disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS,
    )(*jax.export.symbolic_args_specs((a, b), ("_, _, k", "k, _")))
    assert "jax_fmha_dense_product" in exported.mlir_module()
    assert_matches(exported.call(a, b), a, b, scaled_by(scales))


def test_plain_jax_on_an_h100_does_not_sum_in_fp8():
    device = jax.sharding.SingleDeviceSharding(programs.imagined_h100s()[0])
    x = jax.ShapeDtypeStruct((256, 256), jnp.dtype(E4M3), sharding=device)
    multiply = jax.jit(functools.partial(jax_fmha.gemm, transpose_b=True, implementation="xla"))
    lines = multiply.lower(x, x).compile().as_text().splitlines()
    products = [line for line in lines if "__triton" in line or "__cublas" in line]
    assert products and not any("$f8" in line for line in products)
