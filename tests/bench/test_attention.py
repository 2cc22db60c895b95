"""The benchmark's logic, on tiny cases. Nothing here depends on a measured time."""

import dataclasses
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench import cli
from bench.harness import race_suite, timing
from bench.harness.rows import Entry, Row, summarize
from bench.harness.settings import Settings
from bench.suites import dense, memory, model, options, reproducible, shapes, startup, warp
from bench.suites.attention import contenders, dense_formula, reference
from bench.suites.attention.cases import Case, Pass
from bench.suites.attention.programs import JaxProgram, Skip
from examples.trainer import Recipe
from examples.transformer import ModelConfig

TINY = Case(batch=2, length=48, query_heads=4, key_heads=2, head_dim=64, causal=True)
LATENT = dataclasses.replace(TINY, head_dim=96, value_dim=64)
ON_GPU = jax.default_backend() == "gpu"
PNG = b"\x89PNG"


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0.001)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    return Settings(out=tmp_path / "results", peers=(), rounds=1, jobs=2)


def saved(settings, suite):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads((settings.out / f"{suite}.json").read_text(), parse_constant=refuse)


def with_wrong_key_gradient(case, pass_):
    def attend(query, key, value):
        key = 1.5 * key.astype(jnp.float32) - jax.lax.stop_gradient(0.5 * key.astype(jnp.float32))
        return jax.nn.dot_product_attention(query, key.astype(query.dtype), value, is_causal=case.causal)

    return JaxProgram(attend, case, pass_)


def test_flops_count_visible_pairs():
    assert TINY.flops(Pass.FORWARD) == 2 * (2 * np.tri(48).sum()) * 4 * (64 + 64)
    assert dataclasses.replace(TINY, causal=False).flops(Pass.FORWARD) == 2 * (2 * 48 * 48) * 4 * (64 + 64)
    assert LATENT.flops(Pass.FORWARD) == 2 * (2 * np.tri(48).sum()) * 4 * (96 + 64)
    assert TINY.flops(Pass.TRAINING) == 3.5 * TINY.flops(Pass.FORWARD)


@pytest.mark.parametrize("causal", [False, True])
def test_flops_leave_out_what_windows_and_documents_hide(causal):
    case = dataclasses.replace(TINY, causal=causal, window=7, packing=1.5)
    ids = np.asarray(case.inputs().segment_ids)
    ahead = np.arange(48) - np.arange(48)[:, None]
    visible = (ids[:, :, None] == ids[:, None, :]) & (ahead > -7) & (ahead < (1 if causal else 7))
    assert min(len(set(row)) for row in ids) > 2
    assert case.flops(Pass.FORWARD) == 2 * visible.sum() * 4 * (64 + 64)


def test_dense_cases_are_distinct_and_equal_in_tokens():
    assert len({case.name for case in dense.CASES}) == 19
    assert {case.batch * case.length for case in dense.CASES} == {16_384}


def test_names_show_what_is_unusual():
    assert [case.name for case in shapes.CASES] == [
        "latent-H192-Hv128-T8192-B1-N32-causal",
        "ViT-H64-T197-B256-N12-full",
        "DiT-H72-T1024-B32-N16-full",
        "float32-H64-T2048-B8-N16-full",
        "wide-H512-T4096-B4-N1-full",
    ]


def test_reference_in_chunks_passes_right_results_and_no_others(monkeypatch):
    monkeypatch.setattr(dense_formula, "_CHUNK_ROWS", 20)
    checker, inputs = reference.Reference(TINY), TINY.inputs()
    results = contenders.xla(TINY, Pass.TRAINING).bind(inputs).results()
    causal, unmasked = checker.expected(inputs, causal=True), checker.expected(inputs, causal=False)
    assert max(checker.errors(results, causal).values()) < reference.TOLERANCE / 2
    assert min(checker.errors(results, unmasked).values()) > reference.TOLERANCE

    output = results[0]
    assert checker.errors([output.at[-1, -1, -1].set(0)], causal)["output"] > reference.TOLERANCE
    assert checker.errors([output.at[0, 0, -1, 0].set(jnp.nan)], causal)["output"] == np.inf


@pytest.mark.parametrize(
    "case",
    [
        LATENT,
        dataclasses.replace(TINY, value_dim=96),
        Case(batch=1, length=197, query_heads=1, key_heads=1, head_dim=512, causal=False, dtype="float32"),
    ],
    ids=lambda case: case.name,
)
def test_reference_agrees_with_xla_at_other_shapes(case):
    checker, inputs = reference.Reference(case), case.inputs()
    results = contenders.xla(case, Pass.TRAINING).bind(inputs).results()
    assert results[0].shape == (case.batch, case.length, case.query_heads, case.output_dim)
    assert {x.dtype.name for x in results} == {case.dtype}
    errors = checker.errors(results, checker.expected(inputs, case.causal))
    assert tuple(errors) == reference.RESULT_NAMES[:4]
    assert max(errors.values()) < reference.TOLERANCE / 2


