"""One suite for every back end: outputs and all gradients, under the rule in support/accuracy.py."""

import itertools

import numpy as np
import pytest

from tests.support.accuracy import Case, check, run
from tests.support.dense import dense_attention

pytestmark = pytest.mark.usefixtures("strict_promotion")

HEAD_DIMS = (64, 128, 256)
LENGTHS = [(1, 1), (239, 1), (1, 300), (5, 2), (113, 203), (128, 128), (257, 641), (777, 385), (1024, 1024)]
HEADS = [(2, 2), (6, 2), (3, 1), (1, 1)]
DTYPES = ("bfloat16", "float16")


def grid():
    """Every length, head dim and mask together; dtypes and heads rotate through them."""
    for i, (lengths, head_dim, is_causal) in enumerate(itertools.product(LENGTHS, HEAD_DIMS, (False, True))):
        yield Case(
            *lengths,
            head_dim,
            DTYPES[(i + i // 6) % 2],
            is_causal,
            HEADS[(i + i // 4) % 4],
            residual_gradient=i % 3 == 0,
        )


@pytest.fixture(params=["xla", pytest.param("cuda", marks=pytest.mark.gpu)])
def implementation(request):
    return request.param


@pytest.mark.parametrize("case", list(grid()), ids=str)
def test_grid(case, implementation):
    assert not check(case, implementation)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_more_tiles_than_multiprocessors(head_dim, is_causal, implementation):
    assert not check(
        Case(300, 290, head_dim, is_causal=is_causal, heads=(16, 8), batch=(3, 4)), implementation
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(4092, 4092, is_causal=True, heads=(1, 1), batch=()),
        Case(2500, 77, 128, heads=(2, 2), batch=()),
        Case(600, 600, 128, is_causal=True, heads=(8, 1), batch=(1,)),
        Case(600, 700, 256, "float16", is_causal=True, heads=(8, 1), batch=(1,)),
        Case(400, 500, 64, is_causal=True, heads=(4, 2), reproducible=True),
        Case(500, 400, 128, "float16", reproducible=True, residual_gradient=True),
    ],
    ids=str,
)
def test_long_walks_and_reproducible(case, implementation):
    assert not check(case, implementation)


@pytest.mark.parametrize("scale", [0.0, -1.0, -0.1, 1.0])
def test_scale_comes_before_the_mask(scale, implementation):
    assert not check(Case(300, 300, is_causal=True, scale=scale), implementation)


def test_zero_scale_gives_the_running_mean(implementation):
    case = Case(200, 200, dtype="float16", is_causal=True, scale=0.0)
    inputs = case.inputs()
    mean = np.cumsum(inputs[2].astype(np.float64), axis=1) / np.arange(1, 201)[:, None, None]
    np.testing.assert_allclose(run(case, inputs, implementation)["output"], mean, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "offsets",
    [
        pytest.param(np.linspace(-200, 200, 700), id="rising"),
        pytest.param(np.linspace(200, -200, 700), id="falling"),
        pytest.param(np.linspace(12, 0, 700), id="creeping"),
        pytest.param(np.eye(700)[0] * 150, id="sink"),
        pytest.param(np.eye(700)[350] * 11, id="spike"),
        pytest.param(np.full(700, -150.0), id="all-low"),
    ],
)
def test_scores_far_from_those_seen_so_far(offsets, dtype, implementation):
    # One key can hold a head's largest error, and the largest of only a few such errors is mostly chance.
    case = Case(150, 700, dtype=dtype, scale=0.125, heads=(12, 12))
    inputs = case.inputs()
    inputs[0][..., 0] = 8
    inputs[1][..., 0] = offsets[:, None]
    assert not check(case, implementation, inputs)


@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
def test_nan_reaches_what_it_reaches_in_the_formula(operand, implementation):
    case = Case(300, 400)
    inputs = case.inputs()
    inputs[operand][1, 77, 0, 5] = np.nan
    assert not check(case, implementation, inputs)


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_residual_has_float32_accuracy(head_dim, implementation):
    case = Case(300, 500, head_dim, is_causal=True)
    inputs = case.inputs()
    exact = dense_attention(*inputs, scale=head_dim**-0.5, is_causal=True, dtype=np.float64)
    np.testing.assert_allclose(
        run(case, inputs, implementation)["residual"], exact["residual"], atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(
    "case",
    [
        Case(113, 203, 20, "float32", value_dim=7, residual_gradient=True),
        Case(700, 1100, 1, "float32", is_causal=True, heads=(4, 2)),
        Case(192, 192, 257, "float16", is_causal=True),
    ],
    ids=str,
)
def test_portable_path_takes_float32_and_any_head_dim(case):
    assert not check(case, "xla")
