"""The suites of `precision="8bit"`, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import pytest

import jax_fmha
from bench.harness.chain import Plan
from bench.suites import llama
from bench.suites.attention.cases import Case
from bench.suites.eight_bit import attention, matmuls, prefill
from bench.suites.quantized_matmul import contenders, race
from bench.suites.quantized_matmul.cases import Matmul, QuantizedCase
from tests.bench.support import lines_of
from tests.bench.test_decode import TINY_STEP


@pytest.mark.slow
def test_attention_is_in_int8_on_an_h100_and_is_checked(run, fix_times):
    for case in attention.ATTENTION8.cases:
        operands = jax.eval_shape(lambda case=case: attention._operands(case, case.dtype))
        found = jax_fmha.explain(*operands, is_causal=case.causal, precision="8bit", device="sm_90")
        assert found.reason.endswith("in int8"), case.name
    fix_times(ours=4.0)
    (row,) = run("attention8", [Case(1, 24, 2, 1, 32, causal=True)], peers=())
    lines = lines_of(attention.ATTENTION8.tables([row])[0])
    assert [(x[1], x[-1]) for x in lines[-2:]] == [("ours", ""), ("ours 16-bit", "1.50x")]


@pytest.mark.slow
def test_every_matmul_is_rounded_on_an_h100():
    for case in matmuls.W8A8.cases:
        source = jax.ShapeDtypeStruct((case.matmul.k, case.matmul.n), case.matmul.dtype)
        w = jax.eval_shape(contenders.quantized(case.format).encode, source)
        found = jax_fmha.explain(case.matmul.x_type, w, precision=case.matmul.precision, device="sm_90")
        assert "in 8 bits" in found.reason, case.name


@pytest.mark.slow
def test_matmuls_race_both_kinds_of_cublas(run, fix_times, monkeypatch):
    monkeypatch.setattr(race, "_COPIED_BYTES", 1024)
    monkeypatch.setattr(Matmul, "plan", lambda *_: Plan(operands=2, length=2, laps=1))
    fix_times(**{"cublas": 12.0, "cublas-fp8": 4.0})
    first = matmuls.W8A8.cases[1]
    (row,) = run("w8a8", [QuantizedCase(first.format, dataclasses.replace(first.matmul, m=16, k=128, n=32))])
    assert 0.02 < row.entries["cublas-fp8"].errors["result"] < row.tolerance
    assert lines_of(matmuls.W8A8.tables([row])[0])[2:] == [["cuBLAS, FP8", "3.00x"], ["`fp8-64`", "2.00x"]]


@pytest.mark.slow
def test_prefill_is_checked_and_compared_with_16_bits(run, fix_times, monkeypatch):
    monkeypatch.setattr(prefill, "FORMATS", ["int4"])
    fix_times(**{prefill.OURS_IN_16_BITS: 9.0})
    (row,) = run("prefill", [prefill.PrefillCase("tiny", TINY_STEP.config, 32)], peers=())
    assert all(0 < entry.errors["logits"] < llama.TOLERANCE for entry in row.entries.values())
    assert lines_of(prefill.PREFILL.tables([row])[0])[2][2] == "6,000.00 (1.50x)"