def errors_of(prepare, case, checker):
    inputs = case.inputs()
    results = prepare(case, Pass.TRAINING).bind(inputs).results()
    return checker.errors(results, checker.expected(inputs, case.causal))


@pytest.mark.parametrize(
    "changes", [{"softcap": 2.0}, {"window": 9, "packing": 2.5, "bias": True, "batch": 3}], ids=str
)
def test_reference_ours_and_xla_agree_on_options(changes, monkeypatch):
    monkeypatch.setattr(dense_formula, "_CHUNK_ROWS", 24)
    case = dataclasses.replace(TINY, **changes)
    checker = reference.Reference(case)
    for prepare in (contenders.xla, contenders.ours):
        errors = errors_of(prepare, case, checker)
        assert ("d_bias" in errors) == case.bias
        assert max(errors.values()) < reference.TOLERANCE / 2


@pytest.mark.sampled(0)
def test_dropout_check_passes_any_pattern_and_no_fault():
    case = Case(256, 32, query_heads=2, key_heads=2, head_dim=16, causal=False, dropout_rate=0.1)
    checker, inputs = reference.Reference(case), case.inputs()
    expected = checker.expected(inputs, case.causal)

    @jax.jit
    def results(seed, rate, gain):
        def attend(*operands):
            query, key, value = (x.swapaxes(1, 2).astype(jnp.float32) for x in operands)
            weights = jax.nn.softmax(query @ key.mT / 4)
            kept = jax.random.uniform(jax.random.key(seed), weights.shape) >= rate
            return (weights * kept * gain / (1 - rate) @ value).swapaxes(1, 2).astype(case.dtype)

        output, pull_back = jax.vjp(attend, *inputs.differentiable)
        return output, *pull_back(inputs.d_output)

    def faults(results):
        return set(Entry(1, 1, checker.errors(results, expected)).wrong_results)

    everything = set(reference.RESULT_NAMES[:4])
    assert faults(results(1, 0.1, 1.0)) == faults(results(2, 0.1, 1.0)) == set()
    assert faults(results(1, 0.0, 1.0)) == faults(results(1, 0.125, 1.0)) == everything
    assert faults(results(1, 0.1, 0.9)) == everything
    assert faults([results(1, 0.1, 1.0)[0], *results(2, 0.1, 1.0)[1:]]) == {"pattern"}


def test_fa3_gets_the_bounds_of_the_documents_and_the_window(monkeypatch):
    def flash_mha_varlen(query, key, value, bounds, *, max_seqlen_q, max_seqlen_k, is_causal, window_size):
        ids = jnp.searchsorted(bounds, jnp.arange(len(query)), side="right")
        assert max_seqlen_q == max_seqlen_k == np.bincount(segment_ids.flat).max()
        return jax.nn.dot_product_attention(
            query, key, value, mask=ids[:, None] == ids, is_causal=is_causal, local_window_size=window_size
        )

    case = dataclasses.replace(TINY, head_dim=128, packing=2.5, window=9)
    segment_ids = np.asarray(case.inputs().segment_ids)
    wheel = types.SimpleNamespace(flash_mha=None, flash_mha_varlen=flash_mha_varlen)
    monkeypatch.setitem(sys.modules, "flash_attn3_jax", wheel)
    errors = errors_of(contenders.PEERS["fa3"](), case, reference.Reference(case))
    assert max(errors.values()) < reference.TOLERANCE / 2


@pytest.mark.parametrize(
    ("peer", "changes", "reason"),
    [
        ("cudnn", {"dtype": "float32"}, "does not take float32"),
        ("fa2", {"dtype": "float32"}, "does not take float32"),
        ("fa2", {"value_dim": 32}, "one head dim"),
        ("fa2", {"head_dim": 512}, "256 at most"),
        ("efficient", {}, "grouped"),
        ("cudnn", {"softcap": 50.0}, "no softcap"),
        ("fa2", {"window": 8, "bias": True}, "no window or bias"),
        ("xla", {"dropout_rate": 0.1}, "no dropout"),
    ],
)
def test_peers_say_what_they_refuse(peer, changes, reason, monkeypatch):
    monkeypatch.setattr(contenders, "_load_torch", lambda backend: None)
    with pytest.raises(Skip, match=reason):
        contenders.PEERS[peer]()(dataclasses.replace(TINY, **changes), Pass.FORWARD)


