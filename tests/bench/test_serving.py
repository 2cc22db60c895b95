"""The races of a server's steps, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import numpy as np
import pytest

from bench.harness import chain
from bench.harness.chain import Plan
from bench.suites.attention.reference import TOLERANCE
from bench.suites.served import race, reference
from bench.suites.served.cases import Request, Step, alike
from bench.suites.served.contenders import Contender, JaxPeer
from bench.suites.served.pools import FP8, INT8
from bench.suites.served.race import ServingCase
from bench.suites.serving import CONTIGUOUS, FLAT, PAGED, SERVING
from tests.bench.support import lines_of
from tests.support.xla import programs

SIZES = {"query_heads": 4, "key_heads": 2, "head_dim": 64}
MIXED = Step((Request(11, 20), Request(1, 37), Request(1, 5)), **SIZES)
CHUNKS = Step(alike(2, 3, 32), **SIZES)
PEER = JaxPeer(implementation="cudnn" if jax.default_backend() == "gpu" else "xla")
CASES = [
    ServingCase("mixed", MIXED, (PAGED, FLAT)),
    ServingCase("8-bit", MIXED, (Contender(dtype=INT8), Contender(flat=True, dtype=FP8))),
    ServingCase("prefill", Step(alike(1, 32, 32), **SIZES), (CONTIGUOUS, PEER)),
    ServingCase("chunks", CHUNKS, (Contender(page_size=48, reproducible=True), PEER)),
    ServingCase("latent", dataclasses.replace(CHUNKS, key_heads=1, head_dim=96, value_dim=64), (PAGED,)),
    ServingCase("top-k", Step(alike(2, 1, 16), held_keys=64, **SIZES), (PAGED, Contender(page_size=1))),
]
STEPS = {case.name: case.step for case in SERVING.cases}
OUR_ENTRANTS = [
    pytest.param(case.step, x, id=f"{case.name}-{x.name}")
    for case in SERVING.cases
    for x in case.contenders
    if not isinstance(x, JaxPeer)
]


@pytest.fixture
def run(run, fix_times, monkeypatch):
    fix_times(6.0, **{CONTIGUOUS.name: 3.0})
    monkeypatch.setattr(race, "plan", lambda *_: Plan(operands=2, length=2, laps=3))
    monkeypatch.setattr(reference, "BLOCK_ROWS", 8)
    return run


def test_pools_overflow_l2_in_chains_that_make_a_graph():
    for case in SERVING.cases:
        for contender in case.contenders:
            plan = race.plan(case.step, contender)
            assert plan.operands * case.step.cache_bytes(contender.dtype) >= 4 * chain.L2_BYTES
            assert plan.length >= 8
            assert plan.length % plan.operands == 0


def test_work_counts_visible_pairs_and_a_latent_once():
    assert MIXED.flops == 2 * (sum(range(10, 21)) + 37 + 5) * 4 * 128
    assert MIXED.cache_bytes("bfloat16") == 2 * MIXED.cache_bytes(FP8) == 2 * 62 * 2 * 64 * 2
    assert STEPS["latent-N16"].flops == 2 * 64 * 4096 * 16 * (576 + 512)
    assert STEPS["latent-N16"].cache_bytes("bfloat16") == 64 * 4096 * 576 * 2


def test_chosen_rows_are_distinct_and_lie_all_over_the_pool():
    slots = Contender(page_size=1).slots(STEPS["top-k"])
    assert np.unique(slots).size == 32 * 2048
    assert (np.ptp(slots, axis=1) > 31 * 32_768).all()
    assert (np.diff(slots) == 1).mean() < 0.01


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.slow_except("mixed")
def test_every_contender_is_checked(case, run):
    (row,) = run("serving", [case])
    assert list(row.entries) == [x.name for x in case.contenders]
    assert all(0 < entry.errors["output"] < TOLERANCE / 2 for entry in row.entries.values())


def test_a_failure_leaves_the_others_in_the_table(run, capsys):
    case = ServingCase("chunks", CHUNKS, (PAGED, Contender(implementation="none"), CONTIGUOUS, PEER))
    run("serving", [case], passes_check=False, peers=())
    assert [
        (name, time, speedup) for _, name, time, _, _, speedup in lines_of(capsys.readouterr().out)[-3:]
    ] == [
        ("ours paged", "1,000,000.0", ""),
        ("ours paged none", "FAILED", "-"),
        ("ours contiguous", "500,000.0", "2.00x"),
    ]


def test_a_contender_of_another_case_has_not_failed(run, capsys):
    run("serving", [ServingCase(x.name, CHUNKS, (x,)) for x in (PAGED, CONTIGUOUS)], peers=())
    assert "FAILED" not in capsys.readouterr().out


def test_check_sees_the_mask_the_table_and_each_token(monkeypatch):
    monkeypatch.setattr(reference, "BLOCK_ROWS", 8)
    query, pool, slots = MIXED.query(0), PAGED.pool_type(MIXED).make(0), PAGED.slots(MIXED)
    prefill, decodes = jax.jit(PAGED.serve, static_argnums=0)(MIXED, PAGED.batches(MIXED, query), pool)

    def error(prefill=prefill, decodes=decodes, slots=slots, causal=True):
        return reference.worst_error(MIXED, [prefill, decodes], query, pool, slots, causal)

    assert error() < TOLERANCE
    assert error(causal=False) > TOLERANCE
    assert error(slots=slots[::-1]) > TOLERANCE
    assert error(prefill=prefill.at[0, -1].multiply(1.03)) > TOLERANCE
    assert error(decodes=decodes.at[-1, 0, 0, 0].set(np.nan)) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(("step", "contender"), OUR_ENTRANTS)
def test_chain_on_an_h100_calls_our_kernels_and_copies_no_pool(step, contender):
    with jax.default_device(programs.imagined_h100s()[0]):
        program = race.compile_chain(step, contender)
    calls = 1 if contender.flat else len(step.runs)
    assert programs.kernel_calls(program.compiled.as_text())["forward"] >= calls * program.plan.length
    assert program.temporary_bytes < step.cache_bytes(contender.dtype) / 2
