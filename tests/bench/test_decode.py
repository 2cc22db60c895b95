"""The races of decoding, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from bench.harness import chain
from bench.harness.chain import Plan
from bench.suites import decode, llama
from bench.suites.decode import DecodeCase
from bench.suites.quantized_matmul.cases import Format
from examples.llama.model import Llama, Quantization, causal_attention
from tests.bench.support import lines_of
from tests.support.xla import programs

ON_GPU = jax.default_backend() == "gpu"
TINY = DecodeCase(batch=2, queries=3, size=32, query_heads=4, key_heads=2, head_dim=64)
SHORT = Plan(operands=2, length=2, laps=3)
SIZES = {"vocabulary": 96, "width": 64, "mlp_width": 128, "query_heads": 2, "key_heads": 1, "head_dim": 64}
# In so narrow a model one token's rounding error can be four times the median, so the batch has many.
TINY_STEP = llama.StepCase(
    "tiny", dataclasses.replace(llama.LLAMA_3_8B, layers=2, **SIZES), batch=16, context=64
)


@pytest.fixture
def run(run, fix_times, monkeypatch):
    fix_times(6.0)
    monkeypatch.setattr(decode, "plan_chain", lambda *_: SHORT)
    monkeypatch.setattr(decode, "DISPATCHES", 2)
    monkeypatch.setattr(llama, "DISPATCHES", 2)
    return run


def test_caches_overflow_l2_even_when_an_eighth_full():
    for case in decode.DECODE.cases:
        for contender in decode.OUR_CONTENDERS.values():
            read = case.cache_bytes(contender.filled(case))
            assert chain.plan_chain(read, read).operands * read >= 4 * chain.L2_BYTES


def test_decode_suite_checks_every_contender_and_counts_filled_bytes(run, capsys):
    peers = list(decode.PEERS) if ON_GPU else ["xla"]
    (row,) = run("decode", [TINY], peers=peers)
    full = sum(x.nbytes for x in TINY.cache(0)) * 2  # 12 calls in 6 seconds.
    speeds = {name: entry.figures["bytes"] / entry.seconds for name, entry in row.entries.items()}
    assert speeds == dict.fromkeys(["ours", "ours paged", *peers], full) | {"ours 1/8 full": full / 8}
    assert all(0 < entry.errors["output"] < decode.TOLERANCE / 2 for entry in row.entries.values())
    assert capsys.readouterr().out.count("1.00x") == 3


def test_decode_check_sees_the_mask_and_the_length():
    query, cache = TINY.query(0), TINY.cache(0)
    unmasked = jax.jit(jax.nn.dot_product_attention)(query, *cache)
    assert decode._error(unmasked, query, cache, TINY.size, False) < decode.TOLERANCE
    assert decode._error(unmasked, query, cache, TINY.size, True) > decode.TOLERANCE
    assert decode._error(unmasked, query, cache, TINY.size - 1, False) > decode.TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize("name", decode.OUR_CONTENDERS)
@pytest.mark.parametrize("case", decode.DECODE.cases, ids=lambda case: case.name)
def test_decode_chain_on_an_h100_holds_only_our_calls(case, name):
    with jax.default_device(programs.imagined_h100s()[0]):
        program = decode._compile(case, decode.OUR_CONTENDERS[name])
    text = program.compiled.as_text()
    assert programs.kernel_calls(text) == {"forward": program.plan.length}
    assert text.count(" fusion(") + text.count(" copy(") < 8 <= program.plan.length


@pytest.mark.slow
@pytest.mark.parametrize("case", llama.LLAMA.cases, ids=lambda case: case.name)
def test_step_on_an_h100_copies_no_cache_and_no_weight(case):
    contender = llama.Contender(Quantization("nf4"), causal_attention)
    model = jax.eval_shape(lambda: Llama(case.config, llama.random_tensor, contender.quantization))
    with jax.default_device(programs.imagined_h100s()[0]):
        compiled = llama._compile_step(case, contender, model)
    config = case.config
    assert programs.kernel_calls(compiled.as_text()) == {
        "forward": config.layers,
        "product": 4 * config.layers + 1,
    }
    one_layers_keys = 2 * case.batch * case.context * config.key_heads * config.head_dim
    assert compiled.memory_analysis().temp_size_in_bytes < one_layers_keys


@pytest.mark.slow
def test_step_suite_has_the_parameters_of_llama_3_8b():
    model = jax.eval_shape(lambda: Llama(llama.LLAMA_3_8B, lambda name, shape: jnp.empty(shape)))
    assert sum(x.size for x in jax.tree.leaves(model)) == 8_030_261_248


def test_step_suite_checks_and_times_the_examples_model(run, monkeypatch, capsys):
    monkeypatch.setattr(llama, "FORMATS", [Format("int4", 4, 64)])
    (row,) = run("llama", [TINY_STEP], peers=())
    assert 0 < row.entries["ours int4"].errors["logits"] < llama.TOLERANCE / 2
    assert lines_of(capsys.readouterr().out)[-2:] == [["weights", "batch 16, ms"], ["`int4`", "750.00 (-)"]]


@pytest.mark.slow
def test_step_suites_peer_reads_16_bit_weights_and_the_cache(run, monkeypatch):
    monkeypatch.setattr(llama, "FORMATS", [])
    if not ON_GPU:
        monkeypatch.setitem(llama.PEERS, "cudnn", llama.Contender(None, llama._jax_attention))
    (row,) = run("llama", [TINY_STEP])
    entry = row.entries["cudnn"]
    assert 0 < entry.errors["logits"] < llama.TOLERANCE / 2
    layer, cache = 64 * (256 + 128 + 256 + 128 + 2), 2 * TINY_STEP.batch * 64 * 64
    assert entry.figures["bytes"] == 2 * (2 * (layer + cache) + 64 * 97)
    assert entry.seconds == 6 / (llama.DISPATCHES * llama.STEPS_A_DISPATCH)


@pytest.mark.slow
def test_step_suite_sees_a_fault_in_attention(run, monkeypatch, capsys):
    monkeypatch.setattr(llama, "FORMATS", [Format("int4", 4, 64)])
    monkeypatch.setattr(llama, "causal_attention", lambda *x: causal_attention(*x[:3], x[3] - 16))
    run("llama", [TINY_STEP], passes_check=False, peers=())
    assert f"WRONG: ours int4 in {TINY_STEP.name}" in capsys.readouterr().out