def test_contenders_take_turns(monkeypatch):
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    turns = []
    timing.median_seconds({name: lambda calls, name=name: turns.append(name) for name in "abc"}, rounds=3)
    assert "".join(turns).endswith("abc" + "bca" + "cab")


def test_summary_counts_a_wrong_peer_as_fastest():
    def row(**seconds):
        errors = {"wrong": {"output": float("nan")}}
        return Row(
            "case", Pass.FORWARD, {n: Entry(s, 1 / s, errors.get(n, {})) for n, s in seconds.items()}, {}
        )

    rows = [row(ours=2.0, right=8.0, wrong=1.0), row(ours=1.0, right=8.0), row(ours=1.0)]
    assert rows[0].entries["wrong"].wrong_results
    assert [r.fastest_peer for r in rows] == ["wrong", "right", None]
    assert summarize(rows) == {"forward": {"geometric_mean": pytest.approx(2), "minimum": 0.5, "cases": 2}}


def test_dense_reports_wrong_missing_and_refusing_peers(settings, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn3_jax", None)
    monkeypatch.setitem(contenders.PEERS, "faulty", lambda: with_wrong_key_gradient)
    monkeypatch.setattr(dense, "PEERS", (*dense.PEERS, "faulty"))
    monkeypatch.setattr(contenders, "_memory_limit", lambda: 1000)
    assert dense.run([TINY], dataclasses.replace(settings, peers=("fa3", "faulty", "xla", "efficient")))

    printed = capsys.readouterr().out
    assert "skipped fa3 in 2 of 2 rows: not installed" in printed
    assert "skipped xla in 2 of 2 rows: its scores need" in printed
    assert f"WRONG: faulty in {TINY.name} training: relative error of d_key 0.5 " in printed
    assert "geometric mean" in printed

    record = saved(settings, "dense")
    assert record["device"] == jax.devices()[0].device_kind
    assert record["packages"]["jax"] == jax.__version__
    forward, training = record["rows"]
    assert [row["contenders"]["ours"]["correct"] for row in (forward, training)] == [True, True]
    assert [row["contenders"]["faulty"]["correct"] for row in (forward, training)] == [True, False]
    assert list(training["contenders"]["ours"]["errors"]) == ["output", "d_query", "d_key", "d_value"]
    assert training["fastest_peer"] == "faulty"
    assert set(training["skipped"]) == {"fa3", "xla"}
    assert (settings.out / "dense.png").read_bytes().startswith(PNG)


def test_warp_suite_forces_its_kernels_and_races_fa2_alone(settings, monkeypatch, capsys):
    asked = set()

    def attention(*operands, is_causal, implementation):
        asked.add(implementation)
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    monkeypatch.setitem(contenders.PEERS, "fa2", lambda: contenders.xla)
    assert warp.run([TINY], dataclasses.replace(settings, peers=Settings().peers))
    assert asked == {"cuda:warp"}
    for row in saved(settings, "warp")["rows"]:
        assert (list(row["contenders"]), row["skipped"]) == (["ours", "fa2"], {})
    assert capsys.readouterr().out.count("geometric mean") == 2


def test_fused_yardstick_shows_xla_but_leaves_it_out(settings, monkeypatch, capsys):
    seconds = {"ours": 2.0, "xla": 1.0, "efficient": 6.0}
    monkeypatch.setattr(timing, "median_seconds", lambda repeats, rounds: seconds)
    monkeypatch.setattr(contenders, "ours", contenders.xla)
    monkeypatch.setitem(contenders.PEERS, "efficient", lambda: contenders.xla)
    wide = dataclasses.replace(TINY, label="wide", fused_yardstick=True)
    settings = dataclasses.replace(settings, peers=("xla", "efficient"), passes=(Pass.FORWARD,))
    assert shapes.run([TINY, wide], settings)

    rows = saved(settings, "shapes")["rows"]
    outcomes = [(row["fastest_peer"], row["ratio"], row["unranked"]) for row in rows]
    assert outcomes == [("xla", 0.5, []), ("efficient", 3.0, ["xla"])]
    printed = capsys.readouterr().out
    assert printed.count("(0)") == 1
    assert f"{wide.name}: the ratio is to the fastest fused peer" in printed
    assert (settings.out / "shapes.png").read_bytes().startswith(PNG)


def test_options_suite_outlives_our_failure_and_times_one_call(settings, monkeypatch, capsys):
    traced = []

    def attention(*operands, is_causal, softcap=None):
        if softcap:
            raise ValueError("planted")
        traced.append(operands)
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    monkeypatch.setattr(timing, "median_seconds", lambda repeats, rounds: dict.fromkeys(repeats, 6.0))
    failing = dataclasses.replace(TINY, label="failing", softcap=2.0)
    chained = dataclasses.replace(TINY, bias=True, calls_a_dispatch=3, outpaced_peers=("xla",))
    settings = dataclasses.replace(settings, peers=("xla",), passes=(Pass.FORWARD,))
    assert not options.run([failing, chained], settings)

    first, second = saved(settings, "options")["rows"]
    assert (list(first["contenders"]), first["skipped"]) == (["xla"], {"ours": "ValueError: planted"})
    assert second["contenders"]["ours"]["correct"]
    assert (len(traced), second["contenders"]["ours"]["seconds"]) == (3, 2.0)
    printed = capsys.readouterr().out
    assert printed.count("FAILED") == 1
    assert "skipped xla in 1 of 2 rows: it is known to be far slower" in printed


def test_reproducible_suite_prints_the_cost_in_training(settings, monkeypatch, capsys):
    asked = []

    def attention(*operands, is_causal, reproducible=False):
        asked.append(reproducible)
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    monkeypatch.setattr(timing, "median_seconds", lambda repeats, rounds: {"ours": 5e-3, "default": 4e-3})
    assert reproducible.run([TINY], dataclasses.replace(settings, jobs=1))
    assert asked == [True, False]
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].strip("|").split("|")]
    assert cells == [TINY.name, "5.000", "4.000", "+25.0%"]


