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


@pytest.mark.parametrize("forced", ["sm90", "warp", "ampere", "tf32", "turing", "volta", "fma"])
@pytest.mark.parametrize("tool", ["memcheck", "synccheck"])
def test_no_error(tool, forced):
    # XLA's pool would hide an access that strays into the next array. Some of its API calls fail by design.
    environment = os.environ | {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}
    environment["XLA_FLAGS"] += " --xla_gpu_enable_command_buffer="
    options = [
        "--tool",
        tool,
        "--kernel-name",
        "regex=attention_|quantized_|dense_",
        "--report-api-errors",
        "no",
        "--error-exitcode",
        "1",
    ]
    command = ["compute-sanitizer", *options, sys.executable, "-m", "tests.support.sanitizer_program", forced]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "ERROR SUMMARY: 0 errors" in result.stdout, (
        result.stdout[:4000] + result.stderr[-2000:]
    )
