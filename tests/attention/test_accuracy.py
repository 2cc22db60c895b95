"""One suite for every back end: outputs and all gradients, under the rule in support/accuracy.py."""

import itertools

import numpy as np
import pytest

from tests.support.accuracy import check, violations
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.backends import FORCED, OnStandIn, UnderJax, both_passes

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


@pytest.mark.parametrize("case", list(grid()), ids=str)
@pytest.mark.exhaustive_for("standin")
# Both dtypes, GQA and MQA, causal and not, with partial tiles.
@pytest.mark.slow_except("113x203x64-bfloat16", "113x203x128-float16")
@pytest.mark.standin_atoms_for(
    "113x203x64", "113x203x128", "113x203x256", "239x1x64", "1x300x128", "257x641x64"
)
def test_grid(case, backend):
    assert not check(case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["sm90", "warp"])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_more_tiles_than_multiprocessors(head_dim, is_causal, family):
    case = Case(300, 290, head_dim, is_causal=is_causal, heads=(16, 8), batch=(3, 4))
    assert not check(case, UnderJax(f"cuda:{family}"))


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
@pytest.mark.exhaustive_for("standin-4092x4092x64", "standin-600x600x128", "standin-600x700x256")
@pytest.mark.slow_except("xla-400x500x64")
@pytest.mark.standin_atoms_for("2500x77x128", "400x500x64")
def test_long_main_loops_and_reproducible(case, backend):
    assert not check(case, backend)


@pytest.mark.parametrize("scale", [0.0, -1.0, -0.1, 1.0])
@pytest.mark.slow_except("0.0")
def test_scale_comes_before_the_mask(scale, backend):
    assert not check(Case(300, 300, is_causal=True, scale=scale), backend)


@pytest.mark.parametrize("scale", [0.0, -0.1, 0.1])
@pytest.mark.slow
def test_scale_comes_before_a_block_mask(scale, implementation):
    """With a positive scale, a partial block is masked first, and may then keep the stale max."""
    case = Case(140, 300, 32, mask="ts", scale=scale, batch=(1,))
    assert not violations(case, case.inputs(), both_passes(case, case.inputs(), {}, implementation))


@pytest.mark.slow
def test_zero_scale_gives_the_running_mean(backend):
    case, backend = backend.fit(Case(200, 200, dtype="float16", is_causal=True, scale=0.0))
    inputs = [x.astype(np.float16).astype(x.dtype) for x in case.inputs()]  # Exact in TF32 too.
    mean = np.cumsum(inputs[2].astype(np.float64), axis=1) / np.arange(1, 201)[:, None, None]
    np.testing.assert_allclose(backend.run(case, inputs)["output"], mean, rtol=1e-3, atol=1e-6)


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
# Each tile rescales the online softmax.
@pytest.mark.slow_except("rising-bfloat16")
@pytest.mark.standin_atoms_for("rising-bfloat16", "spike-float16")
def test_scores_far_from_those_seen_so_far(offsets, dtype, backend):
    # One key can hold a head's largest error, and the largest of only a few such errors is mostly chance.
    case = Case(150, 700, 16, dtype, scale=0.125, heads=(12, 12))

    def add_offsets(inputs):
        inputs[0][..., 0] = 8
        inputs[1][..., 0] = offsets[:, None]

    assert not check(case, backend, add_offsets)


@pytest.mark.parametrize("size", [30.0, 1000.0, 10000.0])
@pytest.mark.slow_except("10000.0")
def test_large_scores_keep_their_weights(size, backend):
    """Each query has one key that is far the best, so every weight is 0 or 1."""
    case, backend = backend.fit(Case(300, 300, 128, "float16", heads=(1, 1), batch=()))
    query, key, value, d_output, d_residual = case.inputs()
    query = key = (key.astype(np.float32) * size).astype(key.dtype)
    value, d_output = (x.astype(np.float16).astype(x.dtype) for x in (value, d_output))  # Exact in TF32 too.
    results = backend.run(case, [query, key, value, d_output, d_residual])
    np.testing.assert_array_equal(results["output"], value)
    np.testing.assert_array_equal(results["d_value"], d_output)


@pytest.mark.parametrize("size", [1000.0, 29952.0])
@pytest.mark.slow
def test_equal_large_scores_get_equal_weights(size, backend):
    case, backend = backend.fit(Case(16, 384, 128, "float16", heads=(1, 1), batch=()))
    inputs = case.inputs()
    inputs[0][...] = inputs[1][...] = size
    mean = np.broadcast_to(inputs[2].astype(np.float64).mean(0), (16, 1, 128))
    np.testing.assert_allclose(backend.run(case, inputs)["output"], mean, atol=2e-4, rtol=0)


