"""The suites that race attention, on tiny cases. Nothing here depends on a measured time."""

import dataclasses
import sys
import types
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench import cli
from bench.harness.race import Pass, Skip
from bench.harness.results import Entry, Result, Row
from bench.suites import model, startup, throughput
from bench.suites.attention import contenders, dense_formula, programs, reference
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import JaxProgram
from examples.trainer import Recipe
from examples.transformer import ModelConfig
from tests.bench.support import PNG, lines_of, replace_packages, replace_peer

TINY = Case(batch=2, length=48, query_heads=4, key_heads=2, head_dim=64, causal=True)
LATENT = dataclasses.replace(TINY, head_dim=96, value_dim=64)
ON_GPU = jax.default_backend() == "gpu"
FORWARD = (Pass.FORWARD,)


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
    assert len({case.name for case in throughput.DENSE.cases}) == 19
    assert {case.batch * case.length for case in throughput.DENSE.cases} == {16_384}


def test_names_show_what_is_unusual():
    assert [case.name for case in throughput.SHAPES.cases] == [
        "latent-H192-Hv128-T8192-B1-N32-causal",
        "ViT-H64-T197-B256-N12-full",
        "DiT-H72-T1024-B32-N16-full",
        "wide-H512-T4096-B4-N1-full",
    ]
    assert throughput.FLOAT32.cases[0].name == "plain-float32-H64-T2048-B8-N16-full"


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


@pytest.mark.slow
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
        entries = {"ours": Entry(1, checker.errors(results, expected), {})}
        return set(Row("case", {}, reference.TOLERANCE, entries=entries).wrong_results("ours"))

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
    replace_packages(monkeypatch, {"flash_attn3_jax": wheel})
    errors = errors_of(contenders.load_peer("fa3"), case, reference.Reference(case))
    assert max(errors.values()) < reference.TOLERANCE / 2


def mock_gpu_peers(monkeypatch):
    torch = mock.MagicMock(Tensor=object, device=object)
    attention = torch.nn.attention
    packages = {"torch": torch, "torch.nn.attention": attention, "flash_attn3_jax": mock.MagicMock()}
    packages |= {
        name: mock.MagicMock() for name in ("flash_attn.cute", "tokamax", "tokamax._src.ops.attention")
    }
    replace_packages(monkeypatch, packages | {"torch.nn.attention.flex_attention": attention.flex_attention})
    return torch


@pytest.mark.parametrize(
    ("peer", "backend"), [("fa2", "FLASH_ATTENTION"), ("efficient", "EFFICIENT_ATTENTION")]
)
def test_torch_peers_force_their_kernel_and_make_every_call(peer, backend, monkeypatch):
    torch = mock_gpu_peers(monkeypatch)
    case = dataclasses.replace(TINY, key_heads=4, dropout_rate=0.1, calls_a_dispatch=3)
    contenders.load_peer(peer)(case, Pass.TRAINING).bind(case.inputs()).repeat(2)
    torch.nn.attention.sdpa_kernel.assert_called_once_with(getattr(torch.nn.attention.SDPBackend, backend))
    attend = torch.nn.functional.scaled_dot_product_attention
    assert attend.call_args.kwargs == {"is_causal": True, "dropout_p": 0.1, "enable_gqa": False}
    assert attend.call_count == torch.autograd.grad.call_count == 6
    torch.cuda.current_stream().synchronize.assert_called_once()


def test_fa4_gets_our_layout_the_window_and_the_bounds_of_the_documents(monkeypatch):
    torch, cute = mock_gpu_peers(monkeypatch), sys.modules["flash_attn.cute"]
    cute.flash_attn_varlen_func.return_value = mock.MagicMock(), None
    torch.tensor = lambda x, device: x.tolist()
    operand = torch.from_dlpack().detach().requires_grad_()
    window, packed = dataclasses.replace(TINY, window=9), dataclasses.replace(TINY, packing=2.5)
    for case in (window, packed):
        contenders.load_peer("fa4")(case, Pass.FORWARD).bind(case.inputs()).repeat(1)

    cute.flash_attn_func.assert_called_once_with(*[operand] * 3, causal=True, window_size=(8, 0), softcap=0)
    lengths, given = np.bincount(np.ravel(packed.inputs().segment_ids)), cute.flash_attn_varlen_func.call_args
    assert given.args == (operand.flatten(),) * 3
    assert given.kwargs["cu_seqlens_q"] == given.kwargs["cu_seqlens_k"] == [0, *lengths.cumsum()]
    assert given.kwargs["max_seqlen_q"] == given.kwargs["max_seqlen_k"] == lengths.max()


