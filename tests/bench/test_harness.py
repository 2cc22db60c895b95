"""The race driver, the command line, and the rules for bench/'s imports."""

import ast
import dataclasses
import graphlib
import subprocess
import weakref

import jax
import numpy as np
import pytest

from bench import cli
from bench.harness import report, suite
from bench.harness.race import Checked, Pass, Skip, attempt, race
from bench.harness.results import Entry, Result, Row
from bench.suites.attention import contenders
from bench.suites.throughput import DENSE
from jax_fmha._measure import timing
from tests.bench.support import PNG
from tests.support.paths import ROOT

ROW = Row("case", {}, tolerance=0.1)


def timed(errors=None, **seconds):
    entries = {name: Entry(x, {"output": (errors or {}).get(name, 0.0)}, {}) for name, x in seconds.items()}
    return dataclasses.replace(ROW, entries=entries)


def test_contenders_take_turns(monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    turns = []
    timing.median_seconds({name: lambda calls, name=name: turns.append(name) for name in "abc"}, rounds=3)
    assert "".join(turns).endswith("abc" + "bca" + "cab")


def test_summary_counts_a_wrong_peer_as_fastest():
    rows = [
        timed({"wrong": np.nan}, ours=2.0, right=8.0, wrong=1.0),
        timed(ours=1.0, right=8.0),
        timed(ours=1.0),
    ]
    rows = [dataclasses.replace(row, case=str(index)) for index, row in enumerate(rows)]
    assert rows[0].wrong_results("wrong")
    assert [row.fastest_peer for row in rows] == ["wrong", "right", None]
    assert "in 2 cases: geometric mean 2.000, minimum 0.500" in report.report(rows, report.MILLISECONDS)


def test_speedup_is_over_the_fastest_peer():
    row = timed(ours=2.0, cudnn=5.0, xla=3.0, **{"ours paged": 1.0})
    assert (row.speedup(), row.speedup("ours paged"), row.speedup(over="cudnn")) == (1.5, 3.0, 2.5)
    assert row.speedup(over="fa3") is row.speedup("ours nf4") is None


@pytest.mark.parametrize("name", ["ours", "ours paged", "cudnn"])
@pytest.mark.parametrize("error", [1.0, np.inf, None])
def test_only_our_own_failure_fails_a_row(name, error, fix_times):
    def check(contender):
        if contender == name and error is None:
            raise RuntimeError("no such kernel")
        return Checked(lambda calls: None, {"output": error if contender == name else 0.0}, {})

    fix_times()
    row = race(ROW, ["ours", "ours paged", "cudnn"], check, rounds=1)
    assert row.passed == (name == "cudnn")
    skip = f"skipped {name} in 1 of 1 rows: RuntimeError: no such kernel"
    assert (f"WRONG: {name} in case" if error else skip) in report.report([row], report.MILLISECONDS)


def test_time_is_that_of_one_call(fix_times):
    dispatches = []
    fix_times(6.0)
    checked = Checked(dispatches.append, {}, {}, calls_a_dispatch=3, least_dispatches=4)
    assert race(ROW, ["ours"], lambda name: checked, rounds=1).entries["ours"].seconds == 0.5
    assert dispatches == [4]


def test_failure_while_timing_fails_only_its_row():
    row = race(ROW, ["ours"], lambda name: Checked(lambda calls: 1 / 0, {}, {}), rounds=1)
    assert (row.passed, row.skipped) == (False, {"ours": "ZeroDivisionError: division by zero"})


def test_peer_that_fails_while_timing_costs_the_others_nothing(fix_times):
    def check(name):
        return Checked(lambda calls: 1 / (name != "failing"), {}, {})

    fix_times()
    row = race(ROW, ["ours", "failing", "peer"], check, rounds=1)
    assert list(row.entries) == ["ours", "peer"]
    assert row.skipped == {"failing": "ZeroDivisionError: division by zero"}


def test_a_kept_refusal_does_not_keep_a_cases_arrays(fix_times):
    def refuse():
        raise Skip("not this shape")

    def check(name):
        operand = np.zeros(1)
        operands.append(weakref.ref(operand))
        return refusal.result()

    refusal, operands = attempt(refuse), []
    assert race(ROW, ["peer"], check, rounds=1).skipped == {"peer": "not this shape"}
    assert [operand() for operand in operands] == [None]


def measuring(measure):
    return dataclasses.replace(DENSE, measure=measure, cases=DENSE.cases[:2])


def dense_row(case):
    entries = {"ours": Entry(1.0, {"output": 0.0}, {"flops": 1e12})}
    return Row(case.name, case.params | {"pass": "forward"}, 0.1, "forward", entries=entries)


def test_run_cut_short_keeps_its_rows(settings):
    def interrupted(cases, settings):
        yield dense_row(cases[0])
        assert len(Result.load(settings.out / "dense.json").rows) == 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        suite.run("dense", measuring(interrupted), DENSE.cases[:2], settings)
    result = Result.load(settings.out / "dense.json")
    assert (result.rows, result.complete) == ([dense_row(DENSE.cases[0])], False)
    assert (settings.out / "dense.png").read_bytes().startswith(PNG)


@pytest.mark.parametrize(
    ("cases", "passes", "complete"),
    [(2, tuple(Pass), True), (1, tuple(Pass), False), (2, (Pass.FORWARD,), False)],
)
def test_result_says_where_it_ran_and_whether_it_is_complete(cases, passes, complete, settings):
    two_cases = dataclasses.replace(measuring(lambda cases, _: map(dense_row, cases)), draw=None)
    assert suite.run("dense", two_cases, DENSE.cases[:cases], dataclasses.replace(settings, passes=passes))
    result = Result.load(settings.out / "dense.json")
    assert result.complete == complete
    assert result.environment["device"] == jax.devices()[0].device_kind
    assert result.environment["packages"]["jax"] == jax.__version__


def test_commit_is_the_checkouts_and_empty_outside_one(tmp_path, monkeypatch):
    def git(*arguments):
        command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.com", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, text=True).strip()

    monkeypatch.setattr(cli, "__file__", str(tmp_path / "cli.py"))
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert cli._git_commit() == ""
    (tmp_path / "cli.py").touch()
    for arguments in ("init -q", "add cli.py", "commit -m first", "tag -a v1 -m v1"):
        git(*arguments.split())
    assert cli._git_commit() == git("rev-parse", "--short", "HEAD")
    (tmp_path / "cli.py").write_text("changed")
    assert cli._git_commit().endswith("-dirty")


def test_command_says_that_it_needs_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert cli.main([]) == 2
    assert "need an NVIDIA GPU" in capsys.readouterr().err


def test_filter_selects_cases(capsys):
    assert cli.main(["dense", "--list", "--cases", "H64-T1024"]) == 0
    assert capsys.readouterr().out.split()[1::2] == ["H64-T1024-B16-N32-full", "H64-T1024-B16-N32-causal"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sparse"], "must be among dense"),
        (["--cases", "H65"], "no case matches"),
        (["--cases", "("], "not a regular expression"),
        (["--rounds", "0"], "1 or more"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(arguments)
    assert message in capsys.readouterr().err


def import_graph():
    """Each module of bench/ and those that it imports, inside functions and by `load_peer` too."""
    paths = sorted((ROOT / "bench").rglob("*.py"))
    names = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
    }
    graph = {}
    for name, path in names.items():
        imported = {name.rpartition(".")[0]}  # Its package runs first.
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0
                imported |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        graph[name] = imported & names.keys()
    peers = {f"{contenders.__package__}.{x.partition(':')[0]}" for x in contenders.PEERS.values()}
    assert peers <= graph.keys()
    graph[contenders.__name__] |= peers - {contenders.__name__}
    return graph


def test_imports_have_no_cycle():
    graph = import_graph()
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises CycleError.
    assert order.index("bench.harness.race") < order.index("bench.suites.gemm")


def test_harness_imports_no_suite():
    for name, imported in import_graph().items():
        if name.startswith("bench.harness"):
            assert all(x == "bench" or x.startswith("bench.harness") for x in imported), name
