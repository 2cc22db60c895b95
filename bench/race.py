"""Compiles every contender for every case, then checks and times them, a case at a time."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from jax import Array

from bench import timing
from bench.cases import Case, Inputs, Pass
from bench.contenders import OURS, UNFUSED_PEERS
from bench.programs import Prepare, Program, reason_for
from bench.progress import progress
from bench.reference import Reference
from bench.rows import Entry, Row
from bench.settings import Settings

Programs = dict[str, Future[Program]]  # By contender. A future also holds a refusal.


def _unmasked(case: Case) -> Case:
    return dataclasses.replace(case, causal=False)


def _compile_ahead(
    cases: Sequence[Case], contenders: Mapping[str, Prepare], settings: Settings
) -> tuple[dict[tuple[Case, Pass], Programs], dict[Case, Reference]]:
    heats = list(itertools.product(cases, settings.passes))
    programs: dict[tuple[Case, Pass], Programs] = {heat: {} for heat in heats}
    progress(f"compiling {len(cases)} cases for {', '.join(contenders)} on {settings.jobs} threads")
    with ThreadPoolExecutor(settings.jobs) as pool:
        references = {case: pool.submit(Reference, case) for case in set(map(_unmasked, cases))}
        for (name, prepare), heat in itertools.product(contenders.items(), heats):
            programs[heat][name] = pool.submit(prepare, *heat)

    # Our kernels compile in their first call. That waits until now, so as not to disturb XLA's tuning.
    def call_ours(case: Case) -> None:
        inputs = case.inputs()
        for pass_ in settings.passes:
            programs[case, pass_][OURS].result().bind(inputs).repeat(1)

    progress("compiling our kernels")
    with ThreadPoolExecutor(settings.jobs) as pool:
        list(pool.map(call_ours, cases))
    return programs, {case: reference.result() for case, reference in references.items()}


def _run_heat(
    case: Case,
    pass_: Pass,
    programs: Programs,
    inputs: Inputs,
    reference: Reference,
    expected: Sequence[Array],
    rounds: int,
) -> Row:
    repeats, errors, skipped = {}, {}, {}
    for name, program in programs.items():
        try:
            runner = program.result().bind(inputs)
            results = runner.results()
        except Exception as error:
            if name == OURS:
                raise
            skipped[name] = reason_for(error)
        else:
            repeats[name], errors[name] = runner.repeat, reference.errors(results, expected)
    entries = {
        name: Entry(seconds, case.flops(pass_) / seconds / 1e12, errors[name])
        for name, seconds in timing.median_seconds(repeats, rounds).items()
    }
    unranked = tuple(name for name in entries if case.fused_yardstick and name in UNFUSED_PEERS)
    return Row(case.name, pass_, entries, skipped, unranked)


def race(cases: Sequence[Case], contenders: Mapping[str, Prepare], settings: Settings) -> Iterator[Row]:
    programs, references = _compile_ahead(cases, contenders, settings)
    for case in cases:
        inputs, reference = case.inputs(), references[_unmasked(case)]
        expected = reference.expected(inputs, case.causal)
        for pass_ in settings.passes:
            yield _run_heat(case, pass_, programs[case, pass_], inputs, reference, expected, settings.rounds)
