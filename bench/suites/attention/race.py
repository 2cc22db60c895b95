"""Races attention: a row for each case and pass."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future

from bench.harness.race import Checked, Pass, Settings, Skip, attempt, in_threads, race
from bench.harness.results import Row
from bench.suites.attention.cases import Case
from bench.suites.attention.contenders import UNFUSED_PEERS, load_peer
from bench.suites.attention.programs import Prepare, Program
from bench.suites.attention.reference import TOLERANCE, Expected, Reference


def _unmasked(case: Case) -> Case:
    return dataclasses.replace(case, causal=False)


def _race_case(
    case: Case,
    names: Sequence[str],
    programs: Mapping[tuple, Future[Program]],
    reference: Future[Reference],
    settings: Settings,
) -> Iterator[Row]:
    @functools.cache
    def expected() -> Expected:
        return reference.result().expected(case.inputs(), case.causal)

    def check(pass_: Pass, name: str) -> Checked:
        runner = programs[name, case, pass_].result().bind(expected().inputs)
        errors = reference.result().errors(runner.results(), expected())
        return Checked(runner.repeat, errors, {"flops": case.flops(pass_)}, case.calls_a_dispatch)

    unranked = list(UNFUSED_PEERS) if case.fused_yardstick else []
    for pass_ in settings.passes:
        row = Row(case.name, case.params | {"pass": pass_.value}, TOLERANCE, pass_.value, unranked)
        yield race(row, names, functools.partial(check, pass_), settings.rounds)


def race_attention(
    ours: Mapping[str, Prepare], peers: Sequence[str], cases: Sequence[Case], settings: Settings
) -> Iterator[Row]:
    """Races our ways of calling jax_fmha, and those of `peers` that the settings allow."""
    loaded = {name: attempt(load_peer, name) for name in peers if name in settings.peers}
    names, passes = [*ours, *loaded], settings.passes

    def prepare(name: str, case: Case, pass_: Pass) -> Program:
        if name in case.outpaced_peers:
            raise Skip("it is known to be far slower here than another peer, and takes long to compile")
        return (ours.get(name) or loaded[name].result())(case, pass_)

    def warm_up(case: Case, name: str) -> None:
        inputs = case.inputs()
        for pass_ in passes:
            programs[name, case, pass_].result().bind(inputs).repeat(1)

    references = in_threads("compiling the references", Reference, zip(map(_unmasked, cases)), settings)
    programs = in_threads(
        "compiling the programs", prepare, itertools.product(names, cases, passes), settings
    )
    in_threads("compiling our kernels", warm_up, itertools.product(cases, ours), settings)
    for case in cases:
        yield from _race_case(case, names, programs, references[(_unmasked(case),)], settings)


def training_only(settings: Settings) -> Settings:
    return dataclasses.replace(settings, passes=(Pass.TRAINING,))
