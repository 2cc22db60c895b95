"""The benchmark of the dense product checks results before it times them."""

import dataclasses
import json

import pytest

from bench import timing
from bench.settings import Settings
from bench.suites import gemm

SMALL = [dataclasses.replace(case, size=48) for case in gemm.CASES[1::2] if not case.atom]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 1e-4)
    return Settings(out=tmp_path, rounds=1)


def test_every_dtype_is_checked_and_timed(settings, capsys):
    assert gemm.run(SMALL, settings)
    rows = json.loads((settings.out / "gemm.json").read_text())["rows"]
    assert [len(row["contenders"]) for row in rows] == [2] * 7 and "WRONG" not in capsys.readouterr().out


def test_a_wrong_result_fails(settings, monkeypatch):
    monkeypatch.setattr(gemm, "_ours", lambda case, a, b: gemm._xla(case, b, a))
    assert not gemm.run(SMALL[:1], settings)
