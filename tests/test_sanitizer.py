"""compute-sanitizer finds nothing in either family."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]

# One pass and several, tails, parts, odd dims and slices.
PROGRAM = """
import sys
from tests.support.accuracy import check
from tests.support.backends import UnderJax
from tests.support.case import Case
cases = [
    Case(300, 270, 64, is_causal=True, heads=(8, 1), batch=(1,)),
    Case(270, 300, 128, batch=(1,)),
    Case(113, 203, 72, value_dim=200, is_causal=True, batch=(1,)),
    Case(260, 260, 256, batch=(1,)),
]
odd = [Case(113, 203, 21, value_dim=6, batch=(1,)), Case(70, 130, 300, is_causal=True, batch=(1,))]
chosen = {"sm90": cases, "warp": cases + odd}.get(sys.argv[1], cases[:1] + odd)
for case in chosen:
    print(case, flush=True)
    assert not check(case, UnderJax("cuda:" + sys.argv[1]))
"""


@pytest.mark.parametrize("forced", ["sm90", "warp", "tf32", "turing", "volta", "fma"])
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_no_error(tool, forced):
    # XLA's pool would hide an access that strays into the next array. Some of its API calls fail by design.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    options = [
        "--tool",
        tool,
        "--kernel-name",
        "kns=attention_",
        "--report-api-errors",
        "no",
        "--error-exitcode",
        "1",
    ]
    command = ["compute-sanitizer", *options, sys.executable, "-c", PROGRAM, forced]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, (
        result.stdout[:4000] + result.stderr[-2000:]
    )
