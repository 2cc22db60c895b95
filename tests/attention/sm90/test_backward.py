"""The parts of the sm90 backward pass that only long or unusual problems reach."""

import numpy as np
import pytest

from tests.support.accuracy import check
from tests.support.attention.case import Case
from tests.support.backends import UnderJax

pytestmark = pytest.mark.gpu

SM90 = UnderJax("cuda:sm90")


@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize("reproducible", [False, True])
def test_queries_that_no_tile_visits_get_zeros(head_dim, reproducible):
    """Nothing zeroes their part of the accumulator, which holds NaN here."""
    case = Case(1100, 300, head_dim, is_causal=True, offset=-700, reproducible=reproducible)
    assert not check(case, SM90)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_tiles_of_one_step(head_dim):
    assert not check(Case(900, 900, head_dim, window=(0, 0), heads=(6, 6), batch=(4,)), SM90)


@pytest.mark.parametrize(("keys", "head_dim"), [(1000, 64), (1000, 128), (1100, 64), (1100, 128)])
def test_with_and_without_a_first_store(keys, head_dim):
    assert not check(Case(700, keys, head_dim, heads=(8, 4), batch=(5,)), SM90)


@pytest.mark.parametrize("head_dim", [40, 128])
def test_tiles_that_start_at_different_blocks(head_dim):
    assert not check(Case(700, 900, head_dim, heads=(4, 4), batch=(5,)), SM90)


@pytest.mark.parametrize(
    "case",
    [
        Case(520, 520, is_causal=True, heads=(8, 8), batch=(32,)),
        Case(520, 520, heads=(8, 4), batch=(32,), qkv=True),
        Case(2300, 2300, 128, heads=(5, 5), batch=(4,)),
    ],
    ids=str,
)
def test_postprocess_beside_the_last_pass(case):
    """Too many tiles for the dense formula. A head that was read too soon would lack one of them."""
    inputs = case.inputs()
    got, want = (np.float32(x.run(case, inputs)["d_query"]) for x in (SM90, UnderJax("cuda:warp")))
    assert (np.linalg.norm(got - want, axis=(1, 3)) < 0.01 * np.linalg.norm(want, axis=(1, 3))).all()


@pytest.mark.parametrize("segments", ["packed", "shuffled"])
def test_ranked_tiles(segments):
    case = Case(1300, 1300, 128, is_causal=True, segments=segments, heads=(10, 5), batch=(3,))
    assert not check(case, SM90)


def test_a_cotangent_that_is_not_finite_stays_in_its_column_of_dv():
    """Its delta is NaN, which as an addend would reach the weights."""

    def add_nan(inputs):
        inputs[3][1, 77, 0, 5] = np.nan

    assert not check(Case(300, 400), SM90, add_nan)


@pytest.mark.parametrize("head_dim", [64, 128])
def test_small_blocks_for_the_gradients_of_several_tables(head_dim):
    assert not check(Case(300, 300, head_dim, value_dim=128, mods="every-index"), SM90)


@pytest.mark.parametrize("scale", [1e-12, 1e-35, -3.0])
def test_addends_with_any_scale(scale):
    assert not check(Case(300, 300, is_causal=True, offset=-9, scale=scale), SM90)


@pytest.mark.parametrize(
    "case",
    [
        Case(300, 264, bias="nts", batch=(9,)),
        Case(270, 270, 32, bias="nts", bias_dtype="float32", is_causal=True, heads=(4, 2), batch=(2, 5)),
        Case(200, 400, 128, "float16", bias="nts", lengths="qk", dropout=0.2, softcap=5.0, batch=(8,)),
        Case(400, 136, 72, value_dim=200, bias="nts", segments="packed", mask="bs", sinks=True, batch=(8,)),
        Case(300, 264, 32, bias="nts", more_biases=(("bns", "bfloat16"),), heads=(4, 2), batch=(9,)),
        Case(300, 267, bias="nts", more_biases=(("bs", "float16"),), segments="packed", batch=(9,)),
        Case(130, 136, 320, bias="nts", batch=(40,), heads=(1, 1)),
        Case(130, 136, 512, bias="nts", batch=(12,), heads=(1, 1)),
        Case(130, 136, 256, value_dim=512, bias="nts", batch=(12,), heads=(1, 1)),
        # More tiles than multiprocessors.
        Case(130, 264, 32, bias="nts", heads=(48, 12), batch=(4,)),
        Case(130, 264, 32, bias="nts", bias_dtype="float32", heads=(24, 24), batch=(5,)),
    ],
    ids=str,
)
def test_pass_for_a_bias_that_many_examples_share(case):
    assert not check(case, SM90)
