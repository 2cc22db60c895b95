"""compute-sanitizer finds nothing in either family."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import pytest

from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans
from tests.support.backends import FORCED
from tests.support.machine import sanitizer_program
from tests.support.paths import CPP, ROOT

WATCHED = "attention_|quantized_|dense_"


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("forced", ["sm90", *FORCED])
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_no_error(tool, forced, tmp_path):
    environment = os.environ | {
        # A pool would hide an access that strays into the next array.
        "XLA_PYTHON_CLIENT_ALLOCATOR": "platform",
        "XLA_FLAGS": os.environ.get("XLA_FLAGS", "") + " --xla_gpu_enable_command_buffer=",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def output_under(*watcher, seconds=150):
        limit = "timeout", "--kill-after=10", str(seconds)  # By a signal, so the output up to a hang is kept.
        command = [*limit, *watcher, sys.executable, "-m", "tests.support.machine.sanitizer_program", forced]
        result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, f"{command}\n{result.stdout[:4000]}{result.stderr[-6000:]}"
        return result.stdout

    # Fills both caches, so that the sanitizer meets no compiler's threads or processes. It compiles about 90
    # kernels, mostly in turn.
    output_under(seconds=900)
    options = {
        "--tool": tool,
        "--kernel-name": f"regex={WATCHED}",
        "--target-processes": "application-only",
        "--report-api-errors": "no",  # Some of XLA's calls fail by design.
        "--error-exitcode": "1",
    }
    assert "ERROR SUMMARY: 0 errors" in output_under("compute-sanitizer", *itertools.chain(*options.items()))


def entry_points():
    """The planner's source names each kernel beside its header. A backward pass adds the gradients that it
    gives to that name, and only planning shows which of those a family has."""
    source = "".join(path.read_text() for path in CPP.rglob("*.cc"))
    classes = set(re.findall(r'"(\w+)",\s*"[\w/]+\.h"', source))
    choices = {
        "head_dim": (*range(8, 257, 24), 512),
        "value_dim": range(16, 257, 48),
        "extras": (plans.extras(), plans.every_option()),
        "reproducible": (False, True),
        "forced": ("sm90", "warp"),
    }
    problems = (
        plans.problem(**dict(zip(choices, x, strict=True))) for x in itertools.product(*choices.values())
    )
    planners = plans.kernels, plans.shift_kernels
    planned = {kernel.name for x in problems for planner in planners for kernel in planner(x, plans.H100)}
    planned_classes = {re.sub("(_d[qkv]|_dbias|_scores|_shift)+$", "", name) for name in planned}
    assert planned_classes < classes, "the pattern no longer finds the kernels in the source"
    return planned | (classes - planned_classes)


def test_every_entry_point_is_watched():
    reached = set()
    for family in ("sm90", "warp"):
        function, inputs = sanitizer_program.program(family)
        text = function.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()
        reached |= {kernel.name for kernel in kernels_of(text.encode(), plans.H100)}
    assert {name for name in reached if re.match(WATCHED, name)} == entry_points()
