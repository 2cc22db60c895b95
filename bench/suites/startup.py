"""The extra time of a kernel's first call: with an empty disk cache, and with the cache that this left.

Each measurement needs a process that has made no call, so it runs this module as a program.
"""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax

from bench.harness.race import Pass, Settings
from bench.harness.report import MILLISECONDS, Unit, cell, table
from bench.harness.results import OURS, Entry, Row
from bench.harness.suite import Suite
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case
from jax_fmha._measure.timing import seconds_a_call

COLD, CACHED = f"{OURS} cold", f"{OURS} cached"
_CACHE_VARIABLE = "JAX_FMHA_CACHE_DIR"
# Training reuses the forward kernel, so what it adds is the backward pass.
_PASSES = {"forward": Pass.FORWARD, "backward": Pass.TRAINING}
_COLUMNS = {
    COLD: Unit("compiling, s", ".2f", lambda entry: entry.seconds),
    CACHED: Unit("from the disk cache, ms", ".1f", MILLISECONDS.of),
}
_CASES = [
    Case(batch=2, length=2048, query_heads=8, key_heads=8, head_dim=head_dim, causal=True)
    for head_dim in (64, 128, 256)
]


def _first_calls(case: Case, cache: Path) -> Iterator[Entry]:
    """For each pass, the first call's extra time, and how many kernels it compiled."""
    inputs = jax.block_until_ready(case.inputs())  # This also warms XLA and the device.
    for pass_ in _PASSES.values():
        repeat = contenders.ours(case, pass_).bind(inputs).repeat
        before = set(cache.glob("*.kernel"))
        first, *later = (seconds_a_call(repeat) for _ in range(4))
        compiled = set(cache.glob("*.kernel")) - before
        yield Entry(first - statistics.median(later), {}, {"kernels_compiled": len(compiled)})


def _in_new_process(case: Case, cache: str) -> list[dict[str, Any]]:
    # With -P and this path, the child imports the very packages that this process did.
    environment = {**os.environ, _CACHE_VARIABLE: cache, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["CUDA_CACHE_DISABLE"] = "1"  # Or NVRTC's own cache would flatter a cold start.
    command = [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(case))]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def _measure(cases: Sequence[Case], settings: Settings) -> Iterator[Row]:
    for case in cases:
        with tempfile.TemporaryDirectory() as cache:
            runs = {name: _in_new_process(case, cache) for name in (COLD, CACHED)}
        for index, pass_ in enumerate(_PASSES):
            entries = {name: Entry(**run[index]) for name, run in runs.items()}
            yield Row(case.name, case.params, tolerance=0, group=pass_, entries=entries)


def _tables(rows: Sequence[Row]) -> list[str]:
    lines = (
        ({"H": row.params["head_dim"]}, {f"{row.group}, {unit.title}": cell(row, name, unit)})
        for name, unit in _COLUMNS.items()
        for row in rows
    )
    return [table(lines)]


STARTUP = Suite(_CASES, _measure, MILLISECONDS, _tables)

if __name__ == "__main__":
    measured = _first_calls(Case(**json.loads(sys.argv[1])), Path(os.environ[_CACHE_VARIABLE]))
    print(json.dumps(list(map(dataclasses.asdict, measured))))
