"""Short sequences, whose backward pass is one kernel."""

import random

import jax
import numpy as np
import pytest

import jax_fmha
from jax_fmha import _extension
from tests.attention.test_common_parts import assert_near_the_yardstick, with_common_parts
from tests.support import plans
from tests.support.accuracy import check
from tests.support.attention import combinations, functions
from tests.support.attention.case import Case
from tests.support.backends import OnStandIn, both_passes

pytestmark = pytest.mark.usefixtures("strict_promotion")

SHORT_PASS = "attention_backward_short"


def backward_names(case, device="sm_90", **options):
    options = functions.closed(case.options() | options)
    explanation = jax_fmha.explain(*case.inputs()[:3], **options, precision=case.precision, device=device)
    return [kernel.name for kernel in explanation.backward if "mask" not in kernel.name]


CASES = [
    Case(49, 49, 32, batch=(5,), bias="nts"),
    Case(16, 16, heads=(4, 2), is_causal=True, sinks=True, residual_gradient=True, dropout=0.2),
    Case(8, 8, 128, "float16", heads=(3, 1), qkv=True, layout="BNTH"),
    Case(20, 20, 16, batch=(3, 2), bias="bnts", mask="abts"),  # Examples that share a bias lie apart.
    Case(30, 12, 16, batch=(2, 3), bias="as", more_biases=(("bnts", "float32"),), lengths="qk"),
    Case(9, 77, 21, value_dim=72, window=30, offset="each", softcap=2.5),
    Case(100, 10, 20, segments="packed", bias="bnts"),
    Case(32, 32, 80, heads=(2, 1), mods="every-index", softcap=5.0, bias="ts"),
    Case(17, 33, 40, "float32", precision="default", is_causal=True),
    Case(1, 1, 256),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow_except("standin and 49x49x32", "standin and 16x16x64")
@pytest.mark.exhaustive_for("xla", "8x8x128 and standin", "32x32x80 and standin", "1x1x256 and standin")
@pytest.mark.standin_atoms_for("49x49x32", "16x16x64", "9x77x21")
def test_accuracy(case, backend):
    assert backward_names(case)[-1] == SHORT_PASS
    assert not check(case, backend)


def drawn(count):
    rng = random.Random(0)
    for i in range(count):
        features = {name for name in combinations.FEATURES if rng.random() < (0.75, 0.4)[i % 2]}
        sizes = rng.choice([(8, 8), (16, 16), (31, 31), (49, 49), (64, 64), (7, 50), (60, 13), (40, 128)])
        head_dim, value_dim = rng.choice([(16, None), (32, None), (64, None), (20, 7)])
        batch_and_heads = rng.choice([((3,), (2, 2)), ((2, 3), (2, 2)), ((2,), (6, 2)), ((), (4, 1))])
        case = combinations.of_sizes(
            rng, features, sizes, batch_and_heads,
            head_dim=head_dim, value_dim=value_dim, dtype=rng.choice(["bfloat16", "float16"]),
            traced_scale=i % 5 == 3, gradients=("bias", "sinks"),
        )  # fmt: skip
        case = combinations.with_more_arrays(rng, combinations.with_storage(rng, case))
        yield pytest.param(case, id=f"{i}-{case}")


@pytest.mark.parametrize("case", list(drawn(16)))
@pytest.mark.slow
@pytest.mark.exhaustive_for("xla", "standin")
@pytest.mark.standin_atoms_for("standin:tf32-0", "standin:volta-1", "standin:fma-2", "standin:turing-3")
def test_combination(case, backend):
    assert not check(case, backend)


@pytest.mark.parametrize("key_part", [3, 16])
@pytest.mark.parametrize("case", [*CASES[:2], Case(8, 8, 128), Case(64, 64, is_causal=True)], ids=str)
@pytest.mark.slow
@pytest.mark.exhaustive_for("xla", "standin and 8x8x128", "standin and 64x64x64")
def test_common_parts(case, key_part, implementation):
    inputs = with_common_parts(case, key_part)
    for x in inputs:  # Padding, which leaves a sample of the keys too few to find their center.
        x[:, -3:] = 0
    assert_near_the_yardstick(case, inputs, both_passes(case, inputs, {}, implementation))


@pytest.mark.slow
def test_large_tied_scores_share_their_weight(implementation):
    query, key, value, d_output, _ = Case(16, 16).inputs()
    query, key = (x * x.dtype.type(2.0**24) for x in (query, np.broadcast_to(key[:, :1], key.shape)))

    def d_value(value):
        return jax.vjp(lambda x: jax_fmha.attention(query, key, x, implementation=implementation), value)[1](
            d_output
        )[0]

    want = d_output.astype(np.float64).mean(1, keepdims=True)
    assert np.abs(np.float64(jax.jit(d_value)(value)) - want).max() < 0.01 * np.abs(want).max()


@pytest.mark.slow
def test_shift_pass_takes_every_head_where_the_short_pass_does_not_fit(standin):
    case = Case(20, 20, 8, value_dim=400, heads=(1, 1), bias="ts", lengths="k")
    assert "attention_backward_warp_shift" in backward_names(case)
    assert not check(case, OnStandIn(standin, "warp"))


@pytest.mark.parametrize("device", plans.DEVICES)
def test_every_gpu_has_the_short_pass_where_the_key_center_is_omitted(device):
    most = _extension.ALWAYS_SHORT
    case = Case(most, most, most, heads=(64, 1), batch=(1,), softcap=2.0, bias="ts", dropout=0.1)
    assert backward_names(case, device) == backward_names(CASES[0], device) == [SHORT_PASS]


def test_key_center_is_kept_where_the_short_pass_is_not_certain():
    def has_it(case, **options):
        return "attention_key_center" in backward_names(case, **options)

    assert not has_it(Case(64, 64)) and has_it(Case(64, 64), implementation="cuda:sm90")
    assert all(map(has_it, (Case(64, 65), Case(64, 64, value_dim=65), Case(64, 64, dtype="float32"))))


def test_longer_problems_and_the_scales_gradient_have_the_usual_passes():
    assert SHORT_PASS not in backward_names(Case(1, 129), "sm_80") + backward_names(Case(129, 16), "sm_80")
    assert SHORT_PASS not in backward_names(Case(16, 16), scale=jax.ShapeDtypeStruct((), "float32"))


def test_thread_blocks_take_several_examples_only_for_a_shared_bias():
    def blocks(bias_batches):
        extras = plans.extras(bias=(bias_batches, 16, 32, 32), bias_gradient=True)
        (kernel,) = plans.backward_kernels(plans.problem(batches=4096, queries=32, keys=32, extras=extras))
        return kernel.blocks

    assert 8 * blocks(1) < blocks(4096) == 4096 * 16
