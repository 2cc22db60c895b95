"""The race of steps that Python dispatches, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax.numpy as jnp
import pytest

from bench.harness.chain import Plan
from bench.suites.dispatch import DISPATCH, DOT
from bench.suites.dispatched import race
from bench.suites.dispatched.cases import Contender
from bench.suites.quantized_matmul.contenders import PLAIN
from tests.bench.support import lines_of

OWN, SHARED, ATTENTION, _, LLAMA, WIDE, _ = DISPATCH.cases


def tiny(step, *names, shapes=((64, 64),)):
    field = {name: step.field[name] for name in names}
    return dataclasses.replace(step, field=field, x_shape=(1, 64), shapes=shapes, layers=3)


@pytest.mark.slow
def test_calls_are_compared_with_the_plain_matmul(run, fix_times):
    fix_times(6e-6, **{"ours int8": 3e-6})
    cases = [tiny(OWN, "ours int8", DOT), tiny(SHARED, DOT), dataclasses.replace(ATTENTION, layers=3)]
    rows = run("dispatch", [*cases, tiny(WIDE, "ours int8", "cublas")])
    assert all(
        0 < entry.errors["result"] < row.tolerance / 5 for row in rows for entry in row.entries.values()
    )
    host, _, wide = map(lines_of, DISPATCH.tables(rows))
    assert host == [
        ["operands", "`int8`", "`jnp.dot`", "`attention`"],
        ["each call's own", "1.0 (0.50x)", "2.0", "2.0"],
        ["shared by all calls", "", "2.0", ""],
    ]
    assert wide[1:] == [["float16", "1.0 (2.00x)", "2.0"]]


def test_step_with_a_state_also_runs_in_a_loop_and_a_wrong_one_fails(run, fix_times, monkeypatch):
    monkeypatch.setattr(race, "_LOOP_PLAN", Plan(1, 1, laps=4))
    fix_times(8e-6)
    step = tiny(LLAMA, DOT, shapes=((64, 96), (64, 64), (64, 256), (128, 64)))
    step.field["ours wrong"] = Contender(PLAIN, lambda x, weight: jnp.dot(x, weight.at[:4].set(0)))
    (row,) = run("dispatch", [step], passes_check=False)
    assert list(filter(row.wrong_results, row.entries)) == ["ours wrong", "ours wrong loop"]
    assert lines_of(DISPATCH.tables([row])[1])[1] == ["bfloat16", "8.0", "2.0", "4.00x"]
