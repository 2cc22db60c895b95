"""Compiles every contender for every case, then checks and times them, a case at a time."""

import contextlib
import dataclasses
import itertools
import traceback
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from bench.harness import timing
from bench.harness.progress import progress
from bench.harness.rows import Entry, Row
from bench.harness.settings import Settings
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.contenders import OURS, PEERS, UNFUSED_PEERS
from bench.suites.attention.programs import Prepare, Program, Skip, reason_for
from bench.suites.attention.reference import Expected, Reference

Programs = dict[str, Future[Program]]  # By contender. A future also holds a refusal.


def _unmasked(case: Case) -> Case:
    return dataclasses.replace(case, causal=False)


def _prepare(name: str, prepare: Prepare, case: Case, pass_: Pass) -> Program:
    if name in case.outpaced_peers:
        raise Skip("it is known to be far slower here than another peer, and takes long to compile")
    return prepare(case, pass_)


def _compile_ahead(
    cases: Sequence[Case], contenders: Mapping[str, Prepare], settings: Settings
) -> tuple[dict[tuple[Case, Pass], Programs], dict[Case, Future[Reference]]]:
    heats = list(itertools.product(cases, settings.passes))
    programs: dict[tuple[Case, Pass], Programs] = {heat: {} for heat in heats}
    progress(f"compiling {len(cases)} cases for {', '.join(contenders)} on {settings.jobs} threads")
    with ThreadPoolExecutor(settings.jobs) as pool:
        references = {case: pool.submit(Reference, case) for case in set(map(_unmasked, cases))}
        for (name, prepare), heat in itertools.product(contenders.items(), heats):
            programs[heat][name] = pool.submit(_prepare, name, prepare, *heat)

    # Our kernels compile in their first call. That waits until now, so as not to disturb XLA's tuning.
    def call(case: Case, name: str) -> None:
        with contextlib.suppress(Exception):  # The heat meets it again, and reports it.
            inputs = case.inputs()
            for pass_ in settings.passes:
                programs[case, pass_][name].result().bind(inputs).repeat(1)

    progress("compiling our kernels")
    with ThreadPoolExecutor(settings.jobs) as pool:
        for case, name in itertools.product(cases, contenders.keys() - PEERS.keys()):
            pool.submit(call, case, name)
    return programs, references


def _run_heat(
    case: Case, pass_: Pass, programs: Programs, reference: Reference, expected: Expected, rounds: int
) -> Row:
    repeats, errors, skipped = {}, {}, {}
    for name, program in programs.items():
        try:
            runner = program.result().bind(expected.inputs)
            errors[name] = reference.errors(runner.results(), expected)
        except Exception as error:
            if name == OURS:
                traceback.print_exc()
            skipped[name] = reason_for(error)
        else:
            repeats[name] = runner.repeat
    entries = {}
    for name, seconds_a_dispatch in timing.median_seconds(repeats, rounds).items():
        seconds = seconds_a_dispatch / case.calls_a_dispatch
        entries[name] = Entry(seconds, case.flops(pass_) / seconds / 1e12, errors[name])
    unranked = tuple(name for name in entries if case.fused_yardstick and name in UNFUSED_PEERS)
    return Row(case.name, pass_, entries, skipped, unranked)


def race(cases: Sequence[Case], contenders: Mapping[str, Prepare], settings: Settings) -> Iterator[Row]:
    """Gives a row for every case and pass, whatever fails in another."""
    programs, references = _compile_ahead(cases, contenders, settings)
    for case in cases:
        expected = None
        for pass_ in settings.passes:
            try:
                reference = references[_unmasked(case)].result()
                expected = expected or reference.expected(case.inputs(), case.causal)
                row = _run_heat(case, pass_, programs[case, pass_], reference, expected, settings.rounds)
            except Exception as error:
                traceback.print_exc()
                row = Row(case.name, pass_, {}, dict.fromkeys(contenders, reason_for(error)))
            yield row
