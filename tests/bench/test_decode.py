"""The races of decoding, on tiny cases. Nothing here depends on a measured time."""

import dataclasses
import json
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench.harness import chain, checked_rows, timing
from bench.harness.chain import Plan
from bench.harness.settings import Settings
from bench.suites import decode, llama
from bench.suites import decode_attention as attention
from bench.suites import llama_step as step
from bench.suites.decode_attention import DecodeCase
from bench.suites.quantized_matmul.cases import Format
from examples.llama.model import Llama, Quantization, causal_attention
from tests.support.xla import programs

ON_GPU = jax.default_backend() == "gpu"
TINY = DecodeCase(batch=2, queries=3, size=32, query_heads=4, key_heads=2, head_dim=64)
SHORT = Plan(operands=2, length=2, laps=3)
SIZES = {"vocabulary": 96, "width": 64, "mlp_width": 128, "query_heads": 2, "key_heads": 1, "head_dim": 64}
# In so narrow a model one token's rounding error can be four times the median, so the batch has many.
TINY_STEP = step.StepCase(
    "tiny", dataclasses.replace(llama.LLAMA_3_8B, layers=2, **SIZES), batch=16, context=64
)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    def six_seconds_each(repeats, rounds):
        for repeat in repeats.values():
            repeat(1)
        return dict.fromkeys(repeats, 6.0)

    monkeypatch.setattr(timing, "median_seconds", six_seconds_each)
    monkeypatch.setattr(attention, "plan_chain", lambda *_: SHORT)
    monkeypatch.setattr(attention, "DISPATCHES", 2)
    monkeypatch.setattr(step, "DISPATCHES", 2)
    return Settings(out=tmp_path, rounds=1, jobs=2)


def saved_row(settings, suite):
    (row,) = json.loads((settings.out / f"{suite}.json").read_text())["rows"]
    return row


def test_caches_overflow_l2_even_when_an_eighth_full():
    for case in decode.CASES:
        for contender in attention.OUR_CONTENDERS.values():
            read = case.cache_bytes(contender.filled(case))
            assert chain.plan_chain(read, read).operands * read >= 4 * chain.L2_BYTES


def test_decode_suite_checks_every_contender_and_counts_filled_bytes(settings, capsys):
    peers = list(attention.PEERS) if ON_GPU else ["xla"]
    assert decode.run([TINY], dataclasses.replace(settings, peers=peers))
    entries = saved_row(settings, "decode")["contenders"]
    full = sum(x.nbytes for x in TINY.cache(0)) * 2  # 12 calls in 6 seconds.
    speeds = {name: entry["bytes_a_second"] for name, entry in entries.items()}
    assert speeds == dict.fromkeys(["ours", "ours paged", *peers], full) | {"ours 1/8 full": full / 8}
    assert all(0 < entry["error"] < attention.TOLERANCE / 2 for entry in entries.values())
    assert capsys.readouterr().out.count("1.000") == 3


def test_decode_check_sees_the_mask_and_the_length():
    query, cache = TINY.query(0), TINY.cache(0)
    unmasked = jax.jit(jax.nn.dot_product_attention)(query, *cache)
    assert attention._error(unmasked, query, cache, TINY.size, False) < attention.TOLERANCE
    assert attention._error(unmasked, query, cache, TINY.size, True) > attention.TOLERANCE
    assert attention._error(unmasked, query, cache, TINY.size - 1, False) > attention.TOLERANCE


def test_speed_up_is_over_the_fastest_peer():
    seconds = {"ours": 2.0, "ours paged": 1.0, "cudnn": 5.0, "xla": 3.0}
    row = checked_rows.Row(
        "case", {name: checked_rows.Entry(x, 1, 0, True) for name, x in seconds.items()}, {}, 0.1
    )
    assert row.time_ratio(row.fastest_peer, "ours") == "1.500"


@pytest.mark.sampled(0)
@pytest.mark.parametrize("name", attention.OUR_CONTENDERS)
@pytest.mark.parametrize("case", decode.CASES, ids=lambda case: case.name)
def test_decode_chain_on_an_h100_holds_only_our_calls(case, name):
    with jax.default_device(programs.imagined_h100s()[0]):
        program = attention._compile(case, attention.OUR_CONTENDERS[name])
    text = program.compiled.as_text()
    assert programs.kernel_calls(text) == {"forward": program.plan.length}
    assert text.count(" fusion(") + text.count(" copy(") < 8 <= program.plan.length


