"""`score_mod` and `mask_mod`: against our built-in options, and the recipes against `flex_attention`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.race import Pass, Settings
from bench.harness.report import TFLOPS, Line, paragraphs, table, versus
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.attention import contenders, recipes, tables, variants
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import JaxProgram, Prepare
from bench.suites.attention.race import race_attention, training_only

_case = functools.partial(Case, batch=2, length=8192, query_heads=16, key_heads=16, head_dim=128)

# A label starts with the part of the suite that the case is in.
_CASES = [
    _case(label="option-causal", causal=True),
    _case(label="option-softcap", causal=True, softcap=50.0),
    _case(label="option-ALiBi", causal=True, alibi=True),
    _case(label="recipe-T5", causal=False, t5=variants.T5Bias()),
    _case(label="recipe-prefix", causal=False, mask=variants.PrefixLM(lengths=(1000, 3000))),
    _case(label="recipe-neighbourhood", causal=False, mask=variants.Neighbourhood(64, 128, size=13)),
    _case(label="recipe-sparse", causal=False, mask=variants.BlockSparse(64, 128, random_share=0.125)),
    _case(label="recipe-chunked", causal=True, mask=variants.Chunked(size=2048)),
    # Apart, because flex adds to a table's gradient atomically for each score, which could swamp the mean.
    _case(label="trained-T5", causal=False, t5=variants.T5Bias(is_trained=True)),
]


def options_as_functions(case: Case, pass_: Pass) -> JaxProgram:
    """Beside a softcap or ALiBi the causal mask stays built in, so that one thing differs at a time."""

    def score_mod(score: Array, b: Array, h: Array, p: Array, j: Array) -> Array:
        if case.softcap:
            score = case.softcap * jnp.tanh(score / case.softcap)
        if case.alibi:
            score -= jnp.asarray(case.alibi_slopes())[h] * abs(p - j)
        return score

    if case.softcap or case.alibi:
        attend = functools.partial(jax_fmha.attention, score_mod=score_mod, is_causal=case.causal)
    else:
        mask_mod = (lambda b, h, p, j: j <= p) if case.causal else None
        attend = functools.partial(jax_fmha.attention, mask_mod=mask_mod)
    return JaxProgram(attend, case, pass_)


def _mask_mod(mask: variants.Mask) -> Callable[..., Array]:
    match mask:
        case variants.PrefixLM(lengths):
            return recipes.prefix_lm(lengths)
        case variants.Neighbourhood(height, width, size):
            return recipes.neighbourhood(height, width, size)
        case variants.BlockSparse(block_size=block_size):
            return recipes.block_sparse(mask.layout(), block_size)
        case variants.Chunked(size):
            return recipes.chunked(size)


def with_recipes(case: Case, pass_: Pass) -> JaxProgram:
    def attend(query: Array, key: Array, value: Array, trained: Array | None = None) -> Array:
        score_mod = None
        if case.t5:
            t5_table = case.t5.table(case.query_heads) if trained is None else trained
            score_mod = recipes.t5_bias(t5_table, case.t5.max_distance)
        mask_mod = _mask_mod(case.mask) if case.mask else None
        return jax_fmha.attention(
            query, key, value, is_causal=case.causal, score_mod=score_mod, mask_mod=mask_mod
        )

    return JaxProgram(attend, case, pass_)


def _measure(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    def part(name: str, ours: dict[str, Prepare], peers: list[str], settings: Settings) -> Iterator[Row]:
        if some := [case for case in cases if case.label.startswith(name)]:
            for row in race_attention(ours, peers, some, settings):
                yield dataclasses.replace(row, group=f"{name} {row.group}")

    yield from part("option", {OURS: options_as_functions, "built-in": contenders.ours}, [], settings)
    yield from part("recipe", {OURS: with_recipes}, ["flex"], settings)
    if Pass.TRAINING in settings.passes:
        yield from part("trained", {OURS: with_recipes}, ["flex"], training_only(settings))


def _tables(rows: Sequence[Row]) -> list[str]:
    def line(heading: str, row: Row, text: str) -> Line:
        return {heading: row.params["label"].removeprefix(f"{heading}-")}, {row.params["pass"]: text}

    options, fixed, trained = (
        [row for row in rows if row.group.startswith(part)] for part in ("option", "recipe", "trained")
    )
    return [
        table(line("option", row, tables.cost(row)) for row in options),
        paragraphs(
            table(line("recipe", row, versus(row, TFLOPS)) for row in fixed + trained),
            f"Without the trained table, the geometric mean is {tables.means(fixed)}." if fixed else "",
        ),
    ]


FUNCTIONS = Suite(_CASES, _measure, TFLOPS, _tables, tables.draw)
