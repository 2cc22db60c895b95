"""The layers take the float formats, and weights with zero points, output scales or an input order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

from jax_fmha import dequantize, from_state_dict, quantize, to_state_dict
from jax_fmha._quantized.weight import arrays_of, make_weight
from jax_fmha.flax import QuantizedDense, QuantizedLinear, quantize_model
from tests.support.compare import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("float32_matmuls")

WIDTH = 64
X, KERNELS, LORA_B = (
    np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 8
    for seed, shape in enumerate([(4, WIDTH), (2, WIDTH, WIDTH), (2, 2, WIDTH)])
)
close = functools.partial(assert_close, rtol=1e-5, atol=1e-5)


@pytest.fixture(scope="module", params=["nvfp4", "act-order"])
def stack(request):
    if request.param == "nvfp4":
        return quantize(KERNELS, "nvfp4")
    plain, rng = quantize(KERNELS, "int4", block_size=16), np.random.default_rng(3)
    zero_points = jnp.asarray(rng.integers(6, 10, plain.scales.shape), np.uint8)
    order = jnp.asarray([rng.permutation(WIDTH) for _ in KERNELS], np.int32)
    arrays = arrays_of(plain) | {"zero_points": zero_points, "input_order": order}
    return make_weight(plain.layout, plain.format, plain.dtype, **arrays)


@pytest.mark.slow_except("mxfp4")
@pytest.mark.parametrize(("format", "block_size"), [("fp8", 64), ("mxfp4", 32), ("nvfp4", 16)])
def test_each_format_gets_its_own_block_size(format, block_size):
    options = {"kernel_init": lambda *_: jnp.asarray(KERNELS[0]), "rngs": nnx.Rngs(0)}
    linear = nnx.Linear(WIDTH, WIDTH, **options)
    expected = quantize(KERNELS[0], format, block_size=block_size)
    for layer in (
        QuantizedLinear(WIDTH, WIDTH, format=format, **options),
        QuantizedLinear.from_linear(linear, format),
        quantize_model(nnx.Sequential(linear), format).layers[0],
    ):
        assert_same(layer.kernel.get_value(), expected)
    dense = QuantizedDense(WIDTH, format, use_bias=False)
    close(dense.apply(dense.variables_from(KERNELS[0]), X), X @ np.asarray(dequantize(expected)))


def test_stack_with_adapters_is_restored_mapped_and_scanned(stack):
    def make():
        return QuantizedLinear.from_weight(stack, lora_rank=2, rngs=nnx.Rngs(0))

    saved, layers = make(), nnx.eval_shape(make)
    saved.lora_b[...] = jnp.asarray(LORA_B)
    nnx.update(layers, from_state_dict(to_state_dict(nnx.state(saved)), like=nnx.state(layers)))
    first, second = np.asarray(dequantize(stack)) + np.asarray(saved.lora_a[...]) @ LORA_B
    close(nnx.jit(nnx.vmap(lambda layer: layer(X)))(layers), [X @ first, X @ second])

    def total(layers):
        return nnx.scan(lambda x, f: f(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, layers).sum()

    value, gradients = nnx.jit(nnx.value_and_grad(total))(layers)
    close(value, (X @ first @ second).sum())
    close(gradients["lora_b"][0], np.outer((X @ saved.lora_a[0]).sum(0), second.sum(1)))


@pytest.mark.slow_except("Explicit")
@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
def test_every_array_gets_a_sharding(stack, kind):
    axes, weight = ("data", "model"), stack[0]
    mesh = jax.make_mesh((2, 2), axes, (AxisType[kind],) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        layer = QuantizedLinear.from_weight(weight, kernel_metadata={"out_sharding": axes})
        y = nnx.jit(lambda layer: layer(X))(layer)
    close(y, X @ np.asarray(dequantize(weight)))
    rarer = {"output_scales": jax.P(None, "model"), "input_order": jax.P(None)}
    expected = {field: rarer.get(field, jax.P(*axes)) for field in arrays_of(weight)}
    assert arrays_of(nnx.get_partition_spec(nnx.state(layer))["kernel"].get_value()) == expected
    for field, x in arrays_of(layer.kernel.get_value()).items():
        assert x.sharding.is_equivalent_to(jax.NamedSharding(mesh, expected[field]), x.ndim)

    dense = QuantizedDense(WIDTH, use_bias=False)
    variables = dense.variables_from(linen.Partitioned(weight, axes))
    assert arrays_of(linen.get_partition_spec(variables)["quantized"]["kernel"]) == expected
    close(dense.apply(variables, X), y)
