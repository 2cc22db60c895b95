"""The sm90 backward kernel in TF32, behind whichever forward kernel the planner gives."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jax_fmha
from tests.attention.test_common_parts import assert_near_the_yardstick, error, with_common_parts
from tests.support.accuracy import check, violations
from tests.support.attention import combinations, functions
from tests.support.attention.case import Case
from tests.support.backends import UnderJax

pytestmark = pytest.mark.gpu

PLANNED = UnderJax("cuda")
tf32 = functools.partial(Case, dtype="float32", precision="default")


def run(case, inputs):
    options = functions.closed(case.options()) | {"precision": case.precision}
    assert jax_fmha.explain(*inputs[:3], **options).backward[-1].name == "attention_backward_sm90_dk_dv"
    return PLANNED.run(case, inputs)


def assert_meets_the_rule(case):
    inputs = case.inputs()
    assert not violations(case, inputs, run(case, inputs))


@pytest.mark.parametrize("lengths", [(197, 197), (400, 530)], ids=str)
@pytest.mark.parametrize(
    ("head_dim", "value_dim"), [(x, x) for x in (8, 32, 40, 64, 72, 96, 128)] + [(128, 24), (24, 128)]
)
def test_head_dims(head_dim, value_dim, lengths):
    causal = head_dim % 16 == 0 and lengths[0] > 200
    assert_meets_the_rule(tf32(*lengths, head_dim, is_causal=causal, heads=(4, 2), value_dim=value_dim))


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "case",
    [
        pytest.param(tf32(300, 290, heads=(16, 8), batch=(3, 4)), id="more-tiles-than-multiprocessors"),
        pytest.param(tf32(700, 300, is_causal=True, offset=-400, heads=(8, 8), batch=(5,)), id="no-step"),
        pytest.param(tf32(500, 500, window=(0, 0), heads=(8, 8), batch=(5,)), id="few-steps"),
        pytest.param(tf32(600, 200, heads=(8, 1), batch=(1,)), id="split-main-loop"),
        pytest.param(tf32(130, 5000, heads=(8, 2), batch=(1,), lengths="k"), id="listed-tiles"),
        pytest.param(tf32(239, 1), id="one-key"),
        pytest.param(tf32(300, 264, bias="nts", batch=(5,)), id="shared-bias"),
        pytest.param(
            tf32(300, 264, bias="nts", bias_dtype="bfloat16", more_biases=(("bs", "float32"),), heads=(4, 2)),
            id="staged-bias",
        ),
        pytest.param(tf32(300, 300, mods="every-index", traced_scale=True), id="functions"),
    ],
)
def test_main_loops(case, head_dim):
    assert_meets_the_rule(dataclasses.replace(case, head_dim=head_dim))


@pytest.mark.parametrize(
    "case",
    [
        dataclasses.replace(case, dtype="float32", precision="default")
        for case in combinations.drawn("tf32 backward", 24, [(64, None), (32, None), (128, None), (40, 104)])
        if case.queries > 128
    ],
    ids=str,
)
def test_combination(case):
    assert_meets_the_rule(case)


@pytest.mark.parametrize("key_part", [3, 16])  # 3 raises no flag.
@pytest.mark.parametrize("head_dim", [64, 128])
def test_common_parts(head_dim, key_part):
    case = tf32(400, 530, head_dim, is_causal=True, heads=(4, 2))
    inputs = with_common_parts(case, key_part)
    assert_near_the_yardstick(case, inputs, run(case, inputs))


def test_values_halfway_between_two_of_tf32_are_rounded_alike_everywhere():
    """TMA rounds V and dO for dP, and other kernels round them for delta. With one key, the two cancel."""
    case = tf32(239, 1)
    inputs = case.inputs()
    for x in inputs[2:4]:
        x.view(np.uint32)[...] = x.view(np.uint32) & 0xFFFFE000 | 0x1000
    assert np.abs(run(case, inputs)["d_query"]).max() < 2e-5


@pytest.mark.parametrize("size", [30.0, 10000.0])
def test_large_scores_keep_their_weights(size):
    """Each query has one key that is far the best, so every weight is 0 or 1."""
    case = tf32(300, 290, 64, heads=(4, 2))
    _, key, value, d_output, d_residual = case.inputs()
    key, d_output = key * np.float32(size), np.float32(np.float16(d_output))  # Exact in TF32 too.
    best = np.arange(300) % 290
    want = np.zeros(value.shape)
    np.add.at(want, (slice(None), best), d_output.reshape(2, 300, 2, 2, 64).sum(3))
    got = run(case, [key[:, best].repeat(2, axis=2), key, value, d_output, d_residual])
    assert error(got["d_value"], want) < 1e-5


def test_nan_reaches_what_it_reaches_in_the_formula():
    def add_nan(inputs):
        inputs[3][1, 77, 0, 5] = np.nan

    assert not check(tf32(197, 197, heads=(4, 2)), PLANNED, add_nan)


def test_results_are_the_same_each_time():
    case = tf32(700, 900, heads=(8, 4), batch=(5,), reproducible=True)
    inputs = case.inputs()
    jax.tree.map(np.testing.assert_array_equal, run(case, inputs), run(case, inputs))
