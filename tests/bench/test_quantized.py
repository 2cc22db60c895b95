"""The race of quantized products, on tiny cases. Nothing here depends on a measured time."""

import dataclasses
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from bench import cli
from bench.harness import chain, timing
from bench.harness.chain import JaxChain, Plan
from bench.harness.settings import Settings
from bench.suites import quantized
from bench.suites.quantized_matmul import contenders, race, report
from bench.suites.quantized_matmul.cases import Product, QuantizedCase, Shape
from bench.suites.quantized_matmul.rows import TOLERANCE, Entry, Row, geometric_means
from tests.support.xla.graphs import recording_graphs

_, NF4, INT8 = quantized.FORMATS
TINY = Product(Shape(inputs=128, outputs=24), rows=3)
SHORT = Plan(operands=2, length=4, laps=3)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "BURST_SECONDS", 0)
    monkeypatch.setattr(timing, "REST_SECONDS", 0)
    monkeypatch.setattr(race, "_COPIED_BYTES", 1024)
    monkeypatch.setattr(Product, "plan", lambda *_: SHORT)
    return Settings(out=tmp_path, rounds=1, jobs=2)


def saved(settings):
    return json.loads((settings.out / "quantized.json").read_text())


def timed_row(product, **seconds):
    entries = {name: Entry(time, 0.0, SHORT, 0) for name, time in seconds.items()}
    return Row(QuantizedCase(NF4, product), entries, {}, weight_bytes=1000, copy_bandwidth=2000.0)


def test_cases_are_distinct_and_can_be_listed(capsys):
    assert len({case.name for case in quantized.CASES}) == len(quantized.CASES)
    assert cli.main(["quantized", "--list", "--peers", "xla-int8", "--cases", "nf4-.*-M1-"]) == 0
    assert capsys.readouterr().out.split()[1::2] == [
        "nf4-4096x4096-M1-listed",
        "nf4-4096x14336-M1-listed",
        "nf4-8192x28672-M1-listed",
        "nf4-4096x1024-M1-extra",
    ]


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_chains_overflow_l2_and_fill_a_graph(bits):
    for product in {case.product for case in quantized.CASES}:
        plan = product.plan(bits, bits)
        assert plan.operands * product.shape.inputs * product.shape.outputs * bits / 8 >= 4 * chain.L2_BYTES
        assert 8 <= plan.operands <= plan.length < 1024
        assert plan.laps >= 1


def test_chain_keeps_every_product_in_its_loop():
    weight_type = jax.ShapeDtypeStruct((128, 24), jnp.float16)
    program = JaxChain(jnp.dot, TINY.x_type, weight_type, Plan(operands=3, length=3, laps=5), {})
    xs, weights = [TINY.x(i) for i in range(3)], [TINY.shape.weight(i) for i in range(3)]
    runner = program.bind(xs, weights)
    runner.repeat(2)
    results = runner.results()
    assert len({np.asarray(result).tobytes() for result in results}) == 3
    for result, x, weight in zip(results, xs, weights, strict=True):
        np.testing.assert_allclose(result, np.float64(x) @ np.float64(weight), rtol=2e-3, atol=1e-2)

    if jax.default_backend() == "cpu":  # A GPU's products go by several names.
        text = program.compiled.as_text()
        assert '"known_trip_count":{"n":"5"}' in text
        assert text.count(" dot(") == 3
        assert " dot(" not in text.partition("\nENTRY")[2]


def test_means_are_of_listed_shapes_over_the_faster_16_bit_product(capsys):
    rows = [
        timed_row(TINY, ours=1.0, cublas=4.0, xla=4.0, **{"xla-fp16": 2.0}),
        timed_row(Product(Shape(256, 24), rows=3), ours=1.0, cublas=8.0),
        timed_row(Product(Shape(512, 24), rows=3, listed=False), ours=1.0, cublas=100.0),
    ]
    means = {mean.contender: (mean.speed_up, mean.shapes) for mean in geometric_means(rows)}
    assert means == {"ours": (pytest.approx(4), 2), "xla": (pytest.approx(0.5), 1)}
    assert rows[0].bandwidth_share == (1000 + 3 * 128 * 2 + 3 * 24 * 2) / 2000
    report.print_race(rows)
    assert "0.50x (of 1)" in capsys.readouterr().out


