"""Measures what the first call of each pass costs, in a process that has made none."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

from bench.harness.timing import seconds_a_call
from bench.suites.attention import contenders
from bench.suites.attention.cases import Case, Pass

_CACHE_VARIABLE = "JAX_FMHA_CACHE_DIR"


def measure_in_new_process(case: Case, cache: Path) -> dict[str, Any]:
    """For "forward" and "backward": the first call's extra `seconds`, and the `kernels` that it compiled."""
    # With -P and this path, the child imports the very packages that this process did.
    environment = {**os.environ, _CACHE_VARIABLE: str(cache), "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["CUDA_CACHE_DISABLE"] = "1"  # Or NVRTC's own cache would flatter a cold start.
    command = [sys.executable, "-P", "-m", __name__, json.dumps(dataclasses.asdict(case))]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(child.stdout.splitlines()[-1])


def _measure(case: Case, cache: Path) -> dict[str, Any]:
    def kernels() -> int:
        return len(list(cache.glob("*.kernel")))

    inputs = jax.block_until_ready(case.inputs())  # This also warms XLA and the device.
    costs = {}
    # Training reuses the forward kernel, so what it adds is the backward pass.
    for name, pass_ in (("forward", Pass.FORWARD), ("backward", Pass.TRAINING)):
        repeat = contenders.ours(case, pass_).bind(inputs).repeat
        before = kernels()
        first, *later = (seconds_a_call(repeat) for _ in range(4))
        costs[name] = {"seconds": first - statistics.median(later), "kernels": kernels() - before}
    return costs


if __name__ == "__main__":
    print(json.dumps(_measure(Case(**json.loads(sys.argv[1])), Path(os.environ[_CACHE_VARIABLE]))))
