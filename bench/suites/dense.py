"""Plain and causal attention at 16,384 tokens, and one grouped-query shape."""

from collections.abc import Sequence

from bench.harness.race_suite import run_race
from bench.harness.settings import Settings
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case

PEERS = ("cudnn", "fa2", "xla", "fa3")
TOKENS = 16_384
WIDTH = 2048

CASES = [
    Case(TOKENS // length, length, WIDTH // head_dim, WIDTH // head_dim, head_dim, causal)
    for head_dim in (64, 128, 256)
    for causal in (False, True)
    for length in (1024, 4096, 16_384)
] + [Case(batch=2, length=8192, query_heads=32, key_heads=8, head_dim=128, causal=True)]


def run(cases: Sequence[Case], settings: Settings) -> bool:
    return run_race("dense", cases, contenders.ours, PEERS, settings)
