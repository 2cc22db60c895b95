"""Races ragged matmuls inside device loops. Each call of a chain has a routing of its own."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from bench.harness.chain import JaxChain
from bench.harness.race import Checked, Settings, attempt, in_threads, race
from bench.harness.results import OURS, Row
from bench.suites.quantized_matmul.cases import Encoding, Weight
from bench.suites.quantized_matmul.race import TOLERANCES
from bench.suites.ragged_matmul import contenders
from bench.suites.ragged_matmul.cases import DTYPE, Contender, Experts, RaggedCase
from jax_fmha._measure.arrays import QUICK_COMPILE, relative_error

_CHECKED_ROWS = 2048  # About this many at most, since the reference multiplies each by every expert.


@functools.partial(jax.jit, compiler_options=QUICK_COMPILE)
def _error(result: Array, x: Array, decoded: Array, sizes: Array) -> Array:
    rows = slice(None, None, len(x) // _CHECKED_ROWS | 1)  # An odd step meets every row of a tile.
    experts = (jnp.arange(len(x))[rows, None] >= jnp.cumsum(sizes)).sum(-1, keepdims=True)

    def add(expert: Array, expected: Array) -> Array:
        product = jnp.dot(x[rows].astype(jnp.float32), decoded[expert], precision="highest")
        return jnp.where(experts == expert, product, expected)

    zeros = jnp.zeros_like(result[rows], jnp.float32)
    return relative_error(result[rows], jax.lax.fori_loop(0, len(sizes), add, zeros))


def compile_chain(case: RaggedCase, contender: Contender) -> JaxChain:
    weight = jax.eval_shape(contender.encoding.encode, case.experts.type)
    return JaxChain(
        lambda x, operand: contender.multiply(x, *operand),
        jax.ShapeDtypeStruct((case.rows, case.experts.k), DTYPE),
        (weight, jax.ShapeDtypeStruct((case.experts.count,), jnp.int32)),
        contender.plan,
        contender.options,
    )


def _stacks(experts: Experts, encoding: Encoding) -> list[Weight]:
    stacks = [encoding.encode(experts.stack(index)) for index in range(experts.stacks)]
    encoding.decode(stacks[0]).block_until_ready()  # Compiled for the checks.
    return stacks


def race_experts(cases: Sequence[RaggedCase], settings: Settings) -> Iterator[Row]:
    makers = contenders.field(settings)
    # Cases that differ only in their routing share the first one's programs.
    firsts = {
        case: next(x for x in cases if (x.experts, x.rows) == (case.experts, case.rows)) for case in cases
    }
    made = {(case, name): attempt(makers[name], case) for case in firsts.values() for name in makers}
    chains = in_threads(
        "compiling the programs", lambda *key: compile_chain(key[0], made[key].result()), made, settings
    )
    encodings = [(case.experts, x.result().encoding) for (case, _), x in made.items() if not x.exception()]
    weights = in_threads("making the weights", _stacks, encodings, settings)

    def warm_up(case: RaggedCase) -> None:
        ours = made[case, OURS].result()
        stack = weights[case.experts, ours.encoding].result()[0]
        x, sizes = case.x(0), jnp.asarray(case.group_sizes(0))
        _error(ours.multiply(x, stack, sizes), x, ours.encoding.decode(stack), sizes).block_until_ready()

    in_threads("compiling our kernels and the checks", warm_up, zip(firsts.values()), settings)

    def race_case(case: RaggedCase) -> Row:
        x, sizes = functools.cache(case.x), functools.cache(lambda i: jnp.asarray(case.group_sizes(i)))

        def check(name: str) -> Checked:
            encoding, chain = made[firsts[case], name].result().encoding, chains[firsts[case], name].result()
            stacks, indices = weights[case.experts, encoding].result(), range(chain.plan.operands)
            operands = [(stacks[i % len(stacks)], sizes(i)) for i in indices]
            runner = chain.bind([x(i) for i in indices], operands)
            results = runner.results()
            errors = [
                float(_error(results[i], x(i), encoding.decode(operands[i][0]), sizes(i)))
                for i in (0, indices[-1])
            ]
            figures = {"temporary_bytes": chain.temporary_bytes, "plan": dataclasses.astuple(chain.plan)}
            return Checked(runner.repeat, {"result": max(errors)}, figures, chain.plan.calls)

        return race(
            Row(case.name, dataclasses.asdict(case), TOLERANCES[DTYPE]), makers, check, settings.rounds
        )

    return map(race_case, cases)
