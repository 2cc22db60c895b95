"""precision="8bit": when it multiplies Q and K in int8, and how far that moves the results."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans, ptxas
from tests.support.attention import combinations, int8
from tests.support.attention.calls import as_called
from tests.support.attention.case import Case
from tests.support.attention.int8 import hard_operands
from tests.support.backends import UnderJax
from tests.support.paths import ROOT


def explained(queries=8192, keys=8192, dim=128, dtype="bfloat16", batches=(2, 2), device="sm_90", **options):
    query = jax.ShapeDtypeStruct((batches[0], queries, 8, dim), dtype)
    key = jax.ShapeDtypeStruct((batches[1], keys, 2, dim), dtype)
    return jax_fmha.explain(query, key, key, **({"precision": "8bit"} | options), device=device)


def test_only_the_forward_pass_changes_and_only_when_asked():
    asked, usual = explained(is_causal=True), explained(is_causal=True, precision=None)
    assert asked.reason == f"{usual.reason}; Q K^T is in int8"
    assert [x.name for x in asked.forward] == [
        "attention_channel_statistics", "attention_round_to_int8", "attention_forward_sm90"
    ]  # fmt: skip
    assert asked.backward == usual.backward and "kInt8" not in usual.forward[-1].source


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"device": "sm_86"}, "the warp family has no 8-bit MMA"),
        ({"queries": 1}, "the warp family has no 8-bit MMA"),
        ({"queries": 512, "keys": 512}, "rounding the operands would take longer"),
        ({"local_window_size": 256}, "rounding the operands would take longer"),
        ({"dim": 512}, "a head dim is over 256"),
        ({"key_scale": 0.5}, "the keys are in pages, or scaled"),
    ],
)
def test_elsewhere_it_runs_as_usual_and_says_why(changes, why):
    asked, usual = explained(**changes), explained(**changes, precision=None)
    assert asked.forward == usual.forward
    assert asked.reason.startswith(f"{usual.reason}; nothing is in 8 bits, because {why}")


def test_a_differentiated_call_stays_in_16_bits():
    """With the LSE of int8 scores, the gradient of some of GPT-2's queries would be off by 60%."""

    def lowered(precision):
        def loss(x):
            return jax_fmha.attention(x, x, x, precision=precision).astype("float32").sum()

        traced = jax.jit(jax.value_and_grad(loss)).trace(jax.ShapeDtypeStruct((1, 8192, 2, 128), "bfloat16"))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    assert lowered("8bit") == lowered(None)


def test_plain_jax_runs_as_usual():
    operands = Case(70, 90, 32).inputs()[:3]
    found, usual = (jax_fmha.attention(*operands, precision=x, implementation="xla") for x in ("8bit", None))
    np.testing.assert_array_equal(found, usual)


def test_a_program_with_symbolic_sizes_has_the_scratch_memory():
    def arguments(*sizes):
        return [jax.ShapeDtypeStruct((*sizes, 4, 128), "bfloat16")] * 3

    attend = jax.jit(functools.partial(jax_fmha.attention, precision="8bit"))
    export = jax.export.export(attend, platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)
    call = jax.jit(export(*arguments(*jax.export.symbolic_shape("b, t"))).call)
    for length, count in (300, 1), (8191, 3):
        text = call.trace(*arguments(3, length)).lower(lowering_platforms=("cuda",)).as_text()
        assert len(kernels_of(text.encode(), plans.H100)) == count


def test_an_exported_operand_is_no_longer_shared_in_a_batch_of_one():
    def arguments(batch):
        return [jax.ShapeDtypeStruct((*x, 8192, 4, 128), "bfloat16") for x in ((batch,), (), ())]

    attend = jax.jit(jax.vmap(functools.partial(jax_fmha.attention, precision="8bit"), (0, None, None)))
    export = jax.export.export(attend, platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)
    call = jax.jit(export(*arguments(*jax.export.symbolic_shape("b"))).call)
    for batch, count in (2, 1), (1, 3):
        text = call.trace(*arguments(batch)).lower(lowering_platforms=("cuda",)).as_text()
        assert len(kernels_of(text.encode(), plans.H100)) == count


