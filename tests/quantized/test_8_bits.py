"""When `precision="8bit"` rounds x, which needs no GPU to show. test_8_bits_on_gpu.py has the rest."""

import functools
import re

import jax
import numpy as np
import pytest
from flax import nnx

import jax_fmha
import jax_fmha.flax
from jax_fmha import _extension, explain
from jax_fmha._cli.program_kernels import kernels_of
from jax_fmha._quantized.matmul.cuda import ROUNDING_KERNEL
from tests.quantized import rounding, weights
from tests.quantized.test_lowering import legal_problems
from tests.quantized.weights import KINDS, by_definition, random_weight
from tests.support import plans
from tests.support.compare import assert_same
from tests.support.xla import programs

matmul = functools.partial(jax_fmha.quantized_matmul, precision="8bit")


def operands(m=4096, k=4096, n=4096, format="int8", block_size="auto", dtype="bfloat16", stack=()):
    quantize = functools.partial(jax_fmha.quantize, format=format, block_size=block_size)
    return jax.ShapeDtypeStruct((m, k), dtype), jax.eval_shape(
        quantize, jax.ShapeDtypeStruct((*stack, k, n), "float32")
    )


def counts(function, *arguments):
    """Of the rounding kernels and the matmul kernels that it would launch on an H100."""
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    names = [kernel.name for kernel in kernels_of(text.encode(), plans.H100)]
    return names.count(ROUNDING_KERNEL), names.count("quantized_matmul_sm90")


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {}, "in 8 bits, as int8"),
        ({"format": "int4", "m": 20_000}, {}, "in 8 bits, as int8"),
        ({"format": "fp8", "block_size": 128}, {}, "in 8 bits, as FP8"),
        ({"format": "fp8"}, {}, "in 8 bits, as int8"),
        ({"m": 2}, {"implementation": "cuda:sm90"}, "in 8 bits"),
        ({"m": 16}, {}, "16 bits, because with so few rows"),
        ({"n": 256}, {}, "16 bits, because at this size"),
        ({"format": "dynamic8", "m": 2048}, {}, "16 bits, because a table of 256"),
        ({"block_size": 32}, {}, "16 bits, because 8-bit integers need blocks of 64"),
        ({"k": 65_544}, {}, "16 bits, because the weight has more than 65,536"),
        ({"m": 1024}, {"device": "sm_89"}, "16 bits, because only the sm90"),
        ({}, {"device": "sm_80"}, "decode the weight once.*not rounded"),
        ({"format": "dynamic8"}, {}, "decode the weight once.*not rounded"),
        ({"dtype": "float32"}, {}, "no kernel takes float32.*not rounded"),
        ({}, {"implementation": "xla"}, "forces plain JAX.*not rounded"),
        ({}, {"device": jax.devices("cpu")[0]}, "not an NVIDIA GPU.*not rounded"),
        ({"m": 0}, {}, "empty.*not rounded"),
        ({}, {"precision": None}, "the values are 16-bit$"),
    ],
)
def test_explain_says_whether_x_is_rounded(changes, options, reason):
    found = explain(*operands(**changes), **{"precision": "8bit", "device": "sm_90"} | options)
    assert re.search(reason, found.reason), found.reason
    assert (ROUNDING_KERNEL in [x.name for x in found.forward]) == reason.startswith("in 8 bits")
    assert ROUNDING_KERNEL not in [x.name for x in found.backward]


def test_fp8_blocks_that_straddle_outputs_are_rounded_to_int8():
    x, w = jax.ShapeDtypeStruct((200, 384), "bfloat16"), random_weight("fp8+skew", 384, 136, block_size=256)
    found = explain(x, w, precision="8bit", implementation="cuda:sm90", device="sm_90")
    assert w.layout.skew == 128 and found.reason.endswith("as int8") and not rounding.multiplies_in_fp8(w)


@pytest.mark.parametrize(("m", "bits"), [(8192, 8), (64, 16)])
def test_ragged_product_counts_the_rows_of_each_expert(m, bits):
    x, w = operands(m, format="mxfp4", stack=(8,))
    found = explain(x, w, jax.ShapeDtypeStruct((8,), "int32"), precision="8bit", device="sm_90")
    assert f"multiplies in {bits} bits" in found.reason and len(found.backward) == 1


@pytest.mark.parametrize("precision", ["int8", "highest", 8, True, np.ones(2)], ids=str)
def test_other_precisions_are_refused(precision):
    with pytest.raises(ValueError, match='precision must be None or "8bit", but got'):
        jax.eval_shape(functools.partial(matmul, precision=precision), *operands())


