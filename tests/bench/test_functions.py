"""The suite that races `score_mod` and `mask_mod`, on tiny cases and without PyTorch."""

import ast
import functools
import inspect

import pytest

import jax_fmha
from bench.harness.race import Pass
from bench.suites.attention import contenders, recipes, reference, variants
from bench.suites.attention.cases import Case
from bench.suites.functions import options_as_functions, with_recipes
from tests.bench.support import lines_of, replace_packages, replace_peer
from tests.support.pages import Page
from tests.support.paths import ROOT

tiny = functools.partial(Case, batch=2, length=48, query_heads=4, key_heads=2, head_dim=16, causal=False)

OPTIONS = [
    tiny(label="option-ALiBi", causal=True, alibi=True),
    tiny(label="option-softcap", causal=True, softcap=2.0),
    tiny(label="option-causal", causal=True),
]
TRAINED = tiny(label="trained-T5", t5=variants.T5Bias(8, 16, is_trained=True))
PREFIX = tiny(label="recipe-prefix", mask=variants.PrefixLM((5, 30)))
NEIGHBOURHOOD = tiny(label="recipe-neighbourhood", mask=variants.Neighbourhood(6, 8, size=3))
SPARSE = tiny(label="recipe-sparse", mask=variants.BlockSparse(6, 8, random_share=0.0))
CHUNKED = tiny(label="recipe-chunked", causal=True, mask=variants.Chunked(16))
RECIPES = [
    TRAINED,
    tiny(label="recipe-T5", t5=variants.T5Bias(8, 16)),
    PREFIX,
    NEIGHBOURHOOD,
    SPARSE,
    CHUNKED,
]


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
@pytest.mark.slow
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
    assert asked == [{"mask_mod"} if case.label == "option-causal" else {"score_mod", "is_causal"}]


@pytest.mark.slow
def test_suite_prints_costs_and_keeps_the_trained_table_out_of_the_mean(run, fix_times, monkeypatch, capsys):
    fix_times(4e-3, ours=5e-3, flex=7.5e-3)
    replace_peer(monkeypatch, "flex", with_recipes)
    rows = run("functions", [OPTIONS[0], CHUNKED, TRAINED], jobs=1)
    assert [(row.group, row.case) for row in rows] == [
        ("option forward", OPTIONS[0].name),
        ("option training", OPTIONS[0].name),
        ("recipe forward", CHUNKED.name),
        ("recipe training", CHUNKED.name),
        ("trained training", TRAINED.name),
    ]
    printed = capsys.readouterr().out
    assert ["ALiBi", "25%", "25%"] in lines_of(printed)
    assert "the geometric mean is **1.50x** forward and **1.50x** training." in printed


@pytest.mark.slow
def test_suite_runs_without_pytorch(run, monkeypatch, capsys):
    replace_packages(monkeypatch, {"torch": None})
    assert [row.case for row in run("functions", [PREFIX, TRAINED], passes=(Pass.FORWARD,))] == [PREFIX.name]
    assert "skipped flex in 1 of 1 rows: not installed" in capsys.readouterr().out


def functions_without_annotations(source):
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return {node.name: ast.unparse(node) for node in tree.body if isinstance(node, ast.FunctionDef)}


def test_timed_recipes_are_those_of_the_docs():
    blocks = Page(ROOT / "docs/examples/recipes.md").blocks
    shown = functions_without_annotations("".join(x.text for x in blocks if x.language == "python"))
    timed = functions_without_annotations(inspect.getsource(recipes))
    assert timed
    assert timed == {name: shown[name] for name in timed}
