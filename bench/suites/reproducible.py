"""Our training with `reproducible=True`, against our own default."""

import dataclasses
import functools
from collections.abc import Sequence

from bench.harness import report
from bench.harness.race_suite import record_race
from bench.harness.settings import Settings
from bench.suites import dense
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.contenders import OURS
from bench.suites.attention.programs import Prepare

DEFAULT = "default"
CASES = [case for case in dense.CASES if case.length >= 4096 and case.head_dim <= 128]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    field: dict[str, Prepare] = {
        OURS: functools.partial(contenders.ours, reproducible=True),
        DEFAULT: contenders.ours,
    }
    # The forward pass is reproducible either way.
    settings = dataclasses.replace(settings, passes=(Pass.TRAINING,))
    print_rows = functools.partial(report.print_costs, ours_title="reproducible")
    return record_race("reproducible", cases, field, settings, print_rows)
