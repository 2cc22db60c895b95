"""Sharded quantized products on CPU devices: the portable path, and CUDA's path through the stand-in."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha.flax import _quantized_layer
from tests.quantized import weights
from tests.support import products
from tests.support.compare import assert_same
from tests.support.products import Product
from tests.support.xla import programs

CASE = Product(8, 256, 128, "nf4", bias="float16")
# The case, and the mesh axes of the tokens, the inputs and the outputs.
PLACED = {
    "outputs": (CASE, "data", None, "model"),
    "inputs": (CASE, "data", "model", None),
    "inputs-of-one-block": (dataclasses.replace(CASE, format="uint8", block_size=None), None, "model", None),
    "outputs-of-straddling-blocks": (
        dataclasses.replace(CASE, inputs=100, format="flat4"),
        None,
        None,
        "model",
    ),
}


def placed(case, mesh, tokens, inputs, outputs):
    def put(x, *axes):
        axes = [None if size == 1 else axis for size, axis in zip(x.shape, axes, strict=True)]
        return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*axes)))

    x, weight, bias, d_y = case.operands()
    weight = jax.tree.map(lambda a: put(a, inputs, outputs) if a.ndim == 2 else put(a, None), weight)
    return put(x, tokens, inputs), weight, put(bias, outputs), put(d_y, tokens, outputs)


def both_passes(multiply, x, weight, bias, d_y):
    y, pull_back = jax.vjp(lambda x, bias: multiply(x, weight, bias), x, bias)
    return y, *pull_back(d_y)


def assert_like_dense(results, case, other_weight=None):
    x, weight, bias, d_y = case.operands()
    weight = other_weight or weight
    x, d_y, decoded = x.astype(np.float64), d_y.astype(np.float64), products.decoded(weight)
    for got, want in zip(results, (x @ decoded + bias, d_y @ decoded.T, d_y.sum(0)), strict=True):
        assert np.linalg.norm(np.asarray(got) - want) <= 1e-3 * np.linalg.norm(want)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", PLACED)
@pytest.mark.slow_except("xla-outputs-explicit", "standin-inputs-auto")
def test_matches_the_dense_product_with_no_gather(name, mode, cpu_implementation):
    case, *axes = PLACED[name]
    operands = placed(case, programs.mesh_of(jax.devices("cpu"), mode, data=2, model=2), *axes)
    multiply = functools.partial(jax_fmha.quantized_matmul, implementation=cpu_implementation)
    compiled = jax.jit(functools.partial(both_passes, multiply)).lower(*operands).compile()
    assert_like_dense(compiled(*operands), case)
    assert set(programs.collectives(compiled.as_text())) == {"all-reduce"}


def test_under_shard_map(cpu_implementation):
    def multiply(x, weight, bias):
        def local(x, weight, bias):
            return jax_fmha.quantized_matmul(x, weight, bias, implementation=cpu_implementation)

        specs = (
            jax.P("data"),
            jax.tree.map(lambda a: jax.P(*(None, "model")[: a.ndim]), weight),
            jax.P("model"),
        )
        return jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P("data", "model"))(
            x, weight, bias
        )

    mesh = programs.mesh_of(jax.devices("cpu"), "manual", data=2, model=2)
    assert_like_dense(
        jax.jit(functools.partial(both_passes, multiply))(*placed(CASE, mesh, "data", None, "model")), CASE
    )


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "int8+zeros", "int4+zeros+order"])
@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", ["inputs", "outputs"])
@pytest.mark.slow_except("inputs-explicit-nvfp4", "int4+zeros+order and manual")
def test_float_formats_zero_points_and_input_orders(name, mode, kind):
    case, tokens, inputs, outputs = PLACED[name]
    mesh, weight = (
        programs.mesh_of(jax.devices("cpu"), mode, data=2, model=2),
        weights.random_weight(kind, 256, 128),
    )
    x, _, bias, d_y = placed(case, mesh, tokens, inputs, outputs)
    operands = x, weights.placed(weight, mesh, inputs, outputs), bias, d_y
    in_specs = jax.P(tokens, inputs), weights.specs(weight, inputs, outputs), jax.P(outputs)

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=jax.P(tokens, outputs))
    def by_hand(x, weight, bias):
        return jax.lax.psum(jax_fmha.quantized_matmul(x, weight), inputs or ()) + bias

    program = jax.jit(
        functools.partial(both_passes, by_hand if mode == "manual" else jax_fmha.quantized_matmul)
    )
    if (name, mode, kind) == ("inputs", "manual", "int4+zeros+order"):
        with pytest.raises(ValueError, match="w must not be sharded along its inputs in shard_map"):
            program(*operands)
        return
    compiled = program.lower(*operands).compile()
    assert_like_dense(compiled(*operands), case, weight)
    assert not weights.are_gathered(compiled)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("axis", range(3))
@pytest.mark.slow_except("1-explicit-nvfp4")
def test_quantize_of_a_sharded_stack_gives_the_same_floats(format, mode, axis):
    kernels = np.random.default_rng(0).standard_normal((2, 128, 32), np.float32)
    sharding = jax.NamedSharding(
        programs.mesh_of(jax.devices("cpu"), mode, model=2), jax.P(*[None] * axis, "model")
    )
    weight = jax_fmha.quantize(jax.device_put(kernels, sharding), format)
    with jax.default_device("cpu"):
        assert_same(weight, jax_fmha.quantize(kernels, format))
    decoded = jax_fmha.dequantize(weight)
    np.testing.assert_array_equal(decoded, np.float32(weights.by_definition(weight)))
    assert mode == "auto" or all(x.sharding.is_equivalent_to(sharding, 3) for x in (weight.codes, decoded))


@pytest.mark.parametrize("format", ["nf4", "fp8", "nvfp4"])
@pytest.mark.slow_except("nf4")
def test_quantize_and_dequantize_under_vmap_over_an_explicit_axis(format):
    kernels = np.random.default_rng(0).standard_normal((2, 128, 32), np.float32)

    def rounded(x):
        return jax_fmha.dequantize(jax_fmha.quantize(x, format))

    with jax.set_mesh(programs.mesh_of(jax.devices("cpu"), "explicit", model=2)):
        got = jax.vmap(rounded)(jax.device_put(kernels, jax.P("model")))
    assert got.sharding.spec[0] == "model"
    with jax.default_device("cpu"):
        assert_same(got, rounded(kernels))


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
@pytest.mark.slow
def test_each_shard_quantizes_its_own_weights(format):
    kernels = np.random.default_rng(0).standard_normal((2, 128, 32), np.float32)

    def rounded(x):
        return jax_fmha.dequantize(jax_fmha.quantize(x, format))

    mesh, spec = programs.mesh_of(jax.devices("cpu"), "manual", model=2), jax.P("model")
    with jax.default_device("cpu"):
        assert_same(
            jax.jit(jax.shard_map(rounded, mesh=mesh, in_specs=spec, out_specs=spec))(kernels),
            rounded(kernels),
        )


@pytest.mark.slow
def test_wide_shards_under_shard_map_need_not_be_aligned():
    weight, x = weights.random_weight("nvfp4", 16, 2 * 2056), np.eye(16, dtype=np.float32)
    multiply = jax.shard_map(
        jax_fmha.quantized_matmul,
        mesh=programs.mesh_of(jax.devices("cpu"), "manual", model=2),
        in_specs=(jax.P(), weights.specs(weight, None, "model")),
        out_specs=jax.P(None, "model"),
    )
    np.testing.assert_array_equal(jax.jit(multiply)(x, weight), np.float32(weights.by_definition(weight)))


def test_scales_get_their_gradient_over_explicit_axes():
    @jax.jit
    def gradient(x, weight):
        def loss(scales):
            return jnp.square(jax_fmha.quantized_matmul(x, dataclasses.replace(weight, scales=scales))).sum()

        return jax.grad(loss)(weight.scales.astype(jnp.float32))

    case, mesh = (
        dataclasses.replace(CASE, dtype="float32"),
        programs.mesh_of(jax.devices("cpu"), "explicit", data=2, model=2),
    )
    with jax.default_device("cpu"):
        want = np.asarray(gradient(*case.operands()[:2]))
    operands = placed(case, mesh, "data", "model", None)[:2]
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(gradient(*operands), want, atol=1e-5 * np.abs(want).max())


def test_shards_that_cut_a_block_are_refused():
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", model=4)
    x, weight, _, _ = jax.device_get(Product(2, 128, 32).operands())
    codes = jax.device_put(weight.codes, jax.NamedSharding(mesh, jax.P("model")))
    with pytest.raises(ValueError, match="equal pieces of whole blocks, but got 4 x 1 pieces"):
        jax_fmha.quantized_matmul(x, dataclasses.replace(weight, codes=codes))


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cuda:sm90", "cuda:warp"])
def test_split_form_on_one_gpu(implementation, monkeypatch):
    programs.split_every_label(monkeypatch)
    multiply = functools.partial(jax_fmha.quantized_matmul, implementation=implementation)
    assert_like_dense(jax.jit(functools.partial(both_passes, multiply))(*CASE.operands()), CASE)


@pytest.mark.parametrize("spec", [jax.P("model", None), jax.P(None, "model")])
def test_quantize_dequantize_and_lora_keep_explicit_sharding(spec):
    kernel = np.random.default_rng(0).standard_normal((128, 32), np.float32)
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", model=2)
    weight = jax_fmha.quantize(jax.device_put(kernel, jax.NamedSharding(mesh, spec)), "nf4")
    decoded = jax_fmha.dequantize(weight)
    assert weight.codes.sharding.spec == weight.scales.sharding.spec == decoded.sharding.spec == spec
    np.testing.assert_array_equal(decoded, jax_fmha.dequantize(jax_fmha.quantize(kernel, "nf4")))

    # The features of x are sharded whichever way the weight is.
    x, a, b = kernel.T[:4], kernel[:, :2], kernel[:2]
    with jax.set_mesh(mesh):
        lora = jax.device_put(a, jax.P("model")), jax.device_put(b, jax.P())
        y = _quantized_layer.apply(
            _quantized_layer.Matmul(*[None] * 5),
            jax.device_put(x, jax.P(None, "model")),
            weight,
            None,
            lora,
            None,
        )
    assert y.sharding.spec == jax.P(None, spec[1])
    np.testing.assert_allclose(y, x @ (np.asarray(decoded) + a @ b), atol=1e-3)
