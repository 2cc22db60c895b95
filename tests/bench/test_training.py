"""The training suite, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import pytest

import jax_fmha
from bench.suites.attention import workloads
from tests.bench.support import lines_of


def tiny(case):
    group = case.query_heads // case.key_heads
    return dataclasses.replace(case, batch=2, length=24, query_heads=2 * group, key_heads=2, head_dim=32)


TINY = {x.case.label: x._replace(case=tiny(x.case)) for x in workloads.WORKLOADS}


@pytest.mark.exhaustive
@pytest.mark.parametrize("label", TINY)
def test_every_contender_agrees_with_the_formula(label, run, monkeypatch):
    monkeypatch.setattr(workloads, "LAYERS", 2)
    (row,) = run("training", [TINY[label]])
    assert (len(row.entries) > 1, row.skipped) == (True, {})
    assert not any(map(row.wrong_results, row.entries))


def test_formula_agrees_with_xla_on_grouped_heads_a_bias_and_the_causal_mask(run, fix_times, monkeypatch):
    monkeypatch.setattr(jax_fmha, "attention", jax.nn.dot_product_attention)
    fix_times()
    case, contenders = TINY["wide"]
    (row,) = run("training", [workloads.Workload(dataclasses.replace(case, bias=True), contenders)], peers=())
    assert len(row.entries["ours"].errors) == 5


def test_wrong_tangent_fails_and_each_other_contender_gets_a_line(run, fix_times, monkeypatch, capsys):
    def attention(query, key, value, is_causal):
        return jax.nn.dot_product_attention(query, jax.lax.stop_gradient(key), value, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    fix_times(ours=2e-3, xla=6e-3, forward=1e-3)
    (row,) = run("training", [TINY["jvp"]], passes_check=False)
    assert [list(row.wrong_results(name)) for name in ("ours", "xla", "forward")] == [["result 1"], [], []]
    assert row.entries["xla"].figures["temporary_bytes"] > 0
    assert lines_of(capsys.readouterr().out)[-3:] == [
        ["case", "shape", "other", "ours, ms", "other, ms", "ours, MiB", "other, MiB", "speedup"],
        ["jvp", "B2 T24 N2 H32", "forward", "2.00 †", "1.00", "0 †", "0", "0.50x"],
        ["jvp", "B2 T24 N2 H32", "XLA", "2.00 †", "6.00", "0 †", "0", "3.00x"],
    ]


def test_failure_of_ours_is_a_row_and_peers_can_be_left_out(run, monkeypatch, capsys):
    monkeypatch.setattr(jax_fmha, "attention", lambda *_, **__: 1 / 0)
    (row,) = run("training", [TINY["short"]], passes_check=False, peers=())
    assert (row.entries, list(row.skipped)) == ({}, ["ours"])
    assert lines_of(capsys.readouterr().out)[-1][3:] == ["FAILED", "-", "FAILED", "-", "-"]
