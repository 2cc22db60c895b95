"""The handlers under XLA on a GPU: graphs, threads, repeats and very large arrays."""

import dataclasses
import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support import backends
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.xla import programs
from tests.support.xla.graphs import recording_graphs

pytestmark = pytest.mark.gpu

BOTH_FAMILIES = pytest.mark.parametrize("implementation", ["cuda", "cuda:warp"])


def both_passes(query, key, value, d_output, **options):
    output, pull_back = jax.vjp(functools.partial(jax_fmha.attention, **options), query, key, value)
    return output, *pull_back(d_output)


def assert_same_bits(got, want):
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.asarray(a).view(np.uint16), np.asarray(b).view(np.uint16))


STEP = functools.partial(both_passes, is_causal=True, reproducible=True)
MANY_TILES = Case(700, 700, 128, heads=(8, 4), batch=(10,))


@pytest.mark.parametrize(
    "case", [MANY_TILES, Case(2, 5000, 128, heads=(8, 2))], ids=["training", "split-keys"]
)
def test_cuda_graph_replays_with_new_inputs(case, tmp_path):
    step = STEP if case is MANY_TILES else functools.partial(STEP, is_causal=False)
    options = {"xla_gpu_graph_min_graph_size": 1, "xla_dump_to": str(tmp_path)}
    captured = jax.jit(step, compiler_options=options)
    plain = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
    inputs = case.inputs()[:4]
    with programs.without_compilation_cache():
        for shift in range(4):
            moved = [np.roll(x, shift, axis=1) for x in inputs]
            assert_same_bits(captured(*moved), plain(*moved))
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    outermost = [line for line in thunks.read_text().splitlines() if line[:1].strip()]
    assert any("kCommandBuffer" in line for line in outermost), thunks.read_text()
    assert not any("kCustomCall" in line for line in outermost), thunks.read_text()


def test_threads_compile_and_run_at_once():
    problems = [Case(300, 200, head_dim, "float16").inputs()[:4] for head_dim in (64, 128, 256)]
    step = jax.jit(STEP)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda inputs: jax.device_get(step(*inputs)), problems * 8))
    for inputs, got in zip(problems * 8, results, strict=True):
        assert_same_bits(got, step(*inputs))


def test_loading_kernels_spares_the_graphs_of_another_thread():
    inputs = Case(64, 64).inputs()[:3]

    def first_call(factor):
        # No other test has these functions, so each is a kernel that is not loaded yet.
        return jax_fmha.attention(*inputs, score_mod=lambda s, b, h, p, j: s * factor).block_until_ready()

    with recording_graphs(), ThreadPoolExecutor(8) as pool:
        outputs = list(pool.map(first_call, [1 + n / 1009 for n in range(1, 25)]))
    assert all(jnp.isfinite(output).all() for output in outputs)


LARGE = Case(2100, 2100, 128, is_causal=True, heads=(8, 4), batch=(4,))
WITH_OPTIONS = {
    "bias": "nts",
    "segments": "packed",
    "lengths": "k",
    "sinks": True,
    "softcap": 30.0,
    "dropout": 0.1,
}


@BOTH_FAMILIES
@pytest.mark.parametrize("reproducible", [False, True])
@pytest.mark.parametrize("options", [{}, WITH_OPTIONS], ids=["dense", "options"])
def test_500_repeats_give_equal_bits(options, reproducible, implementation):
    case, differing = dataclasses.replace(LARGE, reproducible=reproducible, **options), set()

    @jax.jit
    def differences(first, again):
        return jax.tree.map(lambda a, b: jnp.any(a.view(jnp.uint8) != b.view(jnp.uint8)), first, again)

    def repeated(function):
        def run(*arguments):
            step, arguments = jax.jit(function), jax.device_put(arguments)
            first = step(*arguments)
            for _ in range(500):
                found = jax.device_get(differences(first, step(*arguments)))
                differing.update(name for name, differs in found.items() if differs)
            return first

        return run

    results = backends.both_passes(case, case.inputs(), {}, implementation, jit=repeated)
    assert all(x.any() for x in results.values())
    # By default, these two are summed in no fixed order.
    assert differing <= (set() if reproducible else {"d_query", "d_bias"})


@BOTH_FAMILIES
def test_late_rows_of_a_long_sequence(implementation):
    length, late = 131072, 4
    inputs = Case(length, length, heads=(1, 1), batch=()).inputs()
    inputs[3][:-late] = 0
    got = jax.jit(functools.partial(both_passes, is_causal=True, implementation=implementation))(*inputs[:4])
    # The last rows alone see nearly all keys: one small dense problem each.
    want = [np.zeros((length, 1, 64)) for _ in got]
    for row in range(length - late, length):
        one, seen = slice(row, row + 1), slice(row + 1)
        parts = (x[part] for x, part in zip(inputs, (one, seen, seen, one, one), strict=True))
        exact = dense_attention(*parts, scale=0.125, is_causal=False, dtype=np.float64)
        for total, part, name in zip(
            want, (one, one, seen, seen), ("output", "d_query", "d_key", "d_value"), strict=True
        ):
            total[part] += exact[name]
    for a, b, rows in zip(got, want, (slice(-late, None), *[slice(None)] * 3), strict=True):
        assert np.linalg.norm(np.asarray(a, np.float64)[rows] - b[rows]) < 6e-3 * np.linalg.norm(b[rows])


@pytest.mark.parametrize(
    ("copies", "case"),
    [
        pytest.param(65536, Case(4, 4, heads=(8, 8), batch=(1,)), id="batch-65536"),
        pytest.param(2, Case(2, 3, heads=(65536, 65536), batch=(1,)), id="heads-65536"),
        pytest.param(1030, Case(1024, 272, 128, heads=(16, 1), batch=(1,)), id="over-2^31-elements"),
    ],
)
def test_last_of_many_copies_equals_the_first(copies, case):
    @functools.partial(jax.jit, static_argnums=0)
    def first_and_last(implementation, *inputs):
        results = both_passes(
            *(jnp.broadcast_to(x, (copies, *x.shape[1:])) for x in inputs), implementation=implementation
        )
        return [(x[0], x[-1]) for x in results]

    inputs = case.inputs()
    exact = dense_attention(*inputs, scale=case.head_dim**-0.5, is_causal=False, dtype=np.float64)
    # In one test, so that two processes never need this much memory at once.
    for implementation in ("cuda", "cuda:warp"):
        results = first_and_last(implementation, *inputs[:4])
        for pair, name in zip(results, ("output", "d_query", "d_key", "d_value"), strict=True):
            errors = [np.linalg.norm(np.asarray(got, np.float64) - exact[name][0]) for got in pair]
            assert np.max(errors) < 6e-3 * np.linalg.norm(exact[name]), (implementation, name)
