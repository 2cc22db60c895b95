"""Every kernel that the planner can choose compiles cleanly. This needs no GPU."""

import itertools
import re
import shutil
import subprocess

import pytest

from jax_fmha import _runtime
from tests.support import plans


def covering_set():
    shapes = [
        {},
        {"reproducible": True},
        {"queries": 100, "keys": 100},
        {"batches": 1, "key_heads": 1},
        {"batches": 1, "key_heads": 1, "reproducible": True},
    ]
    found = {}
    for dtype, head_dim, causal, shape in itertools.product(
        ("float16", "bfloat16"), (64, 128, 256), (False, True), shapes
    ):
        for kernel in plans.kernels(plans.problem(dtype, head_dim, causal=causal, **shape)):
            found.setdefault(
                kernel.source, pytest.param(kernel, id=f"{kernel.name}-{dtype}-{head_dim}-{len(found)}")
            )
    return list(found.values())


@pytest.mark.parametrize("kernel", covering_set())
def test_no_spill_and_no_serialised_wgmma(kernel, tmp_path):
    log = plans.compiler(tmp_path).compile(kernel.source, kernel.architecture).log
    assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", log), log
    assert not re.search(r"warning|Potential Performance Loss|\(C75\d\d\)", log), log


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("kernel", plans.kernels(plans.problem()), ids=lambda kernel: kernel.name)
def test_headers_are_valid_for_nvcc_too(kernel, tmp_path):
    (tmp_path / "kernel.cu").write_text(kernel.source)
    target = f"-gencode=arch={kernel.architecture.replace('sm', 'compute')},code={kernel.architecture}"
    command = ["nvcc", "-std=c++20", "-cubin", target, f"-I{_runtime.KERNEL_SOURCES}", "kernel.cu"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
