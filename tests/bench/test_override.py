"""The override suite, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import pytest

from bench.suites import load_suite
from jax_fmha._override import fused
from tests.bench.support import lines_of


def tiny(case):
    return dataclasses.replace(
        case, config=dataclasses.replace(case.config, layers=1, heads=2, head_dim=16, length=16)
    )


TINY = {case.name.partition("-H")[0]: tiny(case) for case in load_suite("override").cases}


@pytest.mark.slow
@pytest.mark.exhaustive_for("keras", "equinox", "linen", "dropout")
@pytest.mark.parametrize("name", TINY)
def test_both_steps_agree_and_get_a_line(name, run, fix_times, capsys):
    fix_times(ours=2e-3, original=6e-3)
    (row,) = run("override", [TINY[name]])
    assert list(row.entries["ours"].errors) == ["loss", "gradient"][: 1 if "dropout" in name else 2]
    head, line = lines_of(capsys.readouterr().out)[-2:]
    assert (head[2:4], line[2:4], line[-1]) == (["without, ms", "with, ms"], ["6.00", "2.00"], "3.00x")


@pytest.mark.slow
def test_wrong_gradient_fails(run, fix_times, monkeypatch):
    attention = fused.attention
    monkeypatch.setattr(
        fused, "attention", lambda *x, **options: attention(*jax.lax.stop_gradient(x), **options)
    )
    fix_times()
    (row,) = run("override", [TINY["nnx"]], passes_check=False)
    assert list(row.wrong_results("ours")) == ["gradient"]
