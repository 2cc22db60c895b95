"""A traced window gives what a static one does, whatever its value."""

import jax
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import violations
from tests.support.attention import paging
from tests.support.attention.case import Case

pytestmark = pytest.mark.usefixtures("strict_promotion")

MOST = 2**31 - 1
# Local, global, and negative sides, of which the last two leave no key.
WINDOWS = np.array(
    [(70, 0), (MOST, MOST), (0, 150), (-3, 40), (200, -130), (-1, -1), (-MOST - 1, 5)], np.int32
)


def both_passes(case, implementation):
    query, key, value, d_output, _ = case.inputs()
    options = case.options() | {"implementation": implementation, "precision": case.precision}

    def run(window, key=key, value=value):
        output, pull_back = jax.vjp(
            lambda *xs: jax_fmha.attention(*xs, **options, local_window_size=window), query, key, value
        )
        return dict(
            zip(("output", "d_query", "d_key", "d_value"), (output, *pull_back(d_output)), strict=True)
        )

    return run


@pytest.mark.parametrize("over", ["scan", "vmap"])
@pytest.mark.parametrize("segments", [None, "packed"])
@pytest.mark.exhaustive_for("standin", "None-vmap", "packed-scan")
@pytest.mark.slow_except("xla-None-scan")
def test_one_program_serves_every_window(implementation, segments, over):
    case = Case(270, 300, 16, heads=(2, 1), batch=(1,), segments=segments)
    run = both_passes(case, implementation)
    found = jax.jit(jax.vmap(run) if over == "vmap" else lambda xs: jax.lax.map(run, xs))(WINDOWS)
    for i, window in enumerate(WINDOWS.tolist()):
        results = {name: np.asarray(x[i]) for name, x in found.items()}
        assert not violations(case, case.inputs(), results, local_window_size=window), window


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_hidden_blocks_are_skipped(implementation):
    """A block that was visited would spread its NaN, since 0 * NaN is NaN."""
    case = Case(130, 1100, 16, heads=(2, 1), batch=(1,))
    run, (_, key, value, *_) = jax.jit(both_passes(case, implementation)), case.inputs()
    key[:, 900:] = value[:, 900:] = np.nan
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in run(100, key, value).values())


@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow
def test_pages_behind_the_window_reach_nothing(implementation):
    case = Case(3, 640, 16, is_causal=True, heads=(4, 2), batch=(3,), lengths="k", window=(300, 0))
    operands, options = paging.paged(case, case.inputs(), 16)

    def attend(left):
        window = {"local_window_size": (left, 0), "implementation": implementation}
        return jax_fmha.paged_attention(*operands, **options | window)

    results = {"output": np.asarray(jax.jit(attend)(300))}
    assert not violations(case, case.inputs(), results, **paging.as_contiguous(case))


@pytest.mark.parametrize(("dtype", "size"), [("int64", 2**40), ("uint32", 2**32 - 1), ("int8", 127)])
def test_a_large_side_of_any_dtype_is_open(dtype, size):
    x = np.random.default_rng(0).standard_normal((9, 1, 8), np.float32)
    with jax.enable_x64():
        got = jax.jit(lambda size: jax_fmha.attention(x, x, x, local_window_size=size))(np.array(size, dtype))
    np.testing.assert_allclose(got, jax_fmha.attention(x, x, x), atol=1e-6)


def test_flax_adapter_takes_one():
    x = np.random.default_rng(0).standard_normal((9, 1, 8), np.float32)

    def attend(left):
        return jax_fmha.flax.make_attention_fn(local_window_size=(left, 0))(x, x, x)

    np.testing.assert_allclose(jax.jit(attend)(2), attend(2), atol=1e-6)