def test_cudnn_runs_or_is_skipped_with_another_value_dim(settings, monkeypatch):
    monkeypatch.setattr(contenders, "ours", contenders.xla)
    assert shapes.run([LATENT], dataclasses.replace(settings, peers=("cudnn",), passes=(Pass.FORWARD,)))
    (row,) = saved(settings, "shapes")["rows"]
    if "cudnn" in row["contenders"]:
        assert row["contenders"]["cudnn"]["correct"]
    else:
        assert "cudnn" in row["skipped"]["cudnn"].lower()


def test_our_wrong_result_fails_the_command(settings, monkeypatch, capsys):
    monkeypatch.setattr(contenders, "ours", lambda *heat: JaxProgram(lambda q, k, v: q * jnp.nan, *heat))
    monkeypatch.setattr(dense, "CASES", [TINY])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert cli.main(["dense", "--peers", "--passes", "forward", "--out", str(settings.out)]) == 1
    assert "FAILED" in capsys.readouterr().err
    assert saved(settings, "dense")["rows"][0]["contenders"]["ours"]["errors"] == {"output": "Infinity"}


def test_run_cut_short_keeps_its_rows(settings, monkeypatch):
    def interrupted(*_):
        yield Row("first", Pass.FORWARD, {"ours": Entry(1.0, 1.0, {"output": 0.0})}, {})
        raise KeyboardInterrupt

    monkeypatch.setattr(race_suite, "race", interrupted)
    with pytest.raises(KeyboardInterrupt):
        dense.run([TINY], settings)
    assert [row["case"] for row in saved(settings, "dense")["rows"]] == ["first"]
    assert (settings.out / "dense.png").read_bytes().startswith(PNG)


def test_memory_suite(settings, monkeypatch, capsys):
    def refuse(case, pass_):
        raise Skip("not this shape")

    monkeypatch.setattr(contenders, "cudnn", refuse)
    assert memory.run([TINY], dataclasses.replace(settings, peers=("cudnn",)))
    ours = saved(settings, "memory")["rows"][0]["contenders"]["ours"]
    assert ours["finite"]
    assert ours["temp_bytes"] > 0
    assert f"skipped cudnn in {TINY.name}: not this shape" in capsys.readouterr().out


@pytest.mark.sampled(0)
def test_startup_suite_counts_compiled_kernels(settings, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    assert startup.run([TINY], settings)
    rows = saved(settings, "startup")["rows"]
    assert [row["pass"] for row in rows] == ["forward", "backward"]
    assert [row["cold"]["kernels"] > 0 for row in rows] == [ON_GPU, ON_GPU]
    assert [row["cached"]["kernels"] for row in rows] == [0, 0]


@pytest.mark.sampled(0)
def test_model_suite_compares_losses(settings):
    config = ModelConfig(layers=1, heads=1, head_dim=64, dtype="bfloat16" if ON_GPU else "float32")
    case = model.ModelCase("tiny", Recipe(config, batch=4, context=32, steps=3, learning_rate=1e-3))
    assert model.run([case], dataclasses.replace(settings, peers=("xla", "fa3")))
    entries = saved(settings, "model")["rows"][0]["contenders"]
    assert list(entries) == ["ours", "xla"]
    gap = np.abs(np.subtract(entries["ours"]["losses"], entries["xla"]["losses"])).max()
    assert entries["ours"]["largest_gap_to_xla"] == gap < 0.05
    assert (settings.out / "model-tiny.png").read_bytes().startswith(PNG)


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