@pytest.mark.parametrize("dim", [128, 72, 256])
@pytest.mark.slow_except("128")
def test_no_spill_and_no_serialised_wgmma(dim, tmp_path):
    for kernel in explained(dim=dim, implementation="cuda:sm90").forward:
        log = ptxas.log(kernel, tmp_path)
        assert " 0 bytes stack frame" in log and not re.search(r"warning|\(C75\d\d\)", log), log


KINDS = "plain", "outlier-channels", "common-parts"

# The stand-in gives a kernel two arrays, so one has Q, K and `used_keys`, and the other all the results.
ON_STANDIN = """#define FMHA_INSTRUCTION_SET 90
#include "attention/auxiliary/channel_statistics.h"
#include "attention/auxiliary/round_to_int8.h"
using namespace fmha;
constexpr Int8Config kConfig{{DType::kBFloat16, {dim}}};
constexpr int kRows = {rows}, kColumns = kConfig.columns();
struct Kernel {{ struct Params {{ const u16* operands; signed char* codes; }}; }};
extern "C" __global__ void kernel(const Kernel::Params x) {{
  auto* terms = reinterpret_cast<KeyTerms*>(x.codes + 6 * kRows * kColumns);
  const auto side = [&](int heads, int before, const int* used) {{
    return Int8Side{{x.operands + before * {dim}, Extents::dense(kRows, heads), heads, used,
                    x.codes + before * kColumns, terms + before}};
  }};
  const auto* used = reinterpret_cast<const int*>(x.operands + 6 * kRows * {dim});
  {kernel}<kConfig>::run({{side(4, 0, nullptr), side(2, 4 * kRows, used),
                          (ChannelStatistics*)(terms + 6 * kRows), nullptr,
                          4 * ceil_div(kRows, kConfig.block_rows())}});
}}
"""


def scores_on_standin(standin, query, key, used):
    rows, dim, columns = query.shape[1], 72, 96
    counts = np.tile(used.cumsum(dtype=np.int32), 2).view(query.dtype)
    operands = np.concatenate([query.ravel(), key.ravel(), counts])
    results = np.full(6 * rows * (columns + 16) + 2 * 128 * 16, -1, np.int8)
    for kernel, blocks, threads in ("FindChannelStatistics", 2, 512), ("RoundToInt8", 18, 256):
        source = ON_STANDIN.format(kernel=kernel, rows=rows, dim=dim)
        launch = {"blocks": blocks, "threads": threads, "shared_bytes": 2**14}
        standin.call("kernel", [operands], [results], name="kernel", source=source, **launch)
    codes, of_queries, _, of_keys, _ = np.split(results, np.cumsum([6 * columns, 32, 32, 32]) * rows)
    codes = np.float64(codes).reshape(6, rows, -1)
    of_keys = np.float64(of_keys.view(jnp.bfloat16)).reshape(2, rows, 8).repeat(2, 0)[:, None]
    inverse_scale, addend = np.split(of_queries.view(np.float32).reshape(4, rows, 2), 2, -1)
    sums = codes[:4] @ codes[4:].repeat(2, 0).swapaxes(1, 2) + inverse_scale * of_keys[..., 1:4].sum(-1)
    assert np.abs(sums).max() < 2**22 and (of_keys[..., 0] == 1.5 * 2**23).all()
    return sums * of_keys[..., 4] / inverse_scale + addend


def scores(query, key):
    return np.einsum("tnh,snh->nts", np.float64(query[0]), np.float64(key[0]).repeat(2, 1))


@pytest.mark.slow
def test_the_rounding_kernels_on_the_standin(standin):
    query, key, _ = hard_operands("common-parts", 270, 270, 72)
    query[:, 0] *= 50  # It is sampled, and left out.
    found = scores_on_standin(standin, query, key, np.ones(270, bool))
    exact, emulated = (x[:, 1:] for x in (scores(query, key), scores(*int8.rounded(query, key))))
    # Only a value at a tie may round the other way.
    assert np.linalg.norm(found[:, 1:] - emulated) < np.linalg.norm(emulated - exact) / 10


@pytest.mark.slow
@pytest.mark.parametrize("garbage", [0, 3e4, np.nan])
def test_hidden_keys_do_not_coarsen_the_others_on_the_standin(standin, garbage):
    query, key, _ = hard_operands("common-parts", 270, 270, 72)
    used = np.random.default_rng(0).random(270) < 0.3
    exact, emulated = (x[..., used] for x in (scores(query, key), scores(*int8.rounded(query, key))))
    key[:, ~used] = garbage
    found = scores_on_standin(standin, query, key, used)
    assert np.isfinite(found).all()
    assert np.linalg.norm(found[..., used] - exact) < 1.1 * np.linalg.norm(emulated - exact)


