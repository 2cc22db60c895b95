"""`quantized_matmul` under JAX's transformations, with the kernels where there is a GPU."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import quantized_matmul
from tests.quantized.weights import by_definition, random_weight
from tests.support import products
from tests.support.products import Product

pytestmark = pytest.mark.usefixtures("strict_promotion")

CASE = Product(6, 96, 96, "uint8", 32, bias="float32")


def dense(x, weight, bias=None):
    y = jnp.matmul(x.astype(jnp.float32), jax_fmha.dequantize(weight, jnp.float32), precision="highest")
    return (y if bias is None else y + jnp.broadcast_to(bias, y.shape)).astype(x.dtype)


def assert_like_dense(program, *arguments):
    """`program(multiply, *arguments)` gives the same with either product."""
    got, want = (jax.jit(program, static_argnums=0)(f, *arguments) for f in (quantized_matmul, dense))
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= 2e-3 * np.linalg.norm(b) > 0


def stacked(*shape, case=CASE):
    """x, the weight and the bias, each with these leading dims."""
    each = [dataclasses.replace(case, seed=i).operands()[:3] for i in range(np.prod(shape))]
    return jax.tree.map(lambda *arrays: np.stack(arrays).reshape(*shape, *arrays[0].shape), *each)


def loss(y):
    return jnp.mean(jnp.square(y.astype(jnp.float32)))


@pytest.mark.parametrize("shape", [(96,), (2, 3, 96)])
def test_gradients_of_x_and_the_bias(shape):
    x, weight, bias, _ = CASE.operands()
    x = x.ravel()[: np.prod(shape)].reshape(shape)
    assert_like_dense(
        lambda f, x, bias: jax.value_and_grad(lambda *a: loss(f(a[0], weight, a[1])), (0, 1))(x, bias),
        x,
        bias,
    )


def test_gradient_of_the_bias_alone_is_summed_in_float32():
    x, weight, bias, _ = Product(1000, 32, 16, dtype="bfloat16", bias="float32").operands()
    gradient = jax.grad(lambda bias: quantized_matmul(x, weight, bias).astype(jnp.float32).sum())(bias)
    np.testing.assert_array_equal(gradient, 1000)


@pytest.mark.parametrize("format", ["uint8", "nf4"])
def test_scales_offsets_and_tables_get_their_true_gradients(format):
    x, weight, _, _ = dataclasses.replace(CASE, format=format).operands()
    names = [name for name in ("scales", "offsets", "table") if getattr(weight, name) is not None]
    floats = {name: getattr(weight, name).astype(jnp.float32) for name in names}
    assert_like_dense(lambda f: jax.grad(lambda a: loss(f(x, dataclasses.replace(weight, **a))))(floats))


def test_forward_mode_and_second_derivatives():
    x, weight, bias, d_x = CASE.operands()

    def program(f):
        gradient = jax.grad(lambda x: loss(f(x, weight, bias)))
        return jax.jvp(lambda *a: f(a[0], weight, a[1]), (x, bias), (d_x, bias)), jax.jvp(
            gradient, (x,), (d_x,)
        )

    assert_like_dense(program)


@pytest.mark.parametrize("axes", [(0, None, None), (0, 0, 0), (None, 0, None), (None, None, 0), (1, 0, None)])
def test_vmap_with_its_gradient(axes):
    def placed(operand, axis):
        return jax.tree.map(lambda a: a[0] if axis is None else np.moveaxis(a, 0, axis), operand)

    def program(f, x, weight, bias):
        y, pull_back = jax.vjp(lambda x, bias: jax.vmap(f, axes)(x, weight, bias), x, bias)
        return y, pull_back(y)

    assert_like_dense(
        program, *map(placed, stacked(3, case=dataclasses.replace(CASE, format="flat4", block_size=64)), axes)
    )


def test_nested_vmap():
    x, weight, bias = stacked(2, 3)
    experts = jax.tree.map(lambda a: a[0], weight)
    assert_like_dense(lambda f: jax.vmap(jax.vmap(f))(x, weight, bias))
    assert_like_dense(lambda f: jax.vmap(jax.vmap(f), (0, None))(x, experts))
    assert_like_dense(
        lambda f: jax.vmap(
            jax.vmap(f, (None, 0)),
            (
                0,
                None,
            ),
        )(x[:, 0], experts)
    )
    assert_like_dense(
        lambda f: jax.vmap(jax.vmap(f, (None, 0, None)), (None, None, 0))(x[0, 0], experts, bias[0])
    )


def test_scan_over_layers_with_its_gradient():
    x, weights, _ = stacked(3)

    def program(f, x):
        layer = jax.checkpoint(lambda x, weight: (f(x, weight) / 8, None))
        return jax.value_and_grad(lambda x: 100 * loss(jax.lax.scan(layer, x, weights)[0]))(x)

    assert_like_dense(program, x[0])


RARER = ["fp8", "mxfp4", "nvfp4", "int8+zeros", "int4+zeros+order"]


@pytest.mark.parametrize("kind", RARER)
@pytest.mark.parametrize("tokens", [6, 300])
@pytest.mark.slow_except("6-nvfp4", "6-int4+zeros+order")
def test_float_formats_zero_points_and_input_orders(kind, tokens):
    x, _, bias, d_y = Product(tokens, 75, 37, bias="float32").operands()
    weight = random_weight(kind, 75, 37)
    with jax.debug_nans():  # The tables of 8-bit floats hold NaN.
        y, pull_back = jax.vjp(lambda x, bias: quantized_matmul(x, weight, bias), x, bias)
        y, d_x, d_bias = jax.device_get((y, *pull_back(d_y)))
    assert not products.violation(y, x, by_definition(weight), bias)
    assert not products.violation(d_x, d_y, by_definition(weight).T)
    np.testing.assert_allclose(d_bias, d_y.sum(0, np.float64), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "field"), [("fp8", "scales"), ("nvfp4", "output_scales"), ("int4+zeros+order", "scales")]
)
@pytest.mark.slow_except("nvfp4")
def test_their_float_scales_get_their_true_gradients(kind, field):
    x, weight = CASE.operands()[0], random_weight(kind, 96, 96)
    assert_like_dense(
        lambda f, scales: jax.grad(lambda a: loss(f(x, dataclasses.replace(weight, **{field: a}))))(scales),
        np.float32(getattr(weight, field)),
    )


@pytest.mark.parametrize("kind", ["nvfp4", "int4+zeros+order"])
@pytest.mark.slow_except("int4+zeros+order")
def test_their_stacks_under_vmap_and_scan(kind):
    def program(f, x, weights):
        def total(x):
            mapped = jax.vmap(f)(x, weights), jax.vmap(f, (None, 0))(x[0], weights)
            scanned, _ = jax.lax.scan(lambda x, weight: (f(x, weight) / 8, None), x, weights)
            return sum(map(loss, mapped)) + 100 * loss(scanned), (mapped, scanned)

        return jax.grad(total, has_aux=True)(x)

    assert_like_dense(program, stacked(3)[0], random_weight(kind, 3, 96, 96))


@pytest.mark.parametrize("tokens", [6, 300])
def test_shared_x_gets_the_gradient_of_every_shards_weight(tokens):
    x, weights, _ = stacked(2, case=dataclasses.replace(CASE, tokens=tokens))

    def own_loss(x, weights):
        return loss(quantized_matmul(x, jax.tree.map(lambda a: a[0], weights)))[None]

    mesh = jax.sharding.AbstractMesh((2,), ("shards",), (jax.sharding.AxisType.Auto,))
    sharded = jax.shard_map(
        own_loss, mesh=mesh, in_specs=(jax.P(), jax.P("shards")), out_specs=jax.P("shards")
    )
    traced = jax.jit(jax.grad(lambda x: sharded(x, weights).sum())).trace(x[0])
    for platform in ("cpu", "cuda"):
        assert "all_reduce" in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(("shape", "outputs"), [((0, 32), 16), ((2, 0, 32), 16), ((3, 0), 16), ((3, 32), 0)])
def test_empty_arrays(shape, outputs):
    weight = jax_fmha.quantize(np.ones((shape[-1], outputs), np.float32), "nf4")
    x, bias = jnp.ones(shape, jnp.bfloat16), jnp.arange(outputs, dtype=jnp.bfloat16)
    y, pull_back = jax.vjp(lambda x: quantized_matmul(x, weight, bias), x)
    np.testing.assert_array_equal(y, np.broadcast_to(bias, (*shape[:-1], outputs)), strict=True)
    np.testing.assert_array_equal(pull_back(y)[0], np.zeros_like(x), strict=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"x": np.ones((2, 96), np.int32)},
            TypeError,
            "x must be float16, bfloat16, float32 or float64, but got int32",
        ),
        (
            {"x": np.ones((96, 2), np.float16)},
            ValueError,
            r"x must have shape \[..., 96\].*but got \(96, 2\)",
        ),
        ({"x": np.float16(1)}, ValueError, r"x must have shape .* but got \(\)"),
        ({"w": np.ones((96, 96), np.float16)}, TypeError, "w must be a QuantizedWeight"),
        ({"w": lambda: stacked(2)[1]}, ValueError, r"but got \(2, 96, 96\); use jax.vmap"),
        (
            {"bias": np.ones((1, 96), np.float16)},
            ValueError,
            r"bias must have shape \(96,\).*but got \(1, 96\)",
        ),
        ({"implementation": "cublas"}, ValueError, "implementation must be None or one of"),
        ({"implementation": "cuda:tf32"}, ValueError, "that atom takes only float32"),
        (
            {"implementation": "cuda:warp", "x": np.ones(96, np.float32)},
            ValueError,
            "take float16 and bfloat16, but got float32",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    x, weight, _, _ = CASE.operands()
    arguments = {"x": x, "w": weight} | {name: a() if callable(a) else a for name, a in change.items()}
    with pytest.raises(error, match=message):
        quantized_matmul(**arguments)
