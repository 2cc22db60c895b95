"""What the command line chooses for every suite."""

import dataclasses
import os
from pathlib import Path

from bench.cases import Pass
from bench.contenders import PEERS


@dataclasses.dataclass(frozen=True)
class Settings:
    out: Path = Path("bench-results")
    peers: tuple[str, ...] = tuple(PEERS)
    passes: tuple[Pass, ...] = tuple(Pass)
    rounds: int = 5
    jobs: int = min(16, os.cpu_count() or 1)
