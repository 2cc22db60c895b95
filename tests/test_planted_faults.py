"""The accuracy rule notices the faults that attention kernels really have."""

import shutil
import subprocess
import sys

import jax.numpy as jnp
import pytest

from jax_fmha import _runtime
from jax_fmha._attention.blocks import Grid
from tests.support.accuracy import Case, check
from tests.support.paths import ROOT

CASE = Case(1024, 1024, is_causal=True, heads=(1, 1), batch=())


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(
            lambda visible, rows, columns: visible | (columns == rows[:, None] + 1), id="mask-off-by-one"
        ),
        pytest.param(
            lambda visible, rows, columns: visible & ~jnp.outer(rows >= 960, columns < 64), id="dropped-tile"
        ),
    ],
)
def test_portable_path(fault, monkeypatch):
    assert not check(CASE, "xla")
    visible = Grid.visible
    monkeypatch.setattr(Grid, "visible", lambda grid, *where: fault(visible(grid, *where), *where))
    assert set(check(CASE, "xla")) >= {"output", "residual", "d_query"}


WITH_OTHER_KERNELS = """
import sys
from jax_fmha import _extension, _runtime
from tests.test_planted_faults import CASE, check
_extension.set_compiler_paths(_extension.CompilerPaths(_runtime.nvrtc_library(), *sys.argv[1:]))
print(*check(CASE, "cuda"))
"""

KERNEL_FAULTS = {
    "mask-off-by-one": ("core/band.h", "some.begin + high + 1)", "some.begin + high + 2)", "output"),
    "dropped-forward-tile": (
        "attention/forward_sm90.h",
        "return {blocks.begin, greatest(",
        "return {blocks.begin + (blocks.end * kBlockKeys == 1024), greatest(",
        "output",
    ),
    "dropped-backward-tile": (
        "core/schedule.h",
        "least(each, steps - first)}",
        "least(each, steps - first) - (steps == 4)}",
        "d_key",
    ),
}


@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_kernel_faults_still_apply(fault):
    header, original, *_ = KERNEL_FAULTS[fault]
    assert (_runtime.KERNEL_SOURCES / header).read_text().count(original) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("fault", KERNEL_FAULTS)
def test_kernels(fault, tmp_path):
    header, original, faulty, noticed_in = KERNEL_FAULTS[fault]
    sources = shutil.copytree(_runtime.KERNEL_SOURCES, tmp_path / "kernels")
    (sources / header).write_text((sources / header).read_text().replace(original, faulty))
    command = [sys.executable, "-c", WITH_OTHER_KERNELS, sources, tmp_path / "cache"]
    assert noticed_in in subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split()
