"""The benchmark of the dense GEMM checks results before it times them."""

import dataclasses

import jax

from bench.suites import gemm
from tests.bench.support import lines_of

SMALL = [dataclasses.replace(case, size=48) for case in gemm.GEMM.cases[1::2] if not case.atom]


def test_every_dtype_is_checked_and_timed(run, capsys):
    rows = run("gemm", SMALL)
    assert [len(row.entries) for row in rows] == [2] * 11
    wrong = {(row.case, name) for row in rows for name in row.entries if row.wrong_results(name)}
    # The tests turn autotuning off, and XLA's untuned GPU kernel then gets these products wrong.
    excused = {(f"int8 {a}@b.T 48^3", "xla") for a in ("a", "a.T")}
    assert wrong <= (excused if jax.default_backend() == "gpu" else set())
    labels = [line[0] for line in lines_of(capsys.readouterr().out)]
    assert labels[-9:-4] == ["float32, TF32", "float64", "int8", "float8_e4m3fn", "float32, `highest`"]
    assert labels[-4:] == [f"{x}, with `a.T`" for x in ("bfloat16", "float32, TF32", "int8", "float8_e4m3fn")]


def test_a_wrong_result_fails(run, monkeypatch):
    monkeypatch.setattr(gemm, "_ours", lambda case, a, b: gemm._xla(case, b, a))
    (row,) = run("gemm", SMALL[:1], passes_check=False)
    assert row.wrong_results("ours")