def test_elsewhere_it_changes_nothing(cpu_implementation):
    x, w = np.float16(np.random.default_rng(0).standard_normal((100, 64))), random_weight("int4", 64, 16)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(*(matmul(x, w, precision=p, implementation=cpu_implementation) for p in ("8bit", None)))


def test_only_the_primal_is_rounded():
    x, w = operands(2048)
    assert counts(lambda x, w: jax.jvp(lambda x: matmul(x, w), (x,), (x,)), x, w) == (1, 2)
    assert counts(jax.value_and_grad(lambda x, w: matmul(x, w).sum()), x, w) == (1, 2)
    assert counts(lambda x, w: jax.linear_transpose(lambda x: matmul(x, w), x)(x), x, w) == (0, 1)


def test_vmap_counts_all_the_rows_of_a_weight():
    x, w = jax.ShapeDtypeStruct((512, 8, 4096), "bfloat16"), operands()[1]
    assert counts(jax.vmap(matmul, (0, None)), x, w) == (1, 1)
    assert counts(jax.vmap(matmul, (None, 0)), *operands(stack=(3,))) == (1, 1)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("axes", [("model", None), (None, "model")], ids=["inputs", "outputs"])
@pytest.mark.slow_except("inputs-auto")
def test_each_shard_has_room_to_round(mode, axes):
    mesh = programs.mesh_of(jax.devices("cpu"), mode, data=2, model=2)
    x, w = operands(8192, 8192, 8192)
    specs = jax.P("data", axes[0]), weights.specs(w, *axes)
    placed = jax.tree.map(lambda a, spec: a.update(sharding=jax.NamedSharding(mesh, spec)), (x, w), specs)
    rounded, multiplied = counts(matmul, *placed)
    assert rounded == multiplied > 0


@pytest.mark.parametrize(("m", "expected"), [(3, (0, 1)), (20_000, (1, 1))])
def test_exported_program_chooses_by_its_rows(m, expected):
    x, w = operands(m)
    export = jax.export.export(
        jax.jit(matmul), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    symbolic = x.update(shape=jax.export.symbolic_shape("m, 4096"))
    assert counts(export(symbolic, w).call, x, w) == counts(export(x, w).call, x, w) == expected


@pytest.mark.parametrize(
    "device",
    [plans.H100, _extension.Device(90, 7, plans.H100.shared_bytes_per_block, 6 << 20, 1)],
    ids=["whole", "part"],
)
@pytest.mark.slow_except("whole")
def test_every_legal_problem_gets_a_plan_that_fits(device):
    rounded = 0
    for problem in legal_problems():
        problem.eight_bit, problem.forced = True, "sm90"
        for kernel in plans.quantized_kernels(problem, device):
            assert kernel.shared_bytes <= device.shared_bytes_per_block
            assert kernel.blocks > 0 and 0 < kernel.threads <= 1024
            assert device.largest_cluster > 1 or "__cluster_dims__" not in kernel.source
            rounded += kernel.name == ROUNDING_KERNEL
    assert rounded > 300


def test_flax_layers_pass_it_on():
    def layers():
        rngs = nnx.Rngs(0)
        model = nnx.Sequential(
            nnx.Linear(4096, 4096, rngs=rngs), nnx.LinearGeneral(4096, (64, 64), rngs=rngs)
        )
        return jax_fmha.flax.quantize_model(model, "int8", lora_rank=2, precision="8bit", rngs=rngs)

    x, dense = operands()[0], jax_fmha.flax.QuantizedDense(4096, "int4", precision="8bit")
    assert counts(lambda model, x: model(x), jax.eval_shape(layers), x) == (2, 2)
    assert counts(dense.apply, jax.eval_shape(dense.init, jax.random.key(0), x), x) == (1, 1)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "dynamic8"])
@pytest.mark.slow_except("uint4")
def test_reference_moves_a_weight_by_under_a_step_of_its_output(kind):
    w = random_weight(kind, 200, 24, block_size=64)
    largest = np.nanmax(abs(weights.levels(w)), (0, 2))
    error = abs(np.float64(rounding.rounded_weight(w)) - by_definition(w)).max(0)
    assert (error <= 0.7 * largest / 127).all() and error.any()


def test_reference_rounds_rows_to_half_a_step():
    x = np.float32(np.random.default_rng(0).standard_normal((8, 500)) + np.arange(8)[:, None])
    spans = x.max(1, initial=0) - x.min(1, initial=0)
    np.testing.assert_allclose(abs(rounding.rounded_rows(x, False) - x).max(1), spans / 254 / 2, rtol=0.05)
    assert 0.02 < np.linalg.norm(rounding.rounded_rows(x, True) - x) / np.linalg.norm(x) < 0.03
