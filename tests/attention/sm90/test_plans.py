"""How the planner shares out the sm90 pass with five GEMMs. This needs no GPU."""

import pytest

from tests.support import plans


def main_pass(queries, keys, **changes):
    problem = plans.problem(queries=queries, keys=keys, **changes)
    return next(kernel for kernel in plans.backward_kernels(problem) if kernel.name.endswith("_dq_dk_dv"))


@pytest.mark.parametrize(
    ("queries", "keys", "changes", "rotates"),
    [
        (900, 900, {}, True),
        (9000, 9000, {}, True),
        (900, 900, {"causal": True}, False),
        (900, 900, {"reproducible": True}, False),
        (900, 900, {"batches": 32, "key_heads": 4}, False),
        (9000, 600, {}, False),
        (40_000, 40_000, {}, False),
    ],
)
def test_tiles_start_at_different_blocks_only_if_they_still_share_l2(queries, keys, changes, rotates):
    assert (".rotates" in main_pass(queries, keys, **changes).source) == rotates


def test_short_uneven_tiles_leave_multiprocessors_to_the_postprocess_kernel():
    short, long, few_heads = (
        main_pass(length, length, batches=batches, causal=True).blocks
        for length, batches in ((900, 24), (9000, 24), (900, 2))
    )
    assert 0.9 * long < short < long == few_heads == plans.H100.multiprocessors


@pytest.mark.parametrize("batches", [1, 3, 5, 11])
def test_long_equal_tiles_take_no_more_waves_than_they_need(batches):
    tiles, blocks = batches * 16 * 40, main_pass(5120, 5120, batches=batches).blocks
    assert -(-tiles // blocks) == -(-tiles // plans.H100.multiprocessors)
