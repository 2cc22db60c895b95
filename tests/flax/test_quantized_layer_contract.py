"""A quantized layer does what Flax's own does with the decoded weight, whatever its options."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax
from jax.sharding import AxisType

from jax_fmha import dequantize, quantize
from jax_fmha.flax import QuantizedDense, QuantizedLinear, quantize_model
from tests.support.compare import assert_same

INPUTS, OUTPUTS = 128, 32
# Small integers, whose products and sums are exact in float32 but not in 16 bits. int8 stores them exactly.
KERNEL = np.random.default_rng(0).integers(-127, 128, (INPUTS, OUTPUTS)).astype(np.float32)
KERNEL[::16] = 127
X = np.random.default_rng(1).integers(-8, 9, (4, INPUTS)).astype(np.float32)
BIAS = np.arange(OUTPUTS, dtype=np.float32)
INITS = {"kernel_init": lambda *_: jnp.asarray(KERNEL), "bias_init": lambda *_: jnp.asarray(BIAS)}


def linear(cls=nnx.Linear, **options):
    return cls(INPUTS, OUTPUTS, rngs=nnx.Rngs(0), **INITS | options)


def converted(layer, format="int8", **options):
    return quantize_model(nnx.Sequential(nnx.clone(layer)), format, **options).layers[0]


def doubled(x, kernel, dimension_numbers, precision, **keywords):
    return 2 * lax.dot_general(x, kernel, dimension_numbers, precision, **keywords)


def signs(arrays, dtype):
    return [jnp.sign(x).astype(jnp.float16) for x in arrays]


OPTIONS = {
    "wider result": {"dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    "wider, no bias": {"dtype": jnp.float16, "preferred_element_type": jnp.float32, "use_bias": False},
    "narrower result": {"preferred_element_type": jnp.bfloat16, "use_bias": False},
    "dot_general": {"dot_general": doubled},
    "both": {"dot_general": doubled, "dtype": jnp.bfloat16, "preferred_element_type": jnp.float32},
    "promote_dtype": {"promote_dtype": signs},
    "algorithm": {"precision": lax.DotAlgorithmPreset.F32_F32_F32},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options_are_honoured(name):
    theirs = linear(**OPTIONS[name])
    expected = theirs(X)
    for ours in (
        converted(theirs),
        converted(theirs, lora_rank=2, rngs=nnx.Rngs(0)),
        QuantizedLinear.from_linear(theirs, "int8"),
        linear(QuantizedLinear, format="int8", **OPTIONS[name]),
    ):
        assert_same(jax.jit(QuantizedLinear.__call__)(ours, X), expected)


@pytest.mark.parametrize("name", ["wider result", "dot_general"])
def test_gradient_of_the_input(name):
    theirs = linear(**OPTIONS[name])
    assert_same(*(jax.grad(lambda x, f=f: f(x)[:, 0].sum())(X) for f in (converted(theirs), theirs)))


@pytest.mark.parametrize("dtype", [np.int32, np.float64])
def test_inputs_that_the_product_does_not_take(dtype):
    with jax.enable_x64():
        assert_same(converted(linear())(X.astype(dtype)), linear()(X.astype(dtype)))


def precisions(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "jax_fmha_quantized_product":
            yield equation.params["options"].precision
        elif equation.primitive.name == "dot_general":
            yield equation.params["precision"]
        elif equation.primitive.name == "jit":
            yield from precisions(equation.params["jaxpr"])


@pytest.mark.parametrize("precision", ["highest", lax.Precision.HIGH, "default", "F32_F32_F32"])
def test_precision_reaches_every_product(precision):
    theirs = linear(precision=precision)
    ours = converted(theirs, lora_rank=2, rngs=nnx.Rngs(0))
    dense = QuantizedDense(OUTPUTS, precision=precision, lora_rank=2)
    variables = dense.variables_from(KERNEL, BIAS, rng=jax.random.key(0))
    with jax.default_matmul_precision("BF16_BF16_F32"):
        (expected,) = precisions(jax.make_jaxpr(theirs)(X))
        for function in (ours, functools.partial(dense.apply, variables)):
            assert list(precisions(jax.make_jaxpr(function)(X))) == [expected] * 3


def test_highest_precision_keeps_float32_digits():
    x = X + np.float32(2**-12)  # TF32 would drop the fraction.
    y = converted(linear(precision="highest"))(x)
    np.testing.assert_allclose(y, np.float64(x) @ KERNEL + BIAS, atol=0.01)


def test_forced_kernels_are_not_given_up_silently():
    with pytest.raises(ValueError, match="dot_general needs the decoded weight"):
        converted(linear(dot_general=doubled), implementation="cuda")(X)


def test_dot_general_with_state_and_attributes_are_kept():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.int32(0))

        def __call__(self, *args, **kwargs):
            self.calls[...] += 1
            return lax.dot_general(*args, **kwargs)

    theirs = linear(dot_general=Counting(), kernel_metadata={"tag": "k"}, bias_metadata={"tag": "b"})
    theirs.role, theirs.inner = "gate", linear()
    assert QuantizedLinear.from_linear(theirs).bias.tag == "b"
    ours = converted(theirs)
    assert_same(nnx.jit(lambda layer: layer(X))(ours), theirs(X))
    assert (ours.dot_general.calls[...], ours.kernel.tag, ours.bias.tag, ours.role) == (1, "k", "b", "gate")
    assert type(ours.inner) is QuantizedLinear


class Scaled(linen.Module):
    @linen.compact
    def __call__(self, *args, **kwargs):
        return self.param("factor", lambda _: 3.0) * lax.dot_general(*args, **kwargs)


@pytest.mark.parametrize(
    "options",
    [
        {"dot_general": lambda x, kernel, dims, precision: doubled(x, kernel, dims, precision)},
        {"dot_general_cls": Scaled},
        {"promote_dtype": lambda *arrays, dtype: signs(arrays, dtype)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_linen_options_are_honoured(options):
    layers = QuantizedDense(OUTPUTS, "int8", **INITS, **options), linen.Dense(OUTPUTS, **INITS, **options)
    assert_same(*(layer.init_with_output(jax.random.key(0), X)[0] for layer in layers))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: nnx.Sequential(linear()), {"filter": nnx.PathContains("mlp")}, r"none .*\('layers', 0\)"),
        (lambda: nnx.Sequential(nnx.relu), {}, r"must contain an nnx\.Linear"),
        (lambda: nnx.Sequential(linear(QuantizedLinear)), {}, "already quantized"),
    ],
)
def test_converting_nothing_is_an_error(model, options, message):
    with pytest.raises(ValueError, match=message):
        quantize_model(model(), **options)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def sharded(axes, cls=nnx.Linear, **options):
    return linear(cls, kernel_init=nnx.with_partitioning(INITS["kernel_init"], axes), **options)


def placed(x, mesh, *axes):
    assert x.sharding.mesh.shape == mesh.shape
    return x.sharding.is_equivalent_to(x.sharding.update(spec=jax.P(*axes)), x.ndim)


@pytest.mark.parametrize("axes", [(None, "model"), ("model", None)])
@pytest.mark.parametrize("spec", [jax.P("data", None), jax.P(None, ("data", "model"))])
@pytest.mark.parametrize("options", [{}, {"dot_general": doubled}], ids=["fused", "decoded"])
def test_out_sharding(axes, spec, options):
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        theirs, x = sharded(axes, **options), jax.device_put(X, jax.P("data", axes[0]))
        ours = converted(theirs, lora_rank=2, rngs=nnx.Rngs(0))
        found, expected = (nnx.jit(lambda f, x: f(x, out_sharding=spec))(f, x) for f in (ours, theirs))
    assert found.sharding == expected.sharding
    assert_same(found, expected)


def test_out_sharding_on_the_default_device():
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        y = converted(linear(dtype=jnp.bfloat16, use_bias=False))(X, out_sharding=jax.P("data"))
    assert y.sharding.spec == jax.P("data", None)
    assert_same(y, (X @ KERNEL).astype(jnp.bfloat16))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("how", ["eagerly", "in jit", "directly", "outside the mesh"])
def test_weight_is_sharded_as_its_kernel(kind, how):
    mesh, axes = mesh_of(kind), ("data", "model")
    with jax.set_mesh(mesh):
        ours = {
            "eagerly": lambda: converted(sharded(axes), "nf4"),
            "in jit": nnx.jit(lambda: converted(sharded(axes), "nf4")),
            "directly": lambda: sharded(axes, QuantizedLinear, format="nf4"),
            "outside the mesh": lambda: sharded(axes),
        }[how]()
    ours = converted(ours, "nf4") if how == "outside the mesh" else ours
    weight = ours.kernel.get_value()
    assert ours.kernel.out_sharding == axes
    assert (
        placed(weight.codes, mesh, *axes)
        and placed(weight.scales, mesh, *axes)
        and placed(weight.table, mesh)
    )
    with jax.set_mesh(mesh):
        y = nnx.jit(lambda layer: layer(X))(ours)
    np.testing.assert_allclose(y, X @ np.asarray(dequantize(quantize(KERNEL, "nf4"))) + BIAS, atol=0.01)


@pytest.mark.parametrize(("block_size", "scales"), [(64, "data"), (48, None), (None, None)])
def test_nnx_gives_each_array_a_sharding_that_fits(block_size, scales):
    mesh = mesh_of(AxisType.Auto)

    def make():
        rules = {"out_sharding": ("in", "out"), "sharding_rules": (("in", "data"), ("out", "model"))}
        return converted(linear(kernel_metadata=rules), "nf4", block_size=block_size)

    with jax.set_mesh(mesh):
        state = nnx.state(make())
        for found in (
            jax.device_put(jax.device_get(state), nnx.get_named_sharding(state, mesh)),
            nnx.get_abstract_model(make, mesh)[1],
            nnx.state(nnx.as_abstract(nnx.eval_shape(make))),
        ):
            weight = found["kernel"].get_value()
            assert placed(weight.codes, mesh, "data", "model") and placed(
                weight.scales, mesh, scales, "model"
            )
            assert placed(weight.table, mesh)


@pytest.mark.parametrize("how", ["converted", "directly"])
def test_kernel_that_is_not_sharded_eagerly_keeps_names_that_the_mesh_lacks(how):
    metadata = {"out_sharding": ("embed", "mlp"), "eager_sharding": False}
    make = {
        "converted": lambda: converted(linear(kernel_metadata=metadata)),
        "directly": lambda: linear(QuantizedLinear, format="int8", kernel_metadata=metadata),
    }[how]
    with jax.set_mesh(mesh_of(AxisType.Auto)):
        ours = nnx.jit(make)()
        y = ours(X)
    assert ours.kernel.out_sharding == ("embed", "mlp") and not ours.kernel.eager_sharding
    np.testing.assert_allclose(y, X @ np.asarray(dequantize(quantize(KERNEL, "int8"))) + BIAS, atol=0.01)


def test_stacked_kernel_keeps_its_axis_names():
    mesh, names = mesh_of(AxisType.Auto), {nnx.PARTITION_NAME: "data"}
    with jax.set_mesh(mesh):
        stack = nnx.vmap(lambda _: sharded((None, "model")), transform_metadata=names)(np.arange(2))
        ours = converted(stack, "nf4")
        specs = nnx.get_partition_spec(nnx.state(ours))["kernel"].get_value()
        found = nnx.vmap(lambda layer: layer(X), transform_metadata=names)(ours)
    assert (specs.codes, specs.table) == (jax.P("data", None, "model"), jax.P("data", None))
    np.testing.assert_allclose(
        found[1], X @ np.asarray(dequantize(quantize(KERNEL, "nf4"))) + BIAS, atol=0.01
    )


@pytest.mark.parametrize("box", [linen.with_partitioning, linen.with_logical_partitioning])
def test_linen_axis_names_are_kept(box):
    inits = {"kernel_init": box(INITS["kernel_init"], ("data", "model"))}
    inits["bias_init"] = box(INITS["bias_init"], ("model",))
    ours, key = QuantizedDense(OUTPUTS, "nf4", None, precision="highest", **inits), jax.random.key(0)
    existing = linen.Dense(OUTPUTS, **inits).init(key, X)["params"]
    for variables in (ours.init(key, X), ours.variables_from(**existing)):
        specs = linen.get_partition_spec(variables)
        weight = specs["quantized"]["kernel"]
        assert (weight.codes, weight.scales) == (jax.P("data", "model"), jax.P(None, "model"))
        assert (weight.table, specs["params"]["bias"]) == (jax.P(None), jax.P("model"))
        decoded = np.asarray(dequantize(quantize(KERNEL, "nf4", block_size=None)))
        np.testing.assert_allclose(ours.apply(variables, X), X @ decoded + BIAS, atol=0.01)
