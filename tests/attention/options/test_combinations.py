"""Any options combine: seeded combinations on every back end, under the rule in support/accuracy.py."""

import itertools
import random

import pytest

import jax_fmha
from tests.support.accuracy import check, violations
from tests.support.attention import combinations
from tests.support.attention.case import Case
from tests.support.attention.combinations import FEATURES
from tests.support.backends import FORCED, OnStandIn, UnderJax

pytestmark = pytest.mark.usefixtures("strict_promotion")

ALL = set(FEATURES)
# The stand-in takes seconds to compile each of these, so each serves several shapes.
STANDIN_KERNELS = [
    (
        "warp",
        ALL - {"reproducible"},
        {"dtype": "bfloat16", "head_dim": 16, "bias_dtype": "float32", "traced_window": "lr"},
    ),
    ("ampere", ALL - {"bias", "mask", "alibi", "sinks", "window"}, {"dtype": "float16", "head_dim": 32}),
    (
        "tf32",
        ALL - {"is_causal", "segments", "softcap", "reproducible"},
        {"head_dim": 12, "bias_dtype": "bfloat16", "traced_window": "r"},
    ),
    ("turing", ALL - {"dropout", "mask", "query_lengths", "key_lengths"}, {"head_dim": 20, "value_dim": 7}),
    (
        "volta",
        {"mask", "bias", "dropout", "sinks", "reproducible"},
        {"head_dim": 16, "bias_dtype": "float16"},
    ),
    ("fma", ALL - {"is_causal", "window", "mask", "reproducible"}, {"dtype": "float32", "head_dim": 5}),
]


def on_standin():
    """Shapes are drawn until one is small: the stand-in runs one thread at a time."""
    rng, of_calls, of_arrays = map(random.Random, range(3))
    for (forced, features, fixed), long in itertools.product(STANDIN_KERNELS, (False, False, True)):
        cases = (combinations.with_features(rng, features, long, **fixed) for _ in itertools.count())
        case = combinations.with_storage(of_calls, next(case for case in cases if case.multiplications < 5e7))
        yield forced, combinations.with_more_arrays(of_arrays, case)


ON_STANDIN = list(on_standin())
UNDER_JAX = {
    "xla": list(combinations.drawn(12, 10, [(16, None), (20, 7), (64, None)])),
    "cuda": list(combinations.drawn(2, 70)),
    "cuda:warp": list(combinations.drawn(3, 35)),
} | {f"cuda:{atom}": list(combinations.drawn(atom, 6)) for atom in FORCED if atom != "warp"}


@pytest.mark.parametrize(
    ("implementation", "case"),
    [
        pytest.param(name, case, id=f"{name}-{i}-{case}", marks=[] if name == "xla" else pytest.mark.gpu)
        for name, cases in UNDER_JAX.items()
        for i, case in enumerate(cases)
    ],
)
# Between them, these two have every option.
@pytest.mark.slow_except("xla and 641x301x16", "xla and 77x260x20")
def test_combination(implementation, case):
    assert not check(case, UnderJax(implementation))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
@pytest.mark.parametrize("length", [200, 1024])
def test_bias_through_shared_memory_at_each_block_width(head_dim, length):
    case = Case(length, length, head_dim, bias="nts", mask="bts", lengths="qk", is_causal=length > 200)
    assert not check(case, UnderJax("cuda:sm90"))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128])
@pytest.mark.parametrize(
    "options",
    [{}, {"window": (300, 100), "lengths": "qk", "offset": "each"}, {"is_causal": True, "dropout": 0.1}],
    ids=str,
)
def test_tiles_add_in_order(head_dim, options):
    case = Case(400, 900, head_dim, heads=(4, 2), batch=(9,), reproducible=True, **options)
    inputs, backend = case.inputs(), UnderJax("cuda:sm90")
    explanation = jax_fmha.explain(*inputs[:3], **case.options(), reproducible=True)
    assert ".in_order = true" in explanation.backward[-2].source
    first, again = (backend.run(case, inputs) for _ in range(2))
    assert not violations(case, inputs, first) and first["d_query"].tobytes() == again["d_query"].tobytes()


@pytest.mark.parametrize(("forced", "case"), ON_STANDIN, ids=str)
# Between them, these two have every option.
@pytest.mark.slow_except("warp-333x777x16", "turing-77x260x20")
def test_combination_on_the_standin(forced, case, standin):
    assert not check(case, OnStandIn(standin, forced))


@pytest.mark.parametrize(
    "cases",
    [*(UNDER_JAX[name] for name in ("xla", "cuda", "cuda:warp")), [case for _, case in ON_STANDIN]],
    ids=["portable", "either-family", "warp-family", "host"],
)
def test_every_pair_of_options_is_drawn(cases):
    def pairs(features):
        return set(itertools.combinations(sorted(features), 2))

    assert set().union(*(pairs(combinations.features_of(case)) for case in cases)) == pairs(FEATURES)


@pytest.mark.parametrize("name", ["layout", "qkv", "traced_window", "more_biases", "max_score"])
def test_every_way_to_call_meets_every_option(name):
    def features(cases):
        chosen = (case for case in cases if getattr(case, name) != getattr(Case, name))
        return set().union(*map(combinations.features_of, chosen))

    assert features(UNDER_JAX["cuda"]) == features(UNDER_JAX["cuda:warp"]) == ALL
    assert features(UNDER_JAX["xla"]) and features(case for _, case in ON_STANDIN)