def on(implementation):
    return (
        functools.partial(int8.float32_attention, in_int8=True)
        if implementation == "emulated"
        else int8.on_hopper
    )


each_implementation = pytest.mark.parametrize(
    "implementation", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@each_implementation
@pytest.mark.parametrize("model", ["smollm", "vit"])
@pytest.mark.slow_except("smollm")
def test_the_hardest_heads_of_real_models(model, implementation):
    with np.load(ROOT / f"tests/data/pretrained_attention/{model}.npz") as file:
        operands, is_causal = [file[name] for name in ("query", "key", "value")], model == "smollm"
    found = on(implementation)(*operands, is_causal=is_causal)
    errors = int8.errors(found, int8.float32_attention(*operands, is_causal))
    print(f"off by up to {errors.max():.2%}")
    assert 0.002 < errors.max() < int8.BOUND, errors


@each_implementation
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_outliers_and_common_parts(kind, implementation):
    operands = hard_operands(kind, 300, 2000, 128)
    errors = int8.errors(on(implementation)(*operands), int8.float32_attention(*operands))
    assert errors.max() < int8.BOUND, errors


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kind", KINDS)
def test_128k_keys(kind, dim):
    operands = hard_operands(kind, 200, 2**17, dim)
    found = int8.on_hopper(*operands)
    errors = int8.errors(found, int8.float32_attention(*operands))
    print(f"off by up to {errors.max():.2%}")
    assert errors.max() < int8.BOUND, errors
    assert int8.errors(found, int8.float32_attention(*operands, in_int8=True)).max() < errors.max() / 2


@each_implementation
@pytest.mark.slow
def test_a_huge_query_does_not_coarsen_the_others(implementation):
    query, key, value = hard_operands("plain", 300, 2000, 128)
    query[:, 0] *= 1000  # The sample has it.
    found, expected = on(implementation)(query, key, value), int8.float32_attention(query, key, value)
    assert int8.errors(found[:, 1:], expected[:, 1:]).max() < int8.BOUND


@pytest.mark.gpu
def test_a_nan_reaches_the_rows_that_see_it_and_no_statistics():
    query, key, value = hard_operands("plain", 300, 300, 128)
    usual = int8.on_hopper(query, key, value, is_causal=True)
    query[:, 0], key[:, 264] = np.nan, np.nan  # The sample has both.
    found = np.float32(int8.on_hopper(query, key, value, is_causal=True))
    assert np.isnan(found[:, 0]).all() and np.isnan(found[:, 264:]).all()
    assert int8.errors(found[:, 1:256], usual[:, 1:256]).max() < int8.BOUND


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_queries_that_are_nearly_all_mean_keep_the_sums_in_range(dim):
    query, key, value = hard_operands("plain", 200, 500, dim)
    query = (query[:, :1] + query / 1000).astype(jnp.bfloat16)
    assert (
        int8.errors(int8.on_hopper(query, key, value), int8.float32_attention(query, key, value)).max()
        < int8.BOUND
    )


DIMS = [(64, None), (128, None), (128, None), (256, None), (72, 200), (192, 128)]
CASES = [
    *(
        dataclasses.replace(x, dtype="float16") if x.dtype == "float32" else x
        for x in combinations.drawn(8, 24, DIMS)
    ),
    Case(380, 260, 128, heads=(30, 6), batch=(5,)),
    Case(130, 5000, 128, heads=(8, 2), batch=(1,), lengths="k"),
    Case(300, 300, 128, mods="every-index"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_option_is_near_that_in_16_bits(case):
    found, usual = (
        UnderJax("cuda:sm90").forward(
            dataclasses.replace(case, precision=x), as_called(case), *case.inputs()[:3], **case.options()
        )
        for x in ("8bit", "default")
    )
    for name in found:
        got, want = np.float64(found[name]), np.float64(usual[name])
        finite = np.isfinite(want)
        np.testing.assert_array_equal(got[~finite], want[~finite], name)
        assert np.linalg.norm(got[finite] - want[finite]) <= int8.BOUND * np.linalg.norm(want[finite]), name
