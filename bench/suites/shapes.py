"""Attention as real models shape it."""

from collections.abc import Sequence
from typing import Any

from bench.harness.race_suite import run_race
from bench.harness.settings import Settings
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case

PEERS = ("cudnn", "fa2", "xla", "fa3", "efficient")


def _case(*, batch: int, length: int, heads: int, head_dim: int, causal: bool = False, **rest: Any) -> Case:
    return Case(batch, length, heads, heads, head_dim, causal, **rest)


CASES = [
    _case(label="latent", batch=1, length=8192, heads=32, head_dim=192, value_dim=128, causal=True),
    _case(label="ViT", batch=256, length=197, heads=12, head_dim=64),
    _case(label="DiT", batch=32, length=1024, heads=16, head_dim=72),
    # At JAX's default precision, which multiplies in TF32.
    _case(dtype="float32", batch=8, length=2048, heads=16, head_dim=64),
    _case(label="wide", batch=4, length=4096, heads=1, head_dim=512, fused_yardstick=True),
]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    return run_race("shapes", cases, contenders.ours, PEERS, settings)
