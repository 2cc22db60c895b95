"""`QuantizedLinear`, `QuantizedDense` and `quantize_model`."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from jax_fmha import QuantizedWeight, dequantize, quantize
from jax_fmha.flax import QuantizedDense, QuantizedLinear, quantize_model
from tests.support.compare import assert_close
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("float32_matmuls")

WIDTH = 32
X, KERNEL, BIAS, LORA_B = (
    np.random.default_rng(seed).normal(size=shape).astype(np.float32) / 4
    for seed, shape in enumerate([(5, WIDTH), (WIDTH, WIDTH), (WIDTH,), (2, WIDTH)])
)


@pytest.fixture
def weight():
    return quantize(KERNEL, "int8")


close = functools.partial(assert_close, rtol=1e-5, atol=1e-5)


def linear(cls=nnx.Linear, **options):
    kernel_init, bias_init = (lambda *_: jnp.asarray(KERNEL)), (lambda *_: jnp.asarray(BIAS))
    return cls(WIDTH, WIDTH, kernel_init=kernel_init, bias_init=bias_init, rngs=nnx.Rngs(0), **options)


def test_flax_is_imported_only_for_the_layers():
    program = """
import sys, jax_fmha
assert not {"flax", "orbax", "safetensors", "torch"} & sys.modules.keys()
sys.modules["flax"] = None
try:
    jax_fmha.flax.QuantizedLinear
except ImportError as error:
    print(error.name)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).strip() == "flax"


def test_each_way_to_make_a_linear_layer(weight):
    expected = X @ np.asarray(dequantize(weight))
    close(linear(QuantizedLinear, format="int8")(X), expected + BIAS)
    close(QuantizedLinear.from_linear(linear(), "int8")(X), expected + BIAS)
    close(QuantizedLinear.from_weight(weight, BIAS)(X), expected + BIAS)
    close(QuantizedLinear.from_linear(linear(use_bias=False), "int8")(X), expected)


@pytest.mark.parametrize(("dtype", "given"), [(None, jnp.float16), (jnp.float16, jnp.float32)])
def test_dtype_and_adapter(weight, dtype, given):
    layer = QuantizedLinear.from_weight(
        weight, BIAS, dtype=dtype, lora_rank=2, lora_alpha=6, rngs=nnx.Rngs(0)
    )
    expected = X @ np.asarray(dequantize(weight)) + BIAS
    assert_close(layer(X.astype(given)), expected, rtol=2e-3, atol=2e-3)
    layer.lora_b[...] = jnp.asarray(LORA_B)
    y = layer(X.astype(given))
    assert y.dtype == jnp.float16
    assert_close(y, expected + 3 * X @ np.asarray(layer.lora_a[...]) @ LORA_B, rtol=2e-3, atol=2e-3)


def test_training_moves_only_the_adapter_and_the_bias(weight):
    layer = QuantizedLinear.from_weight(weight, BIAS, lora_rank=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(layer, optax.adam(0.02), wrt=nnx.Param)
    target = X @ KERNEL + X @ KERNEL[:, :2] @ LORA_B

    @nnx.jit
    def step(layer, optimizer):
        loss, gradients = nnx.value_and_grad(lambda layer: jnp.mean((layer(X) - target) ** 2))(layer)
        assert set(gradients) == {"bias", "lora_a", "lora_b"}
        optimizer.update(layer, gradients)
        return loss

    losses = [float(step(layer, optimizer)) for _ in range(60)]
    assert losses[-1] < losses[0] / 50
    assert set(nnx.state(layer, nnx.LoRAParam)) == {"lora_a", "lora_b"}
    jax.tree.map(np.testing.assert_array_equal, layer.kernel.get_value(), weight)


@pytest.mark.parametrize("quantized", ["before stacking", "after stacking"])
def test_stacked_layers(quantized):
    def convert(model):
        return quantize_model(model, "int8", lora_rank=2, rngs=nnx.Rngs(0))

    @nnx.vmap
    def make(kernel):
        block = nnx.Sequential(nnx.Linear(WIDTH, WIDTH, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0)))
        return convert(block) if quantized == "before stacking" else block

    stack = make(np.stack([KERNEL, KERNEL.T]))
    stack = convert(stack) if quantized == "after stacking" else stack
    first, second = np.asarray(dequantize(stack.layers[0].kernel.get_value()))
    assert_close(second, KERNEL.T, rtol=5e-3, atol=5e-3)
    close(nnx.vmap(lambda block: block(X))(stack), [X @ first, X @ second])

    def total(stack):
        return nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, stack).sum()

    value, gradients = nnx.jit(nnx.value_and_grad(total))(stack)
    close(value, (X @ first @ second).sum())
    close(gradients["layers"][0]["bias"][...], [len(X) * second.sum(1), np.full(WIDTH, len(X))])


