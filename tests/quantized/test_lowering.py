"""What `quantized_matmul` hands to XLA and to the planner, and the memory it takes."""

import random
import re

import jax
import jax.numpy as jnp
import pytest

import jax_fmha
from jax_fmha import _extension, quantized_matmul
from tests.quantized.weights import random_weight
from tests.support import plans
from tests.support.xla import programs


def operands(tokens, inputs=4096, outputs=4096, format="nf4", stack=()):
    weight = jax.ShapeDtypeStruct((*stack, inputs, outputs), jnp.float16)
    x = jax.ShapeDtypeStruct((*stack, tokens, inputs), jnp.float16)
    return x, jax.eval_shape(lambda weight: jax_fmha.quantize(weight, format), weight)


def operations(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    # These move no data.
    return [
        name
        for name in re.findall(r"stablehlo\.(\w+)", text)
        if name not in ("constant", "reshape", "broadcast_in_dim", "optimization_barrier")
    ]


def both_passes(x, weight):
    y, pull_back = jax.vjp(lambda x: quantized_matmul(x, weight), x)
    return y, pull_back(y)


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize("outputs", [4096, 50257])
def test_product_is_one_call_and_nothing_else(outputs):
    bias = jax.ShapeDtypeStruct((outputs,), jnp.float32)
    assert operations(quantized_matmul, *operands(256, outputs=outputs), bias) == ["custom_call"]


def test_stacked_weights_are_one_call_for_each_pass():
    assert operations(jax.vmap(both_passes), *operands(8, stack=(4,))) == ["custom_call"] * 2


@pytest.mark.parametrize(("inputs", "in_kernels"), [(64, True), (24576, True), (60, False), (24584, False)])
def test_kernels_apply_an_input_order_that_fits_them(inputs, in_kernels):
    found = operations(both_passes, operands(8, inputs, 16)[0], random_weight("int4+order", inputs, 16))
    assert found == ["custom_call"] * 2 if in_kernels else "gather" in found


def test_too_many_runs_of_batch_dims_are_refused_before_the_call_runs():
    function = quantized_matmul
    for _ in range(5):
        function = jax.vmap(jax.vmap(function, (None, 0)))
    x, weight = operands(8, 64, 64, stack=(2,) * 5)[0], operands(8, 64, 64, stack=(2,) * 10)[1]
    with pytest.raises(ValueError, match="batch dims fall in up to 4 runs"):
        operations(function, x, weight)


def test_thousands_of_tokens_take_xlas_product():
    assert {"dot_general", "custom_call"} & set(operations(quantized_matmul, *operands(16384))) == {
        "dot_general"
    }


@pytest.mark.parametrize(
    ("format", "tokens", "calls"), [("nf4", 8192, 2), ("int8", 8192, 1), ("dynamic8", 8192, 0)]
)
def test_hopper_keeps_the_kernels_for_more_tokens(format, tokens, calls):
    sharding = jax.sharding.SingleDeviceSharding(programs.imagined_h100s()[0])
    x, weight = jax.tree.map(lambda a: a.update(sharding=sharding), operands(tokens, format=format))
    assert jax.jit(both_passes).lower(x, weight).as_text().count("custom_call @jax_fmha") == calls


def test_programs_for_any_gpu_leave_the_kernels_at_fewer_tokens():
    export = jax.export.export(
        jax.jit(quantized_matmul), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    assert ["@jax_fmha" in export(*operands(m)).mlir_module() for m in (1536, 1537)] == [True, False]
    # `precompile` finds its kernels in a program that may have been lowered with no GPU.
    assert operations(quantized_matmul, *operands(8192)) == ["custom_call"]


def test_only_a_program_for_one_device_skips_the_setup_of_each_run():
    function, (x, weight) = jax.jit(quantized_matmul), operands(8, 64, 64)
    mesh = jax.sharding.AbstractMesh((2,), ("a",), axis_types=(jax.sharding.AxisType.Auto,))
    manual = jax.shard_map(function, mesh=mesh, in_specs=(jax.P("a"), jax.P()), out_specs=jax.P("a"))
    split = x.update(sharding=jax.NamedSharding(mesh, jax.P("a")))
    texts = [
        jax.jit(f).trace(x, weight).lower(lowering_platforms=("cuda",)).as_text()
        for f, x in [(function, x), (function, split), (manual, split)]
    ]
    export = jax.export.export(function, platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)
    texts.append(export(x, weight).mlir_module())
    assert all("@jax_fmha" in text for text in texts)
    assert [_extension.ONE_DEVICE_SUFFIX in text for text in texts] == [True, False, False, False]


@pytest.mark.parametrize("kind", ["fp8", "mxfp4", "nvfp4", "int4+zeros"])
def test_ragged_product_is_one_call_and_nothing_else(kind):
    weight, x = random_weight(kind, 4, 64, 32), jax.ShapeDtypeStruct((20_000, 64), jnp.bfloat16)
    arguments = x, weight, jnp.ones(4, jnp.int32), jnp.ones((4, 32))
    assert operations(jax_fmha.quantized_ragged_dot, *arguments) == ["custom_call"]


@pytest.mark.parametrize("format", ["dynamic8", "uint4"])
@pytest.mark.parametrize("tokens", [1, 64, 256])
def test_no_decoded_copy_in_either_pass(tokens, format):
    decoded_bytes = 8192 * 8192 * 2
    assert temporary_bytes(both_passes, *operands(tokens, 8192, 8192, format)) < decoded_bytes / 3


@pytest.mark.parametrize("imagined", [False, True], ids=["this-device", "imagined-h100"])
def test_no_decoded_weight_is_kept_between_the_passes(imagined):
    device = programs.imagined_h100s()[0] if imagined else jax.devices()[0]
    if device.platform == "cpu" and jax.__version_info__ < (0, 11):
        pytest.xfail("this XLA:CPU ignores the barriers that keep the two decodings apart")
    sharding = jax.sharding.SingleDeviceSharding(device)
    x, weight = jax.tree.map(lambda a: a.update(sharding=sharding), operands(2048, 8192, 8192))

    def loss(x, weights):
        for weight in weights:
            x = quantized_matmul(x, weight)
        return jnp.square(x).astype(jnp.float32).sum()

    few, many = (temporary_bytes(jax.grad(loss), x, [weight] * layers) for layers in (2, 8))
    assert many - few < 8192 * 8192 * 2


def legal_problems():
    rng = random.Random(0)

    def size(most_bits):
        return rng.randint(1, 2 ** rng.randint(0, most_bits))

    for _ in range(1500):
        block_size = rng.choice([0, 16, 17, 64, 128, 15 + size(12)])
        yield plans.quantized(
            rng.choice(["float16", "bfloat16"]), rng.choice(["float16", "float32"]), batches=size(4),
            m=size(12), k=8 * size(14), n=size(18), bits=rng.choice([4, 8]),
            codec=rng.choice(list(plans.CODECS)), groups=rng.choice([0, 0, size(9)]), block_size=block_size,
            skew=rng.choice([0, rng.randrange(block_size or 1)]), transposed=rng.random() < 0.5,
        )  # fmt: skip


@pytest.mark.parametrize("largest", [1, 2, 7])
def test_clusters_fit_a_part_of_a_hopper(largest):
    device = _extension.Device(90, 16, plans.H100.shared_bytes_per_block, 6 << 20, largest)
    sources = "".join(plans.quantized_kernels(problem, device)[0].source for problem in legal_problems())
    assert max(map(int, re.findall(r"__cluster_dims__\((\d+)", sources)), default=1) == largest


@pytest.mark.parametrize("name", plans.DEVICES)
def test_every_legal_problem_gets_a_plan_that_fits(name):
    device = plans.DEVICES[name]
    for problem in legal_problems():
        kernels = plans.quantized_kernels(problem, device)
        assert len(kernels) == 1 or plans.quantized_plan(problem, device).scratch_bytes.value > 0
        for kernel in kernels:
            assert kernel.shared_bytes <= device.shared_bytes_per_block
            assert kernel.blocks > 0 and 0 < kernel.threads <= 1024