def test_formats_share_one_heat_and_every_peer_is_right_or_skipped(settings, monkeypatch, capsys):
    heats = []

    def six_seconds_each(repeats, *_):
        heats.append(set(repeats))
        return dict.fromkeys(repeats, 6.0)

    monkeypatch.setattr(timing, "median_seconds", six_seconds_each)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    monkeypatch.delitem(sys.modules, "bench.suites.quantized_matmul.bitsandbytes_peer", raising=False)
    assert quantized.run([QuantizedCase(NF4, TINY), QuantizedCase(INT8, TINY)], settings)

    everyone = {"ours nf4", "ours int8", "xla nf4", "xla int8", "cublas", "xla-fp16", "xla-int8"}
    assert heats == [{"copy"}, everyone]
    record = saved(settings)
    nf4, int8 = record["rows"]
    assert list(int8["contenders"]) == ["ours", "cublas", "xla-fp16", "xla", "xla-int8"]
    assert set(nf4["skipped"]) == {"xla-int8", "bitsandbytes"}
    for entry in (*nf4["contenders"].values(), *int8["contenders"].values()):
        assert 0 < entry["error"] < TOLERANCE / 2
        assert entry["seconds"] == 6.0 / (SHORT.length * SHORT.laps)
    assert nf4["weight_bytes"] == jax_fmha.quantize(TINY.shape.weight(0), "nf4").nbytes
    assert record["copy_bytes_a_second"] == 2 * 1024 / 6.0
    assert len(record["geometric_means"]) == 5
    assert "skipped bitsandbytes in 2 of 2 rows: not installed" in capsys.readouterr().out
    assert (settings.out / "quantized.png").read_bytes().startswith(b"\x89PNG")


def test_our_wrong_or_missing_result_fails_the_suite_but_does_not_stop_it(settings, monkeypatch, capsys):
    def faulty(x, weight):
        if weight.format == "nf4":
            raise RuntimeError("no such kernel")
        return 1.01 * jnp.dot(x, jax_fmha.dequantize(weight))

    monkeypatch.setattr(jax_fmha, "quantized_matmul", faulty)
    monkeypatch.setattr(report, "plot_race", lambda rows, path: None)
    cases = [QuantizedCase(NF4, TINY), QuantizedCase(INT8, TINY)]
    assert not quantized.run(cases, dataclasses.replace(settings, peers=()))

    printed = capsys.readouterr().out
    assert "skipped ours in 1 of 2 rows: RuntimeError: no such kernel" in printed
    assert f"WRONG: ours in {cases[1].name}: relative error 0.0" in printed
    missing, wrong = saved(settings)["rows"]
    assert list(missing["contenders"]) == ["cublas"]
    assert not wrong["contenders"]["ours"]["correct"]


@pytest.mark.parametrize(
    ("entries", "passed"),
    [({"ours": 0.0, "xla": 1.0}, True), ({"ours": float("inf")}, False), ({"cublas": 0.0}, False)],
)
def test_only_our_own_error_decides_a_row(entries, passed):
    entries = {name: Entry(1.0, error, SHORT, 0) for name, error in entries.items()}
    assert dataclasses.replace(timed_row(TINY), entries=entries).passed == passed


@pytest.mark.gpu
def test_bitsandbytes_spares_the_graphs_of_another_thread():
    pytest.importorskip("bitsandbytes")
    encoding = contenders.bitsandbytes(QuantizedCase(NF4, TINY)).encoding
    weight = TINY.shape.weight(0)
    with recording_graphs():
        decoded = [encoding.decode(encoding.encode(weight)) for _ in range(300)]
    exact = weight.astype(jnp.float32)
    assert jnp.linalg.norm(decoded[-1] - exact) < 0.15 * jnp.linalg.norm(exact)