def test_tokamax_counts_the_fastest_tiling_that_runs(monkeypatch):
    def attention(query, key, value, bias, *, implementation, **options):
        assert options == {"is_causal": True, "local_window_size": None, "logits_soft_cap": None}
        tried.append(implementation)
        if len(tried) == 2 or len(tried) > 3:
            raise ValueError(f"refusal {len(tried)}")
        return jnp.full_like(query, len(tried))

    mock_gpu_peers(monkeypatch)
    sys.modules["tokamax"].dot_product_attention = attention
    seconds, tried, case = iter([2.0, 1.0]), [], dataclasses.replace(TINY, bias=True)
    monkeypatch.setattr(programs, "median_seconds", lambda names, rounds: dict.fromkeys(names, next(seconds)))
    (output,) = contenders.load_peer("tokamax")(case, Pass.FORWARD).bind(case.inputs()).results()
    assert tried[0] is None
    assert (output == 3).all()
    with pytest.raises(ValueError, match="refusal 4"):
        contenders.load_peer("tokamax")(case, Pass.TRAINING).bind(case.inputs())


def test_torch_peers_are_skipped_without_a_gpu(monkeypatch):
    mock_gpu_peers(monkeypatch).cuda.is_available.return_value = False
    for peer in ("fa2", "fa4", "efficient", "flex"):
        with pytest.raises(Skip, match="PyTorch finds no GPU"):
            contenders.load_peer(peer)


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
        ("efficient", {"key_heads": 4, "window": 8}, "no window"),
        ("flex", {"softcap": 50.0}, "no softcap"),
        ("fa3", {}, "head dim 128 only"),
        ("fa4", {"bias": True}, "no bias"),
        ("fa4", {"head_dim": 512}, "256 at most"),
        ("tokamax", {"packing": 2.5}, "no packing"),
        ("xla", {"dropout_rate": 0.1}, "no dropout"),
    ],
)
def test_peers_say_what_they_refuse(peer, changes, reason, monkeypatch):
    mock_gpu_peers(monkeypatch)
    with pytest.raises(Skip, match=reason):
        contenders.load_peer(peer)(dataclasses.replace(TINY, **changes), Pass.FORWARD)


def test_dense_reports_wrong_missing_and_refusing_peers(run, settings, monkeypatch, capsys):
    replace_packages(monkeypatch, dict.fromkeys(("flash_attn3_jax", "flash_attn.cute", "tokamax")))
    replace_peer(monkeypatch, "fa2", with_wrong_key_gradient)
    monkeypatch.setattr(contenders, "_memory_limit", lambda: 1000)
    forward, training = run("dense", [TINY], peers=("fa3", "fa4", "tokamax", "fa2", "xla", "efficient"))

    printed = capsys.readouterr().out
    for peer in ("fa3", "fa4", "tokamax"):
        assert f"skipped {peer} in 2 of 2 rows: not installed" in printed
    assert "skipped xla in 2 of 2 rows: its scores need" in printed
    assert f"WRONG: fa2 in {TINY.name} training: relative error of d_key 0.5 " in printed
    assert "geometric mean" in printed

    assert [list(row.wrong_results("fa2")) for row in (forward, training)] == [[], ["d_key"]]
    assert list(training.entries["ours"].errors) == ["output", "d_query", "d_key", "d_value"]
    assert training.entries["ours"].figures == {"flops": TINY.flops(Pass.TRAINING)}
    assert training.fastest_peer == "fa2"
    assert set(training.skipped) == {"fa3", "fa4", "tokamax", "xla"}
    assert (settings.out / "dense.png").read_bytes().startswith(PNG)


def test_warp_suite_forces_its_kernels_and_races_fa2_alone(run, monkeypatch, capsys):
    asked = set()

    def attention(*operands, is_causal, implementation):
        asked.add(implementation)
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    replace_peer(monkeypatch, "fa2", contenders.xla)
    rows = run("warp", [TINY])
    assert asked == {"cuda:warp"}
    assert [(list(row.entries), row.skipped) for row in rows] == [(["ours", "fa2"], {})] * 2
    assert capsys.readouterr().out.count("ours over the fastest peer") == 2


def test_fused_yardstick_shows_xla_but_leaves_it_out(run, settings, fix_times, monkeypatch, capsys):
    fix_times(ours=2.0, xla=1.0, efficient=6.0)
    replace_peer(monkeypatch, "efficient", contenders.xla)
    wide = dataclasses.replace(TINY, label="wide", fused_yardstick=True)
    rows = run("shapes", [TINY, wide], peers=("xla", "efficient"), passes=FORWARD)
    assert [(row.fastest_peer, row.speedup()) for row in rows] == [("xla", 0.5), ("efficient", 3.0)]
    printed = capsys.readouterr().out
    assert f"{wide.name} forward: the speedup leaves out xla" in printed
    assert lines_of(printed)[-2:] == [
        ["wide", "B2 T48 N4 K2 H64, causal", "0 / 0 (0.50x), XLA; efficient 0"],
        ["wide, fused peers only", "B2 T48 N4 K2 H64, causal", "0 / 0 (3.00x), efficient"],
    ]
    assert (settings.out / "shapes.png").read_bytes().startswith(PNG)


