"""Each operation that a `score_mod` may use has JAX's meaning in the kernels, and JAX's derivative.

With one key and a zero query, a row's residual is the function's value. Each head runs one operation, and
each row gives it other operands.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fmha
from tests.support.backends import chosen_implementation

# On a GPU one atom is enough: all run the same scalar code.
implementation = pytest.fixture(
    chosen_implementation,
    name="implementation",
    params=["xla", "standin", pytest.param("cuda:fma", marks=pytest.mark.gpu)],
)


def values_in_attention(operations, rows, implementation):
    """[row, operation], where `operations(row)` gives a list of floats."""
    heads = len(jax.eval_shape(operations, jnp.int32(0)))
    query = jnp.zeros((rows, heads, 8), jnp.float16)

    def score_mod(score, b, h, p, j):
        return lax.select_n(h, *operations(p))

    return jax_fmha.attention(
        query, query[:1], query[:1], score_mod=score_mod, return_residual=True, implementation=implementation
    )[1]


def values_in_plain_jax(operations, rows, _=None):
    return jax.vmap(lambda row: jnp.stack(operations(row)))(jnp.arange(rows, dtype=jnp.int32))


def both_ways(operations, rows, implementation):
    return [
        jax.jit(way, static_argnums=(0, 1, 2))(operations, rows, implementation)
        for way in (values_in_attention, values_in_plain_jax)
    ]


ON_INTEGERS = [
    jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, lax.div, lax.rem, jnp.minimum,
    jnp.maximum, jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, lax.shift_left, lax.shift_right_logical,
    lax.shift_right_arithmetic, jnp.less, jnp.greater_equal, jnp.not_equal, lambda a, b: jnp.abs(a),
    lambda a, b: jnp.sign(a) - ~b, lambda a, b: -(a**3),
]  # fmt: skip


@pytest.mark.parametrize(
    "dtypes", [("int32", "uint8"), ("int8", "uint32"), ("int64", "uint16"), ("uint64", "int16")], ids="-".join
)
@pytest.mark.slow_except("standin-int32-uint8")
def test_integers(dtypes, implementation):
    def operands(dtype):
        ends = np.iinfo(dtype)
        return jnp.array(
            list(
                itertools.product(
                    [x for x in (ends.min, -7, -1, 0, 3, 7, 8, 33, ends.max) if x >= ends.min], repeat=2
                )
            ),
            dtype,
        )

    def operations(row):
        results = (operation(*pairs[row]) for pairs in map(operands, dtypes) for operation in ON_INTEGERS)
        # float32 holds neither all the low bits nor the high ones at once.
        return [y.astype(jnp.float32) for x in results for y in (x, x.astype(jnp.uint16))]

    with jax.enable_x64("64" in dtypes[0]):
        np.testing.assert_array_equal(*both_ways(operations, 81, implementation))


SPECIAL = np.array(
    [np.nan, -np.inf, -3e9, -129.0, -2.5, -0.5, 0.0, 0.3, 1.0, 1.5, 2.5, 300.7, 5e9, np.inf], np.float32
)
EXACT = [
    jnp.minimum, jnp.maximum, jnp.fmod, jnp.less, jnp.less_equal, jnp.not_equal,
    lambda a, b: jnp.clip(a, b, 2.0),
    *(lambda a, _, f=f: f(a) for f in (jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.abs)),
    lambda a, b: jnp.copysign(a, jnp.nan_to_num(b)), lambda a, b: jnp.isfinite(a) ^ jnp.isnan(b),
    *(lambda a, _, x=x: a.astype(x) for x in ("bool", "int8", "uint8", "int32", "uint32")),
    *(lambda a, _, x=x: jnp.floor(a.astype(x)) for x in ("float16", "bfloat16")),
]  # fmt: skip


def test_floats_with_exact_results(implementation):
    pairs = jnp.array(list(itertools.product(SPECIAL, repeat=2)))

    def operations(row):
        results = (operation(*pairs[row]).astype(jnp.float32) for operation in EXACT)
        return [jnp.nan_to_num(x, nan=1234.0, posinf=1e30, neginf=-1e30) for x in results]

    np.testing.assert_array_equal(*both_ways(operations, len(pairs), implementation))


@jax.custom_jvp
def straight_through(x):
    return jnp.round(x)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), *tangents))
SMOOTH = {
    "exponentials": [
        jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log2, jnp.log10, jnp.log1p, jnp.tanh, jnp.sqrt, jnp.cbrt,
        lax.rsqrt, jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu, lax.erf, lax.erfc, jnp.square,
        jnp.reciprocal, lambda x: x**-3, lambda x: x**1.7 + 2**x, lambda x: jax.nn.relu(x - 0.5),
        lambda x: x * lax.stop_gradient(x), straight_through, jax.checkpoint(jnp.square),
        lambda x: lax.cond(x < 0.5, jnp.negative, jnp.square, x),
    ],
    "angles": [
        jnp.sin, jnp.cos, jnp.tan, jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh,
        jnp.arctanh, lambda x: jnp.arccosh(1 + x), lambda x: jnp.arctan2(x, x - 0.5),
    ],
}  # fmt: skip


@pytest.mark.parametrize("group", SMOOTH)
@pytest.mark.slow_except("standin-exponentials")
def test_smooth_functions_and_their_derivatives(group, implementation):
    points = jnp.linspace(0.0625, 0.9375, 15)

    def with_derivatives(way):
        def values(points):
            return way(lambda row: [f(points[row]) for f in SMOOTH[group]], len(points), implementation)

        found, pull_back = jax.vjp(values, points)
        one_at_a_time = jnp.broadcast_to(jnp.eye(found.shape[1])[:, None], (found.shape[1], *found.shape))
        return found, jax.vmap(pull_back)(one_at_a_time)[0]

    ours, plain = (
        jax.jit(with_derivatives, static_argnums=0)(way) for way in (values_in_attention, values_in_plain_jax)
    )
    np.testing.assert_allclose(ours[0], plain[0], rtol=2e-6, atol=2e-7)
    np.testing.assert_allclose(ours[1], plain[1], rtol=1e-3, atol=1e-6)  # As exact as a weight is.


def test_indexing(implementation):
    cube, small = jnp.arange(120.0).reshape(4, 5, 6), jnp.arange(300, dtype=jnp.int16)

    def operations(row):
        i, j = row // 9 - 6, row % 9 - 2  # Some are negative, and some out of range.
        x, y, *_ = cube[i, j]
        pair = jnp.stack([i, j])
        results = [
            cube[i, j, 2], cube[i][j][row % 6], cube[1, :, j][i], cube[i].T[j, 3],
            cube[i].reshape(3, 10)[j, i], cube[i, ::2][j, 1], cube[i, j].sum(), cube[i].max(0)[j],
            cube[:, j, 0].min(), (2 * cube[i] + j)[j, 1], x - 3 * y, pair.prod(), pair[j],
            cube[pair, 1, j].sum(), jnp.take(small, 40 * j, fill_value=-5),
            cube.at[i, j, i].get(mode="fill", fill_value=7), cube.at[i, j, 0].get(mode="clip"),
            small[j.astype(jnp.uint8)], small[(i * 20).astype(jnp.int8) & 127],
            jnp.concatenate([cube[i, 0], cube[0, j]])[row % 13], jnp.split(cube[i, j], [2])[1][j],
            jnp.arange(7)[j], (pair > 0).all(), (pair > 0).any(),
            jnp.take_along_axis(cube[i], jnp.full((5, 1), j % 6), 1)[3, 0],
            lax.dynamic_slice(small, (i * 60,), (30,))[j], jnp.sort(-cube, None)[row],
            cube[i, j] @ cube[j, 2], jnp.pad(cube[i, j], 2)[row % 10],
            lax.pad(cube[i, j], -1.0, [tuple(np.int64([1, 2, 1]))])[row % 14],
            lax.slice(cube[i, j], (1,), (6,), (np.int64(2),))[row % 3],
            jnp.select([i > 0, j > 3], [i, j], -9), (cube[i, j] % 4).argmax(), pair.argmin(),
        ]  # fmt: skip
        return [x.astype(jnp.float32) for x in results]

    np.testing.assert_array_equal(*both_ways(operations, 108, implementation))
