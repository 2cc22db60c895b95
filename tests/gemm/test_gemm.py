"""`gemm` matches NumPy for each dtype, layout and atom: integers exactly, and floats by the accuracy rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.backends import poisoned
from tests.support.matrices import ATOMS, FLOAT8, LAYOUTS, assert_matches, drawn, result_dtype, stored
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

# M, N and K: rows of 16 bytes, then of every lesser alignment.
SIZES = [(144, 80, 400), (1, 1, 1), (67, 133, 259), (130, 6, 36), (36, 200, 134)]


def every_kernel():
    for dtype, atom, layout in (
        (x, atom, layout) for x in ATOMS for atom in ("xla", *ATOMS[x]) for layout in LAYOUTS
    ):
        name = f"{dtype}-{atom}-{layout[0]:d}{layout[1]:d}"
        if atom == "xla":
            yield pytest.param(dtype, atom, layout, [SIZES[2]], False, id=f"{name}-67x133x259")
            continue
        run = max(8, 16 // jnp.dtype(dtype).itemsize)  # Makes rows of a multiple of 16 bytes.
        sizes = [
            SIZES[0],
            (run, run, run),
            (4032 + run, 2048 - run, 320 + run),
            *(() if atom == "sm90" else (*SIZES[1:], (2049, 2307, 133))),
        ]
        yield pytest.param(dtype, atom, layout, sizes, False, id=f"{name}-gpu", marks=pytest.mark.gpu)
        if atom not in ("sm90", "warp"):
            for size in SIZES:
                label = "x".join(map(str, size))
                yield pytest.param(dtype, atom, layout, [size], True, id=f"{name}-standin-{label}")


@pytest.mark.parametrize(("dtype", "atom", "layout", "sizes", "on_standin"), list(every_kernel()))
@pytest.mark.exhaustive_for("standin and 1x1x1", "standin and 130x6x36", "standin and 36x200x134")
# Each dtype and atom on unaligned rows, and each layout on aligned ones.
@pytest.mark.slow_except("01 and 67x133x259", "float16-ampere and 144x80x400")
def test_each_dtype_layout_and_atom(dtype, atom, layout, sizes, on_standin, request):
    rng, running = (
        np.random.default_rng(0),
        request.getfixturevalue("standin").as_gpu if on_standin else poisoned,
    )
    tf32 = dtype == "float32" and atom in ("sm90", "warp", "tf32")
    options = {
        "implementation": atom if atom == "xla" else f"cuda:{atom}",
        "precision": None if tf32 or dtype in FLOAT8 else "highest",
    }
    for rows, columns, depth in sizes:
        if dtype == "float64" and rows > 2000:
            depth = 20  # The reference is slow.
        a, b = drawn(rng, (rows, depth), dtype), drawn(rng, (depth, columns), dtype)
        *operands, flips = stored(a, b, layout)
        with jax.enable_x64(dtype == "float64"), running() as calls:
            got = jax.jit(functools.partial(jax_fmha.gemm, **flips, **options))(*operands)
        assert len(calls) == (atom != "xla") and got.dtype == result_dtype(dtype)
        assert_matches(got, a, b, tf32=tf32)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float64"])
@pytest.mark.slow_except("bfloat16")
def test_the_largest_tiles_in_batches_that_broadcast(dtype, implementation):
    rng = np.random.default_rng(1)
    a, b = drawn(rng, (12, 1, 250, 16), dtype), drawn(rng, (11, 16, 112), dtype)
    with jax.enable_x64(dtype == "float64"):
        got = jax_fmha.gemm(a, b, implementation=implementation.replace("ampere", "warp"))
    assert_matches(got, a, b)


@pytest.mark.parametrize(
    ("dtype", "c_type", "out_dtype", "alpha", "beta"),
    [
        ("float16", ((2, 40, 72), "float32"), "float16", 0.5, -2.0),
        ("int8", ((40, 1), "int32"), None, 2**20 + 1, -3.0),
        ("bfloat16", ((72,), "bfloat16"), "float32", np.float32(-1.5), 1),
        ("float64", ((), "float64"), None, 1 / 3, 1 / 7),
        ("int8", ((72,), "float16"), "float32", 0.01, 4.0),
    ],
    ids=str,
)
@pytest.mark.slow_except("xla", "float16-0.5")
def test_alpha_beta_and_c(dtype, c_type, out_dtype, alpha, beta, implementation):
    rng = np.random.default_rng(2)
    a, b, c = drawn(rng, (2, 40, 48), dtype), drawn(rng, (48, 72), dtype), np.asarray(drawn(rng, *c_type))
    with jax.enable_x64(dtype == "float64"):
        got = jax_fmha.gemm(
            a, b, c, alpha=alpha, beta=beta, out_dtype=out_dtype, implementation=implementation
        )
    assert_matches(got, a, b, lambda x: x.dtype.type(alpha) * x + x.dtype.type(beta) * c.astype(x.dtype))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.slow_except("(False, True)")
def test_int8_linear_layer(layout, implementation):
    rng = np.random.default_rng(3)
    a, b, bias = drawn(rng, (2, 50, 64), "int8"), drawn(rng, (64, 40), "int8"), drawn(rng, (40,), "float32")
    rows, columns = (rng.uniform(0.001, 0.02, shape).astype(np.float32) for shape in ((2, 50, 1), (40,)))
    *operands, flips = stored(a, b, layout)
    got = jax_fmha.gemm(
        *operands, bias, alpha=(rows, columns), beta=1, **flips, implementation=implementation
    )
    assert got.dtype == jnp.bfloat16
    assert_matches(got, a, b, lambda x: x * rows * columns + bias)


def beyond_int32(depth):
    """Operands, of which one pair of a row and a column has the largest sum that there is."""
    rng = np.random.default_rng(7)
    a, b = drawn(rng, (3, depth), "int8"), drawn(rng, (depth, 2), "int8")
    a[0], b[:, 0] = -128, -128
    return a, b


@pytest.mark.parametrize(("depth", "layout"), [(2**17, LAYOUTS[1]), (2**18 + 5, LAYOUTS[2])], ids=str)
@pytest.mark.slow_except("131072")
def test_int8_sums_do_not_wrap_round_in_a_float_result(depth, layout, implementation):
    a, b = beyond_int32(depth)
    rows, columns = np.float32([[1e-3], [2e-3], [3e-3]]), np.float32([1e-3, 0.5e-3])
    *operands, flips = stored(a, b, layout)
    got = jax_fmha.gemm(
        *operands,
        7,
        alpha=(rows, columns),
        beta=1,
        out_dtype="float16",
        **flips,
        implementation=implementation,
    )
    assert_matches(got, a, b, lambda x: x * rows * columns + 7)


def test_int8_sums_do_not_wrap_round_over_shards_or_a_symbolic_depth():
    a, b = beyond_int32(2**17)
    multiply = jax.jit(functools.partial(jax_fmha.gemm, out_dtype="float32"))
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    specs = tuple(jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "x"), jax.P("x")))
    assert_matches(multiply(*jax.device_put((a, b), specs)), a, b)
    exported = jax.export.export(multiply, disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)(
        *jax.export.symbolic_args_specs((a, b), ("_, k", "k, _"))
    )
    for depth in (2**17, 40):
        assert_matches(exported.call(a[:, :depth], b[:depth]), a[:, :depth], b[:depth])


@pytest.mark.parametrize(("size", "alpha"), [(1e-3, 1e6), (300, 1e-9)])
@pytest.mark.slow_except("0.001")
def test_alpha_and_sums_beyond_the_range_of_float16(size, alpha, implementation):
    a, b = (
        drawn(np.random.default_rng(8), shape, "float16") * np.float16(size) for shape in ((8, 64), (64, 8))
    )
    assert_matches(jax_fmha.gemm(a, b, alpha=alpha, implementation=implementation), a, b, lambda x: alpha * x)


def test_c_is_not_read_when_beta_is_zero_and_empty_arrays(implementation):
    a, multiply = np.ones((3, 0), np.float16), functools.partial(jax_fmha.gemm, implementation=implementation)
    np.testing.assert_array_equal(multiply(a, a.T, np.full((3, 3), np.nan, np.float16)), np.zeros((3, 3)))
    np.testing.assert_array_equal(multiply(a, a.T, np.ones(3, np.float16), beta=2), np.full((3, 3), 2))
    assert multiply(a.T, np.ones((3, 5), np.float16)).shape == (0, 5)


def plain(a, b, c, *, alpha, beta, transpose_a=False, transpose_b=False, **_):
    return (
        alpha
        * jnp.matmul(a.mT if transpose_a else a, b[None].mT if transpose_b else b[None], precision="highest")
        + beta * c
    )


def loss(f, **options):
    return lambda a, b, c, alpha, beta: jnp.sin(
        f(a, b, c, alpha=alpha, beta=beta, precision="highest", **options)
    ).sum()


def gradient(f):
    return jax.grad(f, range(5))


TRANSFORMATIONS = {
    "grad": gradient,
    "jvp": lambda f: lambda *x: jax.jvp(f, x, tuple(y / 2 for y in x))[1],
    "vmap-of-grad": lambda f: (
        lambda a, b, c, alpha, beta: jax.vmap(gradient(f), (None, 0, None, 0, None))(
            a, jnp.stack([b, -b]), c, jnp.stack([alpha, beta]), beta
        )
    ),
    "second": lambda f: gradient(lambda *x: sum(jnp.sin(g).sum() for g in gradient(f)(*x))),
}


@pytest.mark.parametrize(
    ("name", "layout"),
    [*(("grad", x) for x in LAYOUTS), *((x, LAYOUTS[1]) for x in list(TRANSFORMATIONS)[1:])],
    ids=str,
)
@pytest.mark.slow_except("grad-(False, True)", "xla-jvp")
def test_derivatives(name, layout, implementation):
    rng = np.random.default_rng(4)
    *operands, flips = stored(drawn(rng, (3, 4, 8), "float32"), drawn(rng, (8, 12), "float32"), layout)
    arguments = *operands, drawn(rng, (1, 1, 12), "float32"), jnp.float32(0.3), jnp.float32(-0.7)
    options = flips | {"implementation": implementation.replace("ampere", "fma")}
    got, want = (
        jax.jit(TRANSFORMATIONS[name](loss(f, **options)))(*arguments) for f in (jax_fmha.gemm, plain)
    )
    for x, y in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4 * np.abs(y).max())


def test_float16_operands_take_a_cotangent_beyond_their_range():
    ones = jnp.ones((2, 2), jnp.float16)
    gradient = jax.grad(lambda a: 1e5 * jax_fmha.gemm(a, ones, alpha=1e-3, out_dtype="float32").sum())(ones)
    np.testing.assert_allclose(gradient, np.full((2, 2), 200), rtol=1e-3)


@pytest.mark.parametrize(
    ("rows", "columns"), [((2, 3, 1), (5, 1)), ((2, 1, 1), (1, 1, 5)), ((1,), ()), ((3,), (2, 5))]
)
def test_shapes_of_int8_scales(rows, columns):
    a, b = np.ones((2, 3, 4), np.int8), np.ones((5, 4), np.int8)
    scales = [np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + 2 for shape in (rows, columns)]
    got = jax_fmha.gemm(a, b, alpha=scales, transpose_b=True, out_dtype="float32", implementation="xla")
    by_row = scales[0] if len(rows) == 3 else scales[0][:, None]
    np.testing.assert_array_equal(
        got, np.broadcast_to(4 * by_row * scales[1].reshape(-1, 1, 5 if columns else 1), (2, 3, 5))
    )


def test_shards_of_k_are_added_before_rounding_and_before_c():
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    a = jax.device_put(np.float16([[300, 1, -300, 0]]), jax.NamedSharding(mesh, jax.P(None, "x")))
    b = jax.device_put(np.float16([[300], [1], [300], [0]]), jax.NamedSharding(mesh, jax.P("x")))
    assert jax_fmha.gemm(a, b, 5, beta=2) == 11


def test_gradients_of_int8_scales():
    a, b = (drawn(np.random.default_rng(5), shape, "int8") for shape in ((3, 8), (8, 5)))
    scales, sums = (jnp.full(3, 0.5), jnp.full(5, 2.0)), a.astype(float) @ b.astype(float)
    rows, columns = jax.grad(
        lambda x: jax_fmha.gemm(a, b, alpha=x, out_dtype="float32", implementation="xla").sum()
    )(scales)
    np.testing.assert_array_equal(
        np.concatenate([rows, columns]), np.concatenate([2 * sums.sum(1), sums.sum(0) / 2])
    )


@pytest.mark.parametrize(
    "specs", [(("x",), ()), ((None, "x"), (None, "y")), ((None, None, "x"), ("x",))], ids=str
)
def test_explicit_axes(specs):
    mesh, rng = programs.mesh_of(jax.devices("cpu"), "explicit", x=2, y=2), np.random.default_rng(6)
    operands = drawn(rng, (2, 4, 8), "float32"), drawn(rng, (8, 6), "float32")

    def both_passes(a, b):
        result, pull_back = jax.vjp(functools.partial(jax_fmha.gemm, alpha=2.0, precision="highest"), a, b)
        return result, *pull_back(result)

    sharded = (
        jax.device_put(x, jax.NamedSharding(mesh, jax.P(*spec)))
        for x, spec in zip(operands, specs, strict=True)
    )
    for got, want in zip(jax.jit(both_passes)(*sharded), both_passes(*operands), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_no_layout_is_copied_in_either_pass(layout):
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=2)
    x = jax.ShapeDtypeStruct((4, 512, 512), "bfloat16", sharding=jax.NamedSharding(mesh, jax.P("x")))

    def both_passes(a, b, cotangent):
        result, pull_back = jax.vjp(
            functools.partial(jax_fmha.gemm, transpose_a=layout[0], transpose_b=layout[1]), a, b
        )
        return result, pull_back(cotangent)

    text = jax.jit(both_passes).lower(x, x, x).compile().as_text()
    assert programs.kernel_calls(text) == {"product": 3}
    assert not programs.copied_operands(text, slice(2)) and not programs.collectives(text)


def test_portable_int8_on_an_h100_avoids_xlas_int8_kernels():
    device = jax.sharding.SingleDeviceSharding(programs.imagined_h100s()[0])
    x = jax.ShapeDtypeStruct((48, 48), "int8", sharding=device)
    assert (
        "__triton"
        in jax.jit(functools.partial(jnp.dot, preferred_element_type="int32")).lower(x, x).compile().as_text()
    )
    text = jax.jit(functools.partial(jax_fmha.gemm, implementation="xla")).lower(x, x).compile().as_text()
    assert "__triton" not in text and "__cublas" not in text


HALF, BYTES = np.ones((4, 4), np.float16), np.ones((4, 4), np.int8)


@pytest.mark.parametrize(
    ("operands", "options", "message"),
    [
        ((HALF, BYTES), {}, "b must have a's dtype, float16, but got int8"),
        ((HALF.astype(FLOAT8[0]), BYTES), {}, "b must have an FP8 dtype, as a has, but got int8"),
        ((HALF.astype(FLOAT8[0]),) * 2, {"out_dtype": FLOAT8[0]}, "out_dtype must be one of float16"),
        ((HALF.astype(np.int32), HALF), {}, "a must be one of float16, .* but got int32"),
        ((HALF[0], HALF), {}, "a must have two dims or more"),
        (("a", HALF), {}, "a must be an array, but got str"),
        ((HALF, HALF[:3]), {}, r"b must have shape \[..., 4, N\]"),
        ((np.stack([HALF] * 2), np.stack([HALF] * 3)), {}, "the batch dims of a and b must broadcast"),
        ((HALF, HALF), {"beta": 1}, "beta must be 0 when there is no c"),
        ((HALF, HALF, HALF[:3]), {"beta": 1}, r"c must broadcast to \(4, 4\)"),
        ((BYTES, BYTES, HALF), {"beta": 1}, "c must be one of int32"),
        ((BYTES, BYTES), {"alpha": 0.5}, "alpha must be an int32 for an int32 result"),
        ((HALF, HALF), {"alpha": (1.0, 1.0)}, "alpha must be a number or, for int8 and FP8, a pair"),
        ((HALF, HALF), {"alpha": HALF[0]}, "alpha must be a number"),
        ((BYTES, BYTES), {"alpha": (HALF[0, :3], 1.0)}, r"alpha\[0\] must be a number or have shape"),
        ((HALF, HALF), {"out_dtype": "int32"}, "out_dtype must be one of float16"),
        ((HALF, HALF), {"implementation": "cuda:dp4a"}, "takes only int8"),
        ((HALF, HALF), {"implementation": "cuda:sm90"}, "a multiple of 8 values"),
        ((BYTES, BYTES), {"implementation": "cuda:sm90"}, "a multiple of 16 values"),
        (
            (HALF.astype(np.float32),) * 2,
            {"implementation": "cuda:sm90", "precision": "highest"},
            'only below precision="highest"',
        ),
        (
            (np.ones((2, 1) * 5 + (4, 4), np.float16), np.ones((2, 2) * 5 + (4, 4), np.float16)),
            {"implementation": "cuda"},
            "batch dims fall in up to 4 runs",
        ),
    ],
    ids=lambda x: x[:24] if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(operands, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fmha.gemm(*operands, **options)


def test_traced_flag_and_quantized_weight_get_their_remedies():
    with pytest.raises(TypeError, match=r"transpose_b must be a bool .* static_argnames"):
        jax.jit(jax_fmha.gemm)(HALF, HALF, transpose_b=True)
    with pytest.raises(TypeError, match="multiply by it with quantized_matmul"):
        jax_fmha.gemm(HALF, jax.eval_shape(jax_fmha.quantize, HALF))
