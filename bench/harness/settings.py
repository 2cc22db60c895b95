"""What the command line chooses for every suite."""

import dataclasses
import os
from pathlib import Path

from bench.suites.attention import contenders
from bench.suites.attention.cases import Pass
from bench.suites.quantized_matmul import contenders as quantized_contenders

PEER_NAMES = tuple({**contenders.PEERS, **quantized_contenders.PEERS})


@dataclasses.dataclass(frozen=True)
class Settings:
    out: Path = Path("bench-results")
    peers: tuple[str, ...] = PEER_NAMES
    passes: tuple[Pass, ...] = tuple(Pass)
    rounds: int = 5
    jobs: int = min(16, os.cpu_count() or 1)
