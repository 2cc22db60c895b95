"""Operands for `gemm`, and the accuracy rule for it."""

import itertools

import jax.numpy as jnp
import numpy as np

from tests.support.attention.dense import to_tf32

ATOMS = {
    "float16": ("sm90", "warp", "ampere", "turing", "volta", "fma"),
    "bfloat16": ("sm90", "ampere", "fma"),
    "float32": ("sm90", "warp", "tf32", "fma"),
    "int8": ("sm90", "warp", "ampere", "turing", "dp4a", "fma"),
    "float64": ("warp", "ampere", "fma"),
    "float8_e4m3fn": ("sm90", "warp", "ampere", "turing", "volta", "fma"),
    "float8_e5m2": ("sm90", "ampere"),
}
FLOAT8 = "float8_e4m3fn", "float8_e5m2"
LAYOUTS = list(itertools.product((False, True), repeat=2))  # Whether a and b are transposed.


def result_dtype(dtype):
    return "int32" if dtype == "int8" else "bfloat16" if dtype in FLOAT8 else dtype


def drawn(rng, shape, dtype):
    return (rng.integers(-128, 128, shape) if dtype == "int8" else rng.standard_normal(shape)).astype(
        jnp.dtype(dtype)
    )


def assert_matches(got, a, b, finish=lambda x: x, tf32=False):
    """`a` and `b` are not transposed. `finish` takes their product to the result."""
    got = np.asarray(got)
    if got.dtype == np.int32:
        return np.testing.assert_array_equal(
            got, finish((a.astype(float) @ b.astype(float)).astype(np.int64)).astype(np.int32)
        )
    is_wide = a.dtype == np.float64
    exact = finish(np.matmul(*(x.astype(np.longdouble if is_wide else np.float64) for x in (a, b))))
    plain = finish(
        np.matmul(*(x if is_wide else (to_tf32 if tf32 else np.float32)(x) for x in (a, b)))
    ).astype(got.dtype)
    summing = np.finfo(np.float64 if is_wide else np.float32).eps
    floor = (float(jnp.finfo(got.dtype).eps) / 2 + 8 * summing) * np.abs(exact).max()
    error, plain_error = (np.abs(x.astype(exact.dtype) - exact).max() for x in (got, plain))
    assert got.shape == exact.shape and error <= 2 * plain_error + floor, (
        f"error {error:.3g}, allowed {2 * plain_error + floor:.3g}"
    )


def stored(a, b, layout):
    operands = (
        np.ascontiguousarray(np.swapaxes(x, -1, -2)) if flip else x
        for x, flip in zip((a, b), layout, strict=True)
    )
    return *operands, {"transpose_a": layout[0], "transpose_b": layout[1]}
