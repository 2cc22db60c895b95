"""The race of ragged matmuls, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import numpy as np
import pytest

import jax_fmha
from bench.harness import chain
from bench.harness.chain import Plan
from bench.harness.results import Entry, Row
from bench.suites.experts import EXPERTS
from bench.suites.ragged_matmul import contenders
from bench.suites.ragged_matmul.cases import Experts, RaggedCase
from tests.bench.support import lines_of, replace_packages

TINY = RaggedCase(Experts(4, 128, 16, chosen=2), rows=12)


@pytest.fixture
def run(run, monkeypatch, fix_times):
    fix_times()
    monkeypatch.setattr(Experts, "stacks", 2)
    monkeypatch.setattr(RaggedCase, "plan", lambda *_: Plan(operands=2, length=2, laps=2))
    return run


@pytest.mark.parametrize("case", EXPERTS.cases, ids=lambda case: case.name)
def test_routes_fill_the_rows_and_overflow_l2(case):
    experts, plan = case.experts, contenders.ours(case).plan
    sizes = np.stack([case.group_sizes(index) for index in range(plan.operands)])
    assert (sizes.sum(1) == case.rows).all() and sizes.max() <= case.rows // experts.chosen
    read = {(index % experts.stacks, expert) for index, expert in np.argwhere(sizes)}
    assert len(read) * experts.bytes_each >= 3.9 * chain.L2_BYTES
    if case.rows > experts.count:
        assert (sizes.max() > 8 * sizes.mean()) == case.skewed


def test_table_is_against_the_fastest_of_tokamax():
    seconds = {"ours": 2e-6, "xla": 1e-6, "tokamax bf16": 9e-6, "tokamax int4 tiled": 5e-6}
    row = Row("", dataclasses.asdict(TINY), 0.1, entries={k: Entry(x, {}, {}) for k, x in seconds.items()})
    assert lines_of(EXPERTS.tables([row])[0])[1] == [
        "4 of 128 x 16",
        "even",
        "12",
        "2.0",
        "5.0, int4",
        "2.50x",
        "1.0",
    ]


def test_every_contender_is_right_or_skipped(run, monkeypatch):
    replace_packages(monkeypatch, {"tokamax": None})
    for row in run("experts", [TINY, dataclasses.replace(TINY, skewed=True)]):
        assert list(row.entries) == ["ours", "xla"] and len(row.skipped) == 6
        assert all(0 < entry.errors["result"] < row.tolerance / 2 for entry in row.entries.values())


@pytest.mark.slow
def test_rows_given_to_the_wrong_expert_fail_the_suite(run, monkeypatch):
    right = jax_fmha.quantized_ragged_dot
    monkeypatch.setattr(jax_fmha, "quantized_ragged_dot", lambda x, w, sizes: right(x, w, sizes[::-1]))
    (row,) = run("experts", [TINY], passes_check=False, peers=())
    assert row.wrong_results("ours")
