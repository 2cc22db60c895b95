"""`score_mod` and `mask_mod`: against our built-in options, and the recipes against `flex_attention`."""

import dataclasses
import functools
from collections.abc import Sequence

from bench.harness import report
from bench.harness.race_suite import record_race, run_race
from bench.harness.settings import Settings
from bench.suites.attention import contenders, variants
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.contenders import OURS
from bench.suites.attention.ours import options_as_functions, with_recipes
from bench.suites.attention.programs import Prepare

PEERS = ("flex",)
BUILT_IN = "built-in"
FLEX_METHOD = "flex's block mask is made before the timing; our time includes finding the visible blocks"

_case = functools.partial(Case, batch=2, length=8192, query_heads=16, key_heads=16, head_dim=128)

CASES = [
    _case(label="option-causal", causal=True),
    _case(label="option-softcap", causal=True, softcap=50.0),
    _case(label="option-ALiBi", causal=True, alibi=True),
    _case(label="recipe-T5", causal=False, t5=variants.T5Bias()),
    _case(label="recipe-prefix", causal=False, mask=variants.PrefixLM(lengths=(1000, 3000))),
    _case(label="recipe-neighbourhood", causal=False, mask=variants.Neighbourhood(64, 128, size=13)),
    _case(label="recipe-sparse", causal=False, mask=variants.BlockSparse(64, 128, random_share=0.125)),
    _case(label="recipe-chunked", causal=True, mask=variants.Chunked(size=2048)),
    _case(label="trained-T5", causal=False, t5=variants.T5Bias(is_trained=True)),
]


def _race_options(cases: Sequence[Case], settings: Settings) -> bool:
    field: dict[str, Prepare] = {OURS: options_as_functions, BUILT_IN: contenders.ours}
    print_rows = functools.partial(report.print_costs, ours_title="function")
    return record_race("functions-options", cases, field, settings, print_rows)


def run(cases: Sequence[Case], settings: Settings) -> bool:
    options = [case for case in cases if not (case.t5 or case.mask)]
    trained = [case for case in cases if case.t5 and case.t5.is_trained]
    recipes = [case for case in cases if case not in options + trained]
    right = not options or _race_options(options, settings)
    if recipes:
        right &= run_race("functions", recipes, with_recipes, PEERS, settings)
        print(FLEX_METHOD)
    # Apart, because flex adds to a table's gradient atomically for each score, which could swamp the mean.
    if trained and Pass.TRAINING in settings.passes:
        training = dataclasses.replace(settings, passes=(Pass.TRAINING,))
        right &= run_race("functions-trained", trained, with_recipes, PEERS, training)
    return right
