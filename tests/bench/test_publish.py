"""The docs' tables and plots come from the kept results."""

import dataclasses
import itertools
import re
import shutil

import pytest

from bench import publish
from bench.harness.race import Pass
from bench.harness.results import Entry, Result, Row
from bench.suites import SUITES, load_suite
from bench.suites.attention.tables import by_size
from tests.bench.support import PNG, lines_of

ENVIRONMENT = {"device": "imagined GPU", "platform": "gpu", "packages": {"jax": "1.2.3", "optax": "4.5"}}


def dense_result():
    """Made up: ours reaches 600 TFLOP/s, cuDNN 300, and FA3 400 at head dim 128, with wrong gradients."""
    rows = []
    for case, pass_ in itertools.product(load_suite("dense").cases, map(str, Pass)):
        speeds = {"ours": 600, "cudnn": 300} | ({"fa3": 400} if case.head_dim == 128 else {})
        entries = {
            name: Entry(1 / x, {"d_key": float((name, pass_) == ("fa3", "training"))}, {"flops": 1e12})
            for name, x in speeds.items()
        }
        rows.append(Row(case.name, case.params | {"pass": pass_}, 0.1, pass_, entries=entries))
    return Result("dense", "abc1234", ENVIRONMENT, rounds=3, complete=True, rows=rows)


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """A copy of the page and its plots, with no kept result."""
    shutil.copytree(publish.PAGE.parent, tmp_path / "docs")
    monkeypatch.setattr(publish, "PAGE", tmp_path / "docs" / publish.PAGE.name)
    monkeypatch.setattr(publish, "RESULTS", tmp_path / "kept")
    return tmp_path / "docs"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def stale():
    return publish.update_docs(publish.RESULTS, publish.PAGE, write=False)


def test_docs_show_the_kept_results():
    assert not stale(), "run `python -m bench.publish`"
    assert all(Result.load(path).suite == path.stem for path in publish.RESULTS.glob("*.json"))


def test_page_has_the_blocks_of_every_suite():
    markers = re.findall(r"<!-- (bench: \w+|/bench) -->", publish.PAGE.read_text())
    assert set(markers[1::2]) == {"/bench"}
    counts = {name: markers[::2].count(f"bench: {name}") for name in SUITES}
    assert counts == dict.fromkeys(SUITES, 1) | {"functions": 2, "quantized": 4, "dispatch": 3}


def test_without_results_nothing_is_written(docs):
    before = contents(docs)
    publish.main([])
    assert contents(docs) == before


def test_publishing_writes_one_suites_table_and_plot(docs, tmp_path):
    result, before, plot = dense_result(), contents(docs), docs / "plots/dense.png"
    result.save(tmp_path)
    publish.main([str(tmp_path / "dense.json")])
    assert Result.load(publish.RESULTS / "dense.json") == result
    assert {path for path, x in contents(docs).items() if x != before.get(path)} == {publish.PAGE, plot}
    assert plot.read_bytes().startswith(PNG)

    pattern = re.compile(r"<!-- bench: dense -->(.*?)<!-- /bench -->", re.DOTALL)
    text = publish.PAGE.read_text()
    assert pattern.sub("", text) == pattern.sub("", before[publish.PAGE].decode())
    block = pattern.search(text)[1]
    assert by_size(result.rows)[0] in block
    header, *lines = lines_of(block)
    assert header == ["H", "T", "forward", "forward, causal", "training", "training, causal"]
    assert lines[0] == ["64", "1024", *["600 / 300 (2.00x), cuDNN"] * 4]
    assert lines[9:] == [["128, GQA", "8192", "", "600 / 400 (1.50x), FA3", "", "600 / 400 † (1.50x), FA3"]]
    assert f"19 cases is **{(2**12 * 1.5**7) ** (1 / 19):.2f}x** forward" in block
    assert "† FA3 was wrong in 7 of its runs" in block
    assert "commit abc1234 on an imagined GPU, in 3 rounds against FA3, cuDNN, with jax 1.2.3." in block

    assert not stale()
    publish.PAGE.write_text(text.replace("600 / 300", "700 / 300", 1))
    assert stale() == [publish.PAGE]
    dataclasses.replace(result, rows=result.rows[2:]).save(publish.RESULTS)
    assert stale() == [plot, publish.PAGE]


def test_dense_table_and_plot_are_against_each_cases_fastest_peer():
    rows = dense_result().rows
    rows[-1].entries["fa4"] = Entry(1 / 750, {}, {"flops": 1e12})
    (text,) = by_size(rows)
    assert lines_of(text)[-1][-1] == "600 / 750 (0.80x), FA4"
    assert f"7 training cases at head dim 128 it is **{(1.5**6 * 0.8) ** (1 / 7):.2f}x**" in text
    assert "the lowest ratio is 0.80x" in text
    figure = load_suite("dense").draw(rows)
    assert [x.get_text() for x in figure.legends[0].texts] == ["ours", "cuDNN", "FA3", "FA4", "wrong result"]
    assert [round(bar.get_width()) for bar in figure.axes[1].patches[-4:]] == [600, 300, 600, 750]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"environment": ENVIRONMENT | {"platform": "cpu"}}, "not measured on a GPU"),
        ({"commit": ""}, "run with --commit"),
        ({"complete": False}, "without --cases and --passes"),
        ({"rounds": 2}, "--rounds 3 or more"),
        ({"rows": [Row("case", {}, 0.1, skipped={"ours": "no kernel"})]}, "wrong result, or none"),
        ({"suite": "sparse"}, "no suite 'sparse'"),
    ],
)
def test_unfit_result_is_refused_before_anything_is_written(changes, message, docs, tmp_path, capsys):
    unfit = dataclasses.replace(dense_result(), **changes)
    dense_result().save(tmp_path / "fit")
    unfit.save(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        publish.main([str(tmp_path / "fit/dense.json"), str(tmp_path / f"{unfit.suite}.json")])
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("text", [None, "", "[]", "{}", '{"rows": []}'])
def test_other_files_are_refused_by_name(text, docs, tmp_path, capsys):
    if text is not None:
        (tmp_path / "other.json").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        publish.main([str(tmp_path / "other.json")])
    assert "other.json is not a result" in capsys.readouterr().err


def test_missing_markers_are_reported(docs):
    dense_result().save(publish.RESULTS)
    publish.PAGE.write_text("# Performance\n")
    with pytest.raises(ValueError, match="needs 1 blocks from <!-- bench: dense -->"):
        stale()
