"""The masks, biases and dropout of real models."""

from collections.abc import Sequence
from typing import Any

from bench.harness.race_suite import run_race
from bench.harness.settings import Settings
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case
from bench.suites.attention.reference import DROPOUT_METHOD

PEERS = ("cudnn", "fa2", "xla", "fa3")


def _decoder(label: str, *, batch: int, length: int, **option: Any) -> Case:
    return Case(batch, length, 32, 8, 128, causal=True, label=label, outpaced_peers=("xla",), **option)


def _encoder(label: str, *, batch: int, length: int, heads: int, head_dim: int, **option: Any) -> Case:
    # A forward call takes only 100 to 200 us.
    shape = batch, length, heads, heads, head_dim
    return Case(*shape, causal=False, label=label, calls_a_dispatch=8, outpaced_peers=("xla",), **option)


CASES = [
    _decoder("packed", batch=2, length=8192, packing=6.5),
    _decoder("window", batch=1, length=16_384, window=1024),
    Case(2, 4096, query_heads=16, key_heads=8, head_dim=256, causal=True, label="softcap", softcap=50.0),
    _encoder("T5-bias", batch=32, length=512, heads=12, head_dim=64, bias=True),
    _encoder("triangle", batch=384, length=384, heads=4, head_dim=32, bias=True),
    _encoder("dropout", batch=32, length=512, heads=12, head_dim=64, dropout_rate=0.1),
]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    right = run_race("options", cases, contenders.ours, PEERS, settings)
    for case in cases:
        if case.dropout_rate:
            print(f"{case.name}: {DROPOUT_METHOD}")
    return right
