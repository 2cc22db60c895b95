"""The suite that races `score_mod` and `mask_mod`, on tiny cases and without PyTorch."""

import dataclasses
import functools
import json
import sys

import pytest

import jax_fmha
from bench.harness import timing
from bench.harness.settings import Settings
from bench.suites import functions
from bench.suites.attention import contenders, reference, variants
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.ours import options_as_functions, with_recipes

tiny = functools.partial(Case, batch=2, length=48, query_heads=4, key_heads=2, head_dim=16, causal=False)

OPTIONS = [
    tiny(label="ALiBi", causal=True, alibi=True),
    tiny(label="softcap", causal=True, softcap=2.0),
    tiny(label="causal", causal=True),
]
TRAINED = tiny(label="trained", t5=variants.T5Bias(8, 16, is_trained=True))
PREFIX = tiny(label="prefix", mask=variants.PrefixLM((5, 30)))
NEIGHBOURHOOD = tiny(label="neighbourhood", mask=variants.Neighbourhood(6, 8, size=3))
SPARSE = tiny(label="sparse", mask=variants.BlockSparse(6, 8, random_share=0.0))
CHUNKED = tiny(label="chunked", causal=True, mask=variants.Chunked(16))
RECIPES = [TRAINED, tiny(label="T5", t5=variants.T5Bias(8, 16)), PREFIX, NEIGHBOURHOOD, SPARSE, CHUNKED]


@pytest.mark.parametrize(
    ("case", "pairs"),
    [
        (PREFIX, 48 * 49 + 5 * 4 // 2 + 30 * 29 // 2),
        (NEIGHBOURHOOD, 2 * 48 * 9),
        (SPARSE, 2 * (6 + 5 + 5 + 4) * 8 * 8),
        (CHUNKED, 2 * 3 * 16 * 17 // 2),
    ],
    ids=lambda x: getattr(x, "label", ""),
)
def test_flops_count_the_cells_that_a_mask_keeps(case, pairs):
    assert case.flops(Pass.FORWARD) == 2 * pairs * 4 * (16 + 16)


@pytest.mark.parametrize("case", RECIPES + OPTIONS, ids=lambda case: case.label)
@pytest.mark.sampled(0)
def test_reference_agrees_with_our_functions(case):
    checker, inputs = reference.Reference(case), case.inputs()
    expected = checker.expected(inputs, case.causal)
    for prepare in (options_as_functions, contenders.ours) if case in OPTIONS else (with_recipes,):
        errors = checker.errors(prepare(case, Pass.TRAINING).bind(inputs).results(), expected)
        assert ("d_bias" in errors) == (case is TRAINED)
        assert max(errors.values()) < reference.TOLERANCE / 2


@pytest.mark.parametrize("case", OPTIONS, ids=lambda case: case.label)
def test_function_takes_the_place_of_the_option(case, monkeypatch):
    asked = []
    monkeypatch.setattr(jax_fmha, "attention", lambda x, *_, **options: asked.append(set(options)) or x)
    options_as_functions(case, Pass.FORWARD)
    assert asked == [{"mask_mod"} if case.label == "causal" else {"score_mod", "is_causal"}]


@pytest.fixture
def settings(tmp_path, monkeypatch):
    seconds = {"ours": 5e-3, "built-in": 4e-3, "flex": 7.5e-3}
    monkeypatch.setattr(
        timing, "median_seconds", lambda repeats, _: {name: seconds[name] for name in repeats}
    )
    return Settings(out=tmp_path, jobs=1)


def saved(settings):
    return {path.stem: json.loads(path.read_text()) for path in settings.out.glob("*.json")}


@pytest.mark.sampled(0)
def test_suite_prints_costs_and_keeps_the_trained_table_out_of_the_mean(settings, monkeypatch, capsys):
    monkeypatch.setitem(contenders.PEERS, "flex", lambda: with_recipes)
    assert functions.run([OPTIONS[0], CHUNKED, TRAINED], settings)
    printed, records = capsys.readouterr().out, saved(settings)
    assert printed.count("+25.0%") == 2
    assert functions.FLEX_METHOD in printed
    assert {name: [row["case"] for row in record["rows"]] for name, record in records.items()} == {
        "functions-options": [OPTIONS[0].name] * 2,
        "functions": [CHUNKED.name] * 2,
        "functions-trained": [TRAINED.name],
    }
    assert records["functions"]["summary"]["training"]["geometric_mean"] == pytest.approx(1.5)


@pytest.mark.sampled(0)
def test_suite_runs_without_pytorch(settings, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert functions.run([PREFIX, TRAINED], dataclasses.replace(settings, passes=(Pass.FORWARD,)))
    assert "skipped flex in 1 of 1 rows: not installed" in capsys.readouterr().out
    assert list(saved(settings)) == ["functions"]
