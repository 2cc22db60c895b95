"""How the planner shares out the sm90 pass with five GEMMs, and what it gives float32. This needs no GPU."""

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


def float32_passes(head_dim=64, **changes):
    kernels = plans.backward_kernels(plans.problem("float32", head_dim, **changes))
    return [kernel.name.removeprefix("attention_backward_") for kernel in kernels[1:]]


@pytest.mark.parametrize("head_dim", [8, 64, 128])
@pytest.mark.parametrize(
    "changes",
    [{}, {"reproducible": True}, {"extras": plans.extras(bias=(1, 16, 4096, 4096), bias_gradient=True)}],
    ids=["plain", "reproducible", "shared-bias"],
)
def test_tf32_has_a_pass_for_dq_and_one_for_dk_and_dv(head_dim, changes):
    assert float32_passes(head_dim, **changes) == ["sm90_shift", "sm90_dq", "sm90_dk_dv"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"full_precision": True}, 'precision="highest" forbids'),
        ({"head_dim": 136}, "up to 128 in float32, not 136"),
        ({"value_dim": 20}, "multiples of 8 up to 128 in float32, not 20"),
    ],
)
def test_other_float32_backward_passes_stay_with_the_warp_family(changes, reason):
    assert all(name.startswith("warp") for name in float32_passes(**changes))
    with pytest.raises(ValueError, match=reason):
        float32_passes(**changes, forced="sm90")


@pytest.mark.parametrize(
    ("head_dim", "forced", "last"), [(32, "", "short"), (32, "sm90", "sm90_dk_dv"), (128, "", "sm90_dk_dv")]
)
def test_float32_keeps_the_short_pass_where_it_fits(head_dim, forced, last):
    problem = plans.problem("float32", head_dim, queries=80, keys=80, forced=forced)
    assert plans.backward_kernels(problem)[-1].name == f"attention_backward_{last}"


def test_float32_tangent_stays_with_the_warp_family():
    (kernel,) = plans.tangent_kernels(plans.problem("float32", 64))
    assert kernel.name == "attention_tangent_warp"


def test_delta_rounds_the_cotangent_just_where_the_passes_do():
    for fields, rounds in (({}, True), ({"forced": "warp"}, True), ({"full_precision": True}, False)):
        prepare = plans.backward_kernels(plans.problem("float32", 64, **fields))[0]
        assert (".tf32 = true" in prepare.source) == rounds