class Model(nnx.Module):
    def __init__(self):
        self.first = self.tied = linear(dtype=jnp.bfloat16)
        self.listed = nnx.List([linear(), self.first])
        self.named = nnx.Dict(head=linear())
        self.plain = nnx.data({"z": (linear(), 1.0), "a": [linear()]})
        self.subclass = linear(nnx.LoRALinear, lora_rank=2)

    def layers(self):
        return [self.first, self.listed[0], self.named["head"], self.plain["z"][0], self.plain["a"][0]]


def test_quantize_model_finds_every_layer():
    model = Model()
    original, bias = nnx.clone(model), model.first.bias
    assert quantize_model(model, "int8") is model
    assert {type(layer) for layer in model.layers()} == {QuantizedLinear}
    assert {type(layer) for layer in original.layers()} == {nnx.Linear}
    assert model.first is model.tied is model.listed[1] and model.first.bias is bias
    assert [layer.dtype for layer in model.layers()] == [jnp.bfloat16, None, None, None, None]
    assert type(model.subclass) is nnx.LoRALinear and list(model.plain) == ["z", "a"]
    outputs = nnx.jit(lambda model: [layer(X) for layer in model.layers()[1:]])(model)
    assert_close(outputs, [X @ KERNEL + BIAS] * 4, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("filter", [nnx.PathContains("named"), lambda path, layer: path[-1] == "head"])
def test_quantize_model_options(filter):
    options = {"dtype": jnp.float16, "lora_rank": 2, "lora_alpha": 4, "implementation": "xla"}
    model = quantize_model(Model(), "int4", block_size=16, filter=filter, rngs=nnx.Rngs(0), **options)
    (layer,) = (layer for layer in model.layers() if isinstance(layer, QuantizedLinear))
    assert layer is model.named["head"] and {name: getattr(layer, name) for name in options} == options
    assert (layer.kernel.format, layer.kernel.layout.block_size) == ("int4", 16)


def test_dense_trains_only_the_adapter_and_the_bias():
    layer = QuantizedDense(WIDTH, format="int8", lora_rank=2, lora_alpha=6)
    variables = jax.jit(layer.init)(jax.random.key(0), X)
    weight, params = variables["quantized"]["kernel"], variables["params"] | {"bias": BIAS, "lora_b": LORA_B}
    assert isinstance(weight, QuantizedWeight) and not variables["params"]["lora_b"].any()

    def ours(params, x):
        return jnp.sin(layer.apply(variables | {"params": params}, x)).sum()

    def plain(params, x):
        return jnp.sin(
            x @ (dequantize(weight) + 3 * params["lora_a"] @ params["lora_b"]) + params["bias"]
        ).sum()

    close(*(jax.jit(jax.value_and_grad(f, (0, 1)))(params, X) for f in (ours, plain)))


def test_dense_from_existing_weights(weight):
    layer, key = QuantizedDense(WIDTH, format="int8", lora_rank=2, dtype=jnp.float16), jax.random.key(0)
    for kernel in (KERNEL, weight):
        variables = layer.variables_from(kernel, BIAS, rng=key)
        assert (
            jax.eval_shape(lambda v: v, variables)["params"] == jax.eval_shape(layer.init, key, X)["params"]
        )
        y = layer.apply(variables, X)
        assert y.dtype == jnp.float16
        assert_close(y, X @ np.asarray(dequantize(weight)) + BIAS, rtol=2e-3, atol=2e-3)


def test_dense_under_scan():
    class Block(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return QuantizedDense(WIDTH, format="int8", name="dense")(x), None

    stack = linen.scan(
        Block, variable_axes={"params": 0, "quantized": 0}, split_rngs={"params": True}, length=2
    )()
    (y, _), variables = jax.jit(stack.init_with_output)(jax.random.key(0), X, None)
    first, second = np.asarray(dequantize(variables["quantized"]["dense"]["kernel"]))
    assert not np.array_equal(first, second)
    close(y, X @ first @ second)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda w: QuantizedLinear.from_weight(KERNEL), TypeError, "weight must be a QuantizedWeight"),
        (lambda w: QuantizedLinear.from_weight(w, BIAS[:3]), ValueError, r"bias must have shape \(32,\)"),
        (lambda w: QuantizedLinear.from_weight(w, lora_rank=2), ValueError, "rngs must be an nnx.Rngs"),
        (lambda w: QuantizedLinear.from_weight(w, lora_rank=-1), ValueError, "lora_rank must be at least 0"),
        (lambda w: QuantizedLinear.from_linear(w), TypeError, "linear must be an nnx.Linear"),
        (lambda w: quantize_model({"a": linear()}), TypeError, "model must be an nnx.Module, but got dict"),
        (lambda w: quantize_model(linear()), TypeError, "use QuantizedLinear.from_linear"),
        (lambda w: QuantizedDense(8).variables_from(w), ValueError, r"kernel must have shape \[..., in, 8\]"),
        (lambda w: QuantizedDense(WIDTH).variables_from(w), ValueError, "bias must be an array"),
        (
            lambda w: QuantizedDense(WIDTH, lora_rank=2).variables_from(w, BIAS),
            ValueError,
            "rng must be a key",
        ),
    ],
)
def test_bad_arguments(weight, call, error, message):
    with pytest.raises(error, match=message):
        call(weight)
