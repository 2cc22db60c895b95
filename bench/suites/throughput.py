"""The suites that race `attention` with its built-in options."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from bench.harness.race import Settings
from bench.harness.report import TFLOPS
from bench.harness.results import OURS, Row
from bench.harness.suite import Suite
from bench.suites.attention import contenders, tables
from bench.suites.attention.cases import Case
from bench.suites.attention.programs import Prepare
from bench.suites.attention.race import race_attention, training_only

PEERS = ("cudnn", "fa2", "xla", "fa3", "fa4")
TOKENS, WIDTH = 16_384, 2048


def _suite(cases: Sequence[Case], peers: Sequence[str], layout: Any, **options: Any) -> Suite:
    ours = {OURS: functools.partial(contenders.ours, **options)}
    return Suite(cases, functools.partial(race_attention, ours, peers), TFLOPS, layout, tables.draw)


def _mha(*, batch: int, length: int, heads: int, head_dim: int, causal: bool = False, **rest: Any) -> Case:
    return Case(batch, length, heads, heads, head_dim, causal, **rest)


_decoder = functools.partial(
    Case, query_heads=32, key_heads=8, head_dim=128, causal=True, outpaced_peers=("xla",)
)
# A forward call takes only 100 to 200 us.
_encoder = functools.partial(_mha, calls_a_dispatch=8, outpaced_peers=("xla",))

_DENSE_CASES = [
    _mha(batch=TOKENS // length, length=length, heads=WIDTH // head_dim, head_dim=head_dim, causal=causal)
    for head_dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16_384)
] + [Case(batch=2, length=8192, query_heads=32, key_heads=8, head_dim=128, causal=True)]
_SHAPE_CASES = [
    _mha(label="latent", batch=1, length=8192, heads=32, head_dim=192, value_dim=128, causal=True),
    _mha(label="ViT", batch=256, length=197, heads=12, head_dim=64),
    _mha(label="DiT", batch=32, length=1024, heads=16, head_dim=72),
    _mha(label="wide", batch=4, length=4096, heads=1, head_dim=512, fused_yardstick=True),
]
_OPTION_CASES = [
    _decoder(label="packed", batch=2, length=8192, packing=6.5),
    _decoder(label="window", batch=1, length=16_384, window=1024),
    Case(2, 4096, query_heads=16, key_heads=8, head_dim=256, causal=True, label="softcap", softcap=50.0),
    _encoder(label="T5-bias", batch=32, length=512, heads=12, head_dim=64, bias=True),
    _encoder(label="triangle", batch=384, length=384, heads=4, head_dim=32, bias=True),
    _encoder(label="dropout", batch=32, length=512, heads=12, head_dim=64, dropout_rate=0.1),
]
# At JAX's default precision, which multiplies in TF32.
_FLOAT32_CASES = [
    dataclasses.replace(case, dtype="float32")
    for case in (
        _mha(label="plain", batch=8, length=2048, heads=16, head_dim=64),
        _decoder(label="decoder", batch=2, length=4096),
        _mha(label="ViT", batch=256, length=197, heads=12, head_dim=64, outpaced_peers=("xla",)),
        *(case for case in _OPTION_CASES if case.bias or case.dropout_rate),
    )
]


def _race_float32(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    warp = functools.partial(contenders.ours, implementation="cuda:warp")
    ours: dict[str, Prepare] = {OURS: contenders.ours, "warp": warp}
    return race_attention(ours, ("xla", "efficient"), cases, settings)


def _race_reproducible(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    """The forward pass is reproducible either way."""
    reproducible = functools.partial(contenders.ours, reproducible=True)
    ours: dict[str, Prepare] = {OURS: reproducible, "default": contenders.ours}
    return race_attention(ours, (), cases, training_only(settings))


DENSE = dataclasses.replace(
    _suite(_DENSE_CASES, [*PEERS, "tokamax"], tables.by_size), draw=tables.draw_versus
)
WARP = _suite(_DENSE_CASES, ["fa2"], tables.by_size, implementation="cuda:warp")  # Both use mma.sync.
SHAPES = _suite(_SHAPE_CASES, [*PEERS, "efficient"], tables.by_case)
FLOAT32 = Suite(_FLOAT32_CASES, _race_float32, TFLOPS, tables.by_case, tables.draw)
OPTIONS = _suite(_OPTION_CASES, [*PEERS, "tokamax"], tables.by_case)
REPRODUCIBLE = Suite(
    [case for case in _DENSE_CASES if case.length >= 4096 and case.head_dim <= 128],
    _race_reproducible,
    TFLOPS,
    lambda rows: [tables.size_table(rows, tables.cost)],
    tables.draw,
)
