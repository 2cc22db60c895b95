"""The race of quantized matmuls, on tiny cases. Nothing here depends on a measured time."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench import cli
from bench.harness import chain
from bench.harness.chain import JaxChain, Plan
from bench.harness.results import Entry, Row
from bench.suites import load_suite
from bench.suites.quantized import QUANTIZED
from bench.suites.quantized_matmul import contenders, race
from bench.suites.quantized_matmul.cases import INT8, NF4, Matmul, QuantizedCase
from bench.suites.quantized_matmul.imported import IMPORTED
from tests.bench.support import PNG, lines_of, replace_packages
from tests.support.xla.graphs import recording_graphs

TINY = Matmul(m=3, k=128, n=24)
SHORT = Plan(operands=2, length=4, laps=3)


@pytest.fixture
def run(run, monkeypatch):
    monkeypatch.setattr(race, "_COPIED_BYTES", 1024)
    monkeypatch.setattr(Matmul, "plan", lambda *_: SHORT)
    return run


def timed_row(matmul, seconds):
    entries = {name: Entry(x, {}, {"bytes": 1000, "temporary_bytes": 3e6}) for name, x in seconds.items()}
    params = dataclasses.asdict(matmul) | {"formats": ["nf4"], "copy_bytes_a_second": 2000.0}
    return Row(matmul.name, params, race.TOLERANCES[matmul.dtype], entries=entries)


def test_cases_are_distinct_and_can_be_listed(capsys):
    assert len({case.name for case in QUANTIZED.cases}) == len(QUANTIZED.cases)
    assert cli.main(["quantized", "--list", "--peers", "xla-int8", "--cases", "nf4-.*-M1-float16"]) == 0
    assert capsys.readouterr().out.split()[1::2] == [
        "nf4-4096x4096-M1-float16-listed",
        "nf4-4096x14336-M1-float16-listed",
        "nf4-8192x28672-M1-float16-listed",
        "nf4-4096x1024-M1-float16-extra",
    ]


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_chains_overflow_l2_and_fill_a_graph(bits):
    for matmul in {case.matmul for case in QUANTIZED.cases}:
        plan = matmul.plan(bits, bits)
        assert plan.operands * matmul.k * matmul.n * bits / 8 >= 4 * chain.L2_BYTES
        assert 8 <= plan.operands <= plan.length < 1024
        assert plan.laps >= 1


def test_chain_keeps_every_matmul_in_its_loop():
    weight_type = jax.ShapeDtypeStruct((128, 24), jnp.float16)
    program = JaxChain(jnp.dot, TINY.x_type, weight_type, Plan(operands=3, length=3, laps=5), {})
    xs, weights = [TINY.x(i) for i in range(3)], [TINY.weight(i) for i in range(3)]
    runner = program.bind(xs, weights)
    runner.repeat(2)
    results = runner.results()
    assert len({np.asarray(result).tobytes() for result in results}) == 3
    for result, x, weight in zip(results, xs, weights, strict=True):
        np.testing.assert_allclose(result, np.float64(x) @ np.float64(weight), rtol=2e-3, atol=1e-2)

    if jax.default_backend() == "cpu":  # A GPU's matmuls go by several names.
        text = program.compiled.as_text()
        assert '"known_trip_count":{"n":"5"}' in text
        assert text.count(" dot(") == 3
        assert " dot(" not in text.partition("\nENTRY")[2]


def test_means_are_of_listed_sizes_over_cublas_and_over_the_faster_16_bit_matmul():
    rows = [
        timed_row(Matmul(1, 128, 24), {"ours nf4": 1.0, "cublas": 8.0, "xla nf4": 4.0, "xla-fp16": 2.0}),
        timed_row(Matmul(1, 256, 24), {"ours nf4": 1.0, "cublas": 8.0}),
        timed_row(Matmul(1, 512, 24, listed=False), {"ours nf4": 1.0, "cublas": 100.0}),
        timed_row(Matmul(256, 128, 24), {"ours nf4": 2.0, "cublas": 1.0}),
    ]
    means, _, one_token, losses = map(lines_of, QUANTIZED.tables(rows))
    assert means == [
        ["contender", "M = 1", "M = 256"],
        ["ours nf4", "8.00x (4.00x)", "0.50x"],
        ["xla nf4", "2.00x (0.50x) (of 1)", ""],
    ]
    assert one_token[1] == ["128 x 24", "float16", "8,000,000.0", "1,000,000.0 (50%)"]
    assert losses[1:] == [["256", "128 x 24", "float16", "0.50x", "3"]]


def test_each_dtype_shows_one_token_the_lowest_prefill_and_the_gradient():
    def row(m, ratio, *rest):
        return timed_row(Matmul(m, 128, 24, False, *rest), {"ours nf4": 1.0, "cublas": ratio})

    rows = [row(1, 3.0), row(128, 0.1), row(256, 1.2), row(2048, 0.9), row(4096, 0.2)]
    rows += [row(512, 0.5, "float16", True), row(512, 0.7, "bfloat16")]
    assert lines_of(QUANTIZED.tables(rows)[1])[1:] == [
        ["1 token, 128 x 24", "float16", "3.00x"],
        ["256 to 2,048 tokens, the lowest of 2", "float16", "0.90x"],
        ["the input's gradient, 512 tokens, 128 x 24", "float16", "0.50x"],
        ["256 to 2,048 tokens, the lowest of 1", "bfloat16", "0.70x"],
    ]


def test_gradient_is_checked_in_its_dtype(run, fix_times):
    fix_times()
    (row,) = run("quantized", [QuantizedCase(NF4, Matmul(3, 128, 24, False, "bfloat16", True))], peers=())
    assert list(row.entries) == ["ours nf4", "cublas"]
    assert all(1e-3 < entry.errors["result"] < row.tolerance / 2 for entry in row.entries.values())


def test_imported_weights_have_their_checkpoints_arrays():
    def arrays(format):
        source = jax.ShapeDtypeStruct((256, 32), jnp.bfloat16)
        weight = jax.eval_shape(contenders.quantized(format).encode, source)
        weight.check()
        return weight.format, weight.layout.block_size, *(x.dtype.name for x in jax.tree.leaves(weight)[1:])

    assert {format.name: arrays(format) for format in IMPORTED} == {
        "gptq": ("int4", 128, "float16"),
        "gptq-act-order": ("int4", 128, "float16", "int32"),
        "awq": ("int4", 128, "float16", "uint8"),
        "fp8": ("fp8", 128, "float32"),
        "mxfp4": ("mxfp4", 32, "uint8"),
        "q4_k": ("uint4", 32, "float16", "float16"),
        "nvfp4": ("nvfp4", 16, "uint8", "float32"),
    }


@pytest.mark.slow
def test_imported_times_are_over_those_of_our_format_of_as_many_bits(run, fix_times):
    fix_times(6.0, **{"ours nf4": 3.0, "ours int8": 4.0})
    formats = [NF4, INT8, *(x for x in IMPORTED if x.name in ("gptq-act-order", "fp8"))]
    rows = run("imported", [QuantizedCase(format, TINY) for format in formats])
    header, line, highest = lines_of(load_suite("imported").tables(rows)[0])
    assert header[3:] == ["`nf4`, us", "`int8`, us", "gptq-act-order", "fp8"]
    assert line[3:] == ["250,000.0", "333,333.3", "2.00x", "1.50x"]
    assert highest[-2:] == line[-2:]


def test_formats_share_one_race_and_every_peer_is_right_or_skipped(
    run, settings, fix_times, monkeypatch, capsys
):
    races = fix_times(6.0)
    replace_packages(monkeypatch, {"bitsandbytes": None})
    (row,) = run("quantized", [QuantizedCase(NF4, TINY), QuantizedCase(INT8, TINY)])

    everyone = ["ours nf4", "cublas", "xla-fp16", "xla nf4", "ours int8", "xla int8", "xla-int8 int8"]
    assert races == [{"copy"}, set(everyone)]
    assert list(row.entries) == everyone
    assert set(row.skipped) == {"xla-int8 nf4", "bitsandbytes nf4", "bitsandbytes int8"}
    for entry in row.entries.values():
        assert 0 < entry.errors["result"] < row.tolerance / 2
        assert entry.seconds == 6.0 / (SHORT.length * SHORT.laps)
    weight_bytes = jax_fmha.quantize(TINY.weight(0), "nf4").nbytes
    assert row.entries["ours nf4"].figures["bytes"] == weight_bytes + 3 * 128 * 2 + 3 * 24 * 2
    assert row.params["copy_bytes_a_second"] == 2 * 1024 / 6.0
    assert "skipped bitsandbytes nf4 in 1 of 1 rows: not installed" in capsys.readouterr().out
    assert (settings.out / "quantized.png").read_bytes().startswith(PNG)


def test_our_wrong_or_missing_result_fails_the_suite_but_does_not_stop_it(run, monkeypatch, capsys):
    def faulty(x, weight):
        if weight.format == "nf4":
            raise RuntimeError("no such kernel")
        return 1.01 * jnp.dot(x, jax_fmha.dequantize(weight))

    monkeypatch.setattr(jax_fmha, "quantized_matmul", faulty)
    cases = [QuantizedCase(NF4, TINY), QuantizedCase(INT8, TINY)]
    (row,) = run("quantized", cases, passes_check=False, peers=())
    printed = capsys.readouterr().out
    assert "skipped ours nf4 in 1 of 1 rows: RuntimeError: no such kernel" in printed
    assert f"WRONG: ours int8 in {TINY.name}: relative error of result 0.0" in printed
    assert list(row.entries) == ["cublas", "ours int8"]


@pytest.mark.gpu
def test_bitsandbytes_spares_the_graphs_of_another_thread():
    pytest.importorskip("bitsandbytes")
    encoding = contenders.bitsandbytes(QuantizedCase(NF4, TINY)).encoding
    weight = TINY.weight(0)
    with recording_graphs():
        decoded = [encoding.decode(encoding.encode(weight)) for _ in range(300)]
    exact = weight.astype(jnp.float32)
    assert jnp.linalg.norm(decoded[-1] - exact) < 0.15 * jnp.linalg.norm(exact)
