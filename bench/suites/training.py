"""The time and temporary memory of steps that are more than one plain call, or of an unusual size."""

import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.report import MIB, MILLISECONDS, Line, cell, table, times, title
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.attention.cases import Case
from bench.suites.attention.contenders import PEERS
from bench.suites.attention.reference import TOLERANCE
from bench.suites.attention.workloads import WORKLOADS, Contender, Workload
from jax_fmha._measure.arrays import QUICK_COMPILE, noise, relative_error
from jax_fmha._measure.timing import Runner, jax_runner, temporary_bytes

Program = jax.stages.Compiled


def _operands(case: Case, contender: Contender) -> list[Array]:
    return [noise(seed, case.dtype, *shape) for seed, shape in enumerate(contender.shapes)]


def _lower(function: Callable, case: Case, contender: Contender) -> jax.stages.Lowered:
    return jax.jit(function).lower(*jax.eval_shape(lambda: _operands(case, contender)))


def _compile(case: Case, contender: Contender) -> Program:
    attend = functools.partial(contender.attend, is_causal=case.causal)
    return _lower(functools.partial(contender.step, attend), case, contender).compile()


def _for_reference(contender: Contender) -> Contender:
    """Equal for contenders that compute the same, which then share a reference."""
    return contender._replace(attend=contender.formula)


def _compile_reference(case: Case, contender: Contender) -> Program:
    def expected(*operands: Array) -> Sequence[Array]:
        attend = functools.partial(contender.formula, is_causal=case.causal)
        with jax.default_matmul_precision("highest"):
            return contender.step(attend, *(x.astype(jnp.float32) for x in operands))

    return _lower(expected, case, contender).compile(QUICK_COMPILE)


@jax.jit
def _errors(results: Sequence[Array], expected: Sequence[Array]) -> list[Array]:
    return [relative_error(*pair) for pair in zip(results, expected, strict=True)]


def _measure(workloads: Sequence[Workload], settings: Settings) -> Iterator[Row]:
    fields = {
        case: {name: x for name, x in contenders(case).items() if name in settings.peers or name not in PEERS}
        for case, contenders in workloads
    }
    jobs = [(case, contender) for case, field in fields.items() for contender in field.values()]

    def bind(case: Case, contender: Contender) -> tuple[Runner, list[Array]]:
        operands = _operands(case, contender)
        return jax_runner(functools.partial(programs[case, contender].result(), *operands)), operands

    def check(case: Case, name: str) -> Checked:
        contender = fields[case][name]
        runner, operands = bind(case, contender)
        errors = _errors(runner.results(), references[case, _for_reference(contender)].result()(*operands))
        figures = {"temporary_bytes": temporary_bytes(programs[case, contender].result())}
        return Checked(runner.repeat, {f"result {i}": float(x) for i, x in enumerate(errors)}, figures)

    shared = ((case, _for_reference(contender)) for case, contender in jobs)
    references = in_threads("compiling the references", _compile_reference, shared, settings)
    programs = in_threads("compiling the programs", _compile, jobs, settings)
    ours = ((case, x) for case, field in fields.items() for name, x in field.items() if name not in PEERS)
    in_threads("compiling our kernels", lambda *job: bind(*job)[0].repeat(1), ours, settings)
    for case, field in fields.items():
        row = Row(case.name, case.params, TOLERANCE)
        yield race(row, field, functools.partial(check, case), settings.rounds)


def _lines(row: Row) -> Iterator[Line]:
    for other in row.peers or [""]:
        cells = {
            f"{heading}, {unit.title}": cell(row, name, unit)
            for unit in (MILLISECONDS, MIB)
            for heading, name in (("ours", OURS), ("other", other))
        }
        labels = {"case": row.params["label"], "shape": row.params["shape"], "other": title(other)}
        yield labels, cells | {"speedup": times(row.speedup(over=other))}


TRAINING = Suite(
    WORKLOADS, _measure, MILLISECONDS, lambda rows: [table(x for row in rows for x in _lines(row))]
)