@pytest.mark.parametrize("operand", range(3), ids=["query", "key", "value"])
@pytest.mark.slow_except("key")
def test_nan_reaches_what_it_reaches_in_the_formula(operand, backend):
    def add_nan(inputs):
        inputs[operand][1, 77, 0, 5] = np.nan

    assert not check(Case(300, 400), backend, add_nan)


@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
@pytest.mark.slow
def test_nan_reaches_every_row_that_sees_it(operand, backend):
    """The dense formula also gives it to the rows that do not, as 0 * NaN. We skip most of those."""
    case, backend = backend.fit(Case(400, 400, is_causal=True, heads=(2, 2), batch=()))
    inputs = case.inputs()
    inputs[operand][333, 0, 5] = np.nan
    output = backend.run(case, inputs)["output"].astype(np.float32)
    assert np.isnan(output[333:, 0, 5]).all() and np.isfinite(output[:, 1]).all()


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
@pytest.mark.slow_except("64")
def test_residual_has_float32_accuracy(head_dim, backend):
    case, backend = backend.fit(Case(300, 500, head_dim, is_causal=True))
    inputs = [x.astype(np.float16).astype(x.dtype) for x in case.inputs()]  # Exact in TF32 too.
    exact = dense_attention(*inputs, scale=head_dim**-0.5, is_causal=True, dtype=np.float64)
    np.testing.assert_allclose(backend.run(case, inputs)["residual"], exact["residual"], atol=1e-5, rtol=0)


ODD_DIMS = [
    Case(192, 192, 16),
    Case(113, 203, 1, is_causal=True, heads=(4, 2)),
    Case(270, 300, 20, value_dim=7, residual_gradient=True),
    Case(150, 170, 100, "float16", is_causal=True),
    Case(192, 192, 257, "float16", is_causal=True, batch=()),
    Case(140, 75, 33, value_dim=600, heads=(2, 1), batch=()),
    Case(70, 140, 1030, value_dim=2, batch=()),
    Case(290, 300, 72, is_causal=True, batch=()),
    Case(260, 260, 192, value_dim=128, is_causal=True, batch=()),
]


@pytest.mark.parametrize("case", ODD_DIMS, ids=str)
# A head that is both padded and sliced.
@pytest.mark.slow_except("192x192x257")
def test_odd_head_dims(case, backend):
    assert not check(case, backend)


@pytest.mark.parametrize("forced", FORCED)
@pytest.mark.parametrize("case", [ODD_DIMS[2], ODD_DIMS[4]], ids=str)
@pytest.mark.slow_except("270x300x20")
def test_every_atom_on_the_standin(case, forced, standin):
    assert not check(case, OnStandIn(standin, forced))


@pytest.mark.slow
def test_dq_accumulator_beside_a_pass_for_dv(standin):
    assert not check(Case(257, 259, 176, heads=(1, 1), batch=()), OnStandIn(standin, "warp"))


@pytest.mark.parametrize(("head_dim", "value_dim"), [(65536, 3), (3, 65536)])
@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
@pytest.mark.standin_atoms_for("3-65536")
def test_widest_head(head_dim, value_dim, backend):
    if isinstance(
        backend, OnStandIn
    ):  # Each slice of dQ and dK recomputes the scores, which takes it too long.
        head_dim = min(head_dim, 4096)
    assert not check(Case(5, 9, head_dim, heads=(1, 1), batch=(), value_dim=value_dim), backend)


@pytest.mark.parametrize(
    "case",
    [
        Case(113, 203, 20, "float32", value_dim=7, residual_gradient=True),
        Case(700, 1100, 1, "float32", is_causal=True, heads=(4, 2)),
        Case(300, 300, 64, "float32", is_causal=True, precision="default"),
    ],
    ids=str,
)
@pytest.mark.slow_except("113x203x20")
def test_float32(case, backend):
    assert not check(case, backend)


SM90_DIMS = [
    (8, 8),
    (40, 40),
    (80, 80),
    (96, 96),
    (160, 160),
    (192, 192),
    (248, 248),
    (256, 64),
    (64, 256),
    (128, 24),
    (24, 128),
    (112, 200),
]


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [(197, 197), (400, 530)], ids=str)
@pytest.mark.parametrize(("head_dim", "value_dim"), SM90_DIMS)
def test_sm90_takes_multiples_of_8(head_dim, value_dim, lengths):
    case = Case(*lengths, head_dim, is_causal=head_dim % 16 == 0, heads=(4, 2), value_dim=value_dim)
    assert not check(case, UnderJax("cuda:sm90"))