def test_options_suite_outlives_our_failure_and_times_one_call(run, fix_times, monkeypatch, capsys):
    calls = []

    def attention(*operands, is_causal, softcap=None):
        if softcap:
            raise ValueError("planted")
        jax.debug.callback(lambda: calls.append(None))
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    fix_times(6.0)
    failing = dataclasses.replace(TINY, label="failing", softcap=2.0)
    chained = dataclasses.replace(TINY, bias=True, calls_a_dispatch=3, outpaced_peers=("xla",))
    first, second = run("options", [failing, chained], passes_check=False, peers=("xla",), passes=FORWARD)

    assert (list(first.entries), first.skipped) == (["xla"], {"ours": "ValueError: planted"})
    assert second.passed
    jax.effects_barrier()
    # Three in each dispatch: to warm up, to be checked, and to be timed.
    assert (len(calls), second.entries["ours"].seconds) == (9, 2.0)
    printed = capsys.readouterr().out
    assert lines_of(printed)[1][:3] == [failing.name, "0", "FAILED"]
    assert "skipped xla in 1 of 2 rows: it is known to be far slower" in printed


def test_reproducible_suite_prints_the_cost_in_training(run, fix_times, monkeypatch, capsys):
    asked = []

    def attention(*operands, is_causal, reproducible=False):
        asked.append(reproducible)
        return jax.nn.dot_product_attention(*operands, is_causal=is_causal)

    monkeypatch.setattr(jax_fmha, "attention", attention)
    fix_times(4e-3, ours=5e-3)
    run("reproducible", [TINY], jobs=1)
    assert asked == [True, False]
    assert lines_of(capsys.readouterr().out)[-2:] == [
        ["H", "T", "training, causal"],
        ["64, GQA", "48", "25%"],
    ]


def test_cudnn_runs_or_is_skipped_with_another_value_dim(run):
    (row,) = run("shapes", [LATENT], peers=("cudnn",), passes=FORWARD)
    if "cudnn" in row.entries:
        assert not row.wrong_results("cudnn")
    else:
        assert "cudnn" in row.skipped["cudnn"].lower()


def test_our_wrong_result_fails_the_command(settings, monkeypatch, capsys):
    monkeypatch.setattr(jax_fmha, "attention", lambda query, *_, **__: query * jnp.nan)
    monkeypatch.setattr(throughput, "DENSE", dataclasses.replace(throughput.DENSE, cases=[TINY]))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    arguments = ["dense", "--peers", "--passes", "forward", "--commit", "abc1234", "--out", str(settings.out)]
    assert cli.main(arguments) == 1
    assert "FAILED" in capsys.readouterr().err
    result = Result.load(settings.out / "dense.json")
    assert (result.commit, result.rounds, result.complete) == ("abc1234", 5, False)
    assert [row.entries["ours"].errors for row in result.rows] == [{"output": np.inf}]


def test_memory_suite(run, monkeypatch, capsys):
    def refuse(case, pass_):
        raise Skip("not this shape")

    monkeypatch.setattr(contenders, "cudnn", refuse)
    (row,) = run("memory", [TINY], peers=("cudnn",))
    assert row.entries["ours"].figures["temporary_bytes"] > 0
    printed = capsys.readouterr().out
    assert "skipped cudnn in 1 of 1 rows: not this shape" in printed
    assert lines_of(printed)[-2] == ["T", "ours, MiB", "ours, ms"]

    monkeypatch.setattr(jax_fmha, "attention", lambda query, *_, **__: query * jnp.nan)
    run("memory", [TINY], passes_check=False, peers=())


@pytest.mark.slow
def test_startup_suite_counts_compiled_kernels(run, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    rows = run("startup", [TINY])
    assert [row.group for row in rows] == ["forward", "backward"]
    assert [row.entries[startup.COLD].figures["kernels_compiled"] > 0 for row in rows] == [ON_GPU, ON_GPU]
    assert [row.entries[startup.CACHED].figures["kernels_compiled"] for row in rows] == [0, 0]


@pytest.mark.slow
def test_model_suite_compares_losses(run, settings, capsys):
    config = ModelConfig(layers=1, heads=1, head_dim=64, dtype="bfloat16" if ON_GPU else "float32")
    case = model.ModelCase("tiny", Recipe(config, batch=4, context=32, steps=3, learning_rate=1e-3))
    (row,) = run("model", [case], peers=("xla", "fa3"))
    assert list(row.entries) == ["ours", "xla"]
    gap = np.abs(np.subtract(*(entry.figures["losses"] for entry in row.entries.values()))).max()
    assert gap < 0.05
    assert lines_of(capsys.readouterr().out)[-2][-1] == f"{gap:.4f}"
    assert (settings.out / "model.png").read_bytes().startswith(PNG)
