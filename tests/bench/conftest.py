import dataclasses
import json

import pytest

from bench import cli
from bench.harness import suite
from bench.harness.race import Settings
from bench.harness.results import Result
from bench.suites import load_suite
from jax_fmha._measure import timing


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    return Settings(out=tmp_path / "out", peers=cli.PEER_NAMES, rounds=1, jobs=2)


@pytest.fixture
def run(settings):
    """Runs a suite on the given cases, checks its verdict, and returns the rows of its file."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    def run(name, cases, passes_check=True, **changes):
        verdict = suite.run(name, load_suite(name), cases, dataclasses.replace(settings, **changes))
        assert verdict == passes_check
        path = settings.out / f"{name}.json"
        json.loads(path.read_text(), parse_constant=refuse)
        return Result.load(path).rows

    return run


@pytest.fixture
def fix_times(monkeypatch):
    """Gives each contender that many seconds, by name or by default. Returns who took turns, race by race."""

    def fix(default=6.0, **seconds):
        def median_seconds(repeats, *_):
            races.append(set(repeats))
            for repeat in repeats.values():
                repeat(1)
            return {name: seconds.get(name, default) for name in repeats}

        races = []
        monkeypatch.setattr(timing, "median_seconds", median_seconds)
        return races

    return fix