@pytest.mark.sampled(0)
@pytest.mark.parametrize("case", llama.CASES, ids=lambda case: case.name)
def test_step_on_an_h100_copies_no_cache_and_no_weight(case):
    contender, built = step.Contender(Quantization("nf4"), causal_attention), Future()
    built.set_result(jax.eval_shape(lambda: Llama(case.config, step._random_tensor, contender.quantization)))
    with jax.default_device(programs.imagined_h100s()[0]):
        compiled = step._compile_step(case, contender, built)
    config = case.config
    assert programs.kernel_calls(compiled.as_text()) == {
        "forward": config.layers,
        "product": 4 * config.layers + 1,
    }
    one_layers_keys = 2 * case.batch * case.context * config.key_heads * config.head_dim
    assert compiled.memory_analysis().temp_size_in_bytes < one_layers_keys


@pytest.mark.parametrize("name", ["ours paged", "cudnn"])
@pytest.mark.parametrize("error", [1.0, float("inf"), None])
def test_only_our_own_failure_fails_a_suite(name, error, settings, capsys):
    def check(error):
        if error is None:
            raise RuntimeError("no such kernel")
        return checked_rows.Checked(error, lambda calls: None, 1, 1)

    row = checked_rows.check_and_time(
        "case", {"ours": lambda: check(0.0), name: lambda: check(error)}, 0.1, rounds=1
    )
    assert checked_rows.record_rows("decode", [row], decode._print, settings) == (name == "cudnn")
    note = (
        f"WRONG: {name} in case" if error else f"skipped {name} in 1 of 1 rows: RuntimeError: no such kernel"
    )
    assert note in capsys.readouterr().out


@pytest.mark.sampled(0)
def test_step_suite_has_the_parameters_of_llama_3_8b():
    model = jax.eval_shape(lambda: Llama(llama.LLAMA_3_8B, lambda name, shape: jnp.empty(shape)))
    assert sum(x.size for x in jax.tree.leaves(model)) == 8_030_261_248


def test_step_suite_checks_and_times_the_examples_model(settings, monkeypatch, capsys):
    monkeypatch.setattr(llama, "FORMATS", [Format("int4", 4, 64)])
    assert llama.run([TINY_STEP], dataclasses.replace(settings, peers=()))
    assert 0 < saved_row(settings, "llama")["contenders"]["ours int4"]["error"] < step.TOLERANCE / 2
    assert "750.000" in capsys.readouterr().out


@pytest.mark.sampled(0)
def test_step_suites_peer_reads_16_bit_weights_and_the_cache(settings, monkeypatch):
    monkeypatch.setattr(llama, "FORMATS", [])
    if not ON_GPU:
        monkeypatch.setitem(step.PEERS, "cudnn", step.Contender(None, step._jax_attention))
    assert llama.run([TINY_STEP], settings)
    entry = saved_row(settings, "llama")["contenders"]["cudnn"]
    assert 0 < entry["error"] < step.TOLERANCE / 2
    layer, cache = 64 * (256 + 128 + 256 + 128 + 2), 2 * TINY_STEP.batch * 64 * 64
    steps = step.DISPATCHES * step.STEPS_A_DISPATCH
    np.testing.assert_allclose(entry["bytes_a_second"] * 6, steps * 2 * (2 * (layer + cache) + 64 * 97))


@pytest.mark.sampled(0)
def test_step_suite_sees_a_fault_in_attention(settings, monkeypatch, capsys):
    monkeypatch.setattr(llama, "FORMATS", [Format("int4", 4, 64)])
    monkeypatch.setattr(step, "causal_attention", lambda *x: causal_attention(*x[:3], x[3] - 16))
    assert not llama.run([TINY_STEP], dataclasses.replace(settings, peers=()))
    assert f"WRONG: ours int4 in {TINY_STEP.name}" in capsys.readouterr().out
