"""The dense cases with our mma.sync kernels forced, against the peer that uses the same instructions."""

import functools
from collections.abc import Sequence

from bench.harness.race_suite import run_race
from bench.harness.settings import Settings
from bench.suites import dense
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case

PEERS = ("fa2",)
CASES = dense.CASES


def run(cases: Sequence[Case], settings: Settings) -> bool:
    ours = functools.partial(contenders.ours, implementation="cuda:warp")
    return run_race("warp", cases, ours, PEERS, settings)
