"""Races the ways to serve a step, inside device loops."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
from jax import Array

from bench.harness.chain import JaxChain, Plan, plan_chain
from bench.harness.race import Checked, Settings, in_threads, race
from bench.harness.results import OURS, Row
from bench.suites.attention.reference import TOLERANCE
from bench.suites.served.cases import Step
from bench.suites.served.contenders import Contender
from bench.suites.served.pools import Pool, PoolType
from bench.suites.served.reference import worst_error


@dataclasses.dataclass(frozen=True)
class ServingCase:
    name: str
    step: Step
    contenders: tuple[Contender, ...]  # The first is the others' yardstick.

    def field(self, settings: Settings) -> dict[str, Contender]:
        return {x.name: x for x in self.contenders if x.name.startswith(OURS) or x.name in settings.peers}


def plan(step: Step, contender: Contender) -> Plan:
    read = step.cache_bytes(contender.dtype)
    return plan_chain(read, read, step.flops, fewest_operands=1)  # A pool may take gigabytes.


def compile_chain(step: Step, contender: Contender) -> JaxChain:
    batches, pool = jax.eval_shape(
        lambda: (contender.batches(step, step.query(0)), contender.pool_type(step).make(0))
    )
    return JaxChain(functools.partial(contender.serve, step), batches, pool, plan(step, contender), {})


def _error(step: Step, contender: Contender, outputs: list[Array], query: Array, pool: Pool) -> float:
    return worst_error(step, outputs, query, pool, contender.slots(step), contender.is_causal(step))


def race_steps(cases: Sequence[ServingCase], settings: Settings) -> Iterator[Row]:
    entrants = [(case.step, x) for case in cases for x in case.field(settings).values()]
    chains = in_threads("compiling the programs", compile_chain, entrants, settings)
    needed = [(x.pool_type(step), index) for step, x in entrants for index in range(plan(step, x).operands)]
    pools = in_threads("making the pools", PoolType.make, needed, settings)

    def warm_up(step: Step, contender: Contender) -> None:
        query, pool = step.query(0), pools[contender.pool_type(step), 0].result()
        outputs = jax.jit(functools.partial(contender.serve, step))(contender.batches(step, query), pool)
        _error(step, contender, outputs, query, pool)

    in_threads("compiling our kernels and the checks", warm_up, entrants, settings)

    def race_case(case: ServingCase) -> Row:
        step, field, query = case.step, case.field(settings), functools.cache(case.step.query)

        def check(name: str) -> Checked:
            contender = field[name]
            chain = chains[step, contender].result()
            indices = range(chain.plan.operands)
            own = [pools[contender.pool_type(step), i].result() for i in indices]
            runner = chain.bind([contender.batches(step, query(i)) for i in indices], own)
            results: list = list(runner.results())
            error = max(_error(step, contender, results[i], query(i), own[i]) for i in {0, indices[-1]})
            figures = {
                "flops": step.flops,
                "bytes": step.cache_bytes(contender.dtype),
                "temporary_bytes": chain.temporary_bytes,
            }
            return Checked(runner.repeat, {"output": error}, figures, chain.plan.calls)

        params = dataclasses.asdict(step) | {"contenders": list(field)}
        return race(Row(case.name, params, TOLERANCE), field, check, settings.rounds)

    return map(race_case, cases)
