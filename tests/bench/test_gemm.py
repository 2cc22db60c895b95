"""The benchmark of the dense product checks results before it times them."""

import dataclasses
import json

import jax
import pytest

from bench.harness import timing
from bench.harness.settings import Settings
from bench.suites import gemm

SMALL = [dataclasses.replace(case, size=48) for case in gemm.CASES[1::2] if not case.atom]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-4)
    return Settings(out=tmp_path, rounds=1)


def test_every_dtype_is_checked_and_timed(settings):
    assert gemm.run(SMALL, settings)
    rows = json.loads((settings.out / "gemm.json").read_text())["rows"]
    assert [len(row["contenders"]) for row in rows] == [2] * 7
    wrong = {(row["case"], name) for row in rows for name, x in row["contenders"].items() if not x["correct"]}
    # The tests turn autotuning off, and XLA's untuned GPU kernel then gets this product wrong.
    assert wrong <= ({("int8 a@b.T 48^3", "xla")} if jax.default_backend() == "gpu" else set())


def test_a_wrong_result_fails(settings, monkeypatch):
    monkeypatch.setattr(gemm, "_ours", lambda case, a, b: gemm._xla(case, b, a))
    assert not gemm.run(SMALL[:1], settings)
