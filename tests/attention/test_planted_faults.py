"""The accuracy rule notices the faults that such kernels really have."""

import subprocess
import sys

import jax.numpy as jnp
import pytest

from jax_fmha._attention.xla.blocks import Grid
from tests.support import products
from tests.support.accuracy import check
from tests.support.attention.case import Case
from tests.support.backends import OnStandIn, UnderJax
from tests.support.paths import ROOT
from tests.support.standin import StandIn, edited_sources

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
@pytest.mark.slow_except("mask-off-by-one")
def test_portable_path(fault, monkeypatch):
    assert not check(CASE, UnderJax("xla"))
    visible = Grid.visible
    monkeypatch.setattr(Grid, "visible", lambda grid, *where: fault(visible(grid, *where), *where))
    assert set(check(CASE, UnderJax("xla"))) >= {"output", "residual", "d_query"}


# The header, its text, the faulty text, and a result that must show it.
FAULTS = {
    "mask-off-by-one": (
        "attention/params/band.h",
        "some.begin + high + 1)",
        "some.begin + high + 2)",
        "output",
    ),
    "dropped-forward-tile": (
        "attention/params/forward.h",
        "blocks.positions.end = ",
        "blocks.positions.begin += work.tile == schedule.tiles - 1, blocks.positions.end = ",
        "output",
    ),
    "dropped-backward-tile": (
        "base/schedule.h",
        "least(each, steps - first)}",
        "least(each, steps - first) - (steps == 4)}",
        "d_key",
    ),
}
# A GPU shows these only now and then.
RACES = {
    "no-barrier-between-stages": ("tile/staged.h", "ptx::sync_block();", "", "output"),
    "no-barrier-before-dq-sums": (
        "attention/warp/dq_accumulator.h",
        "ptx::sync_block();",
        "",
        "d_query",
    ),
}


def plant(fault, folder):
    *edit, noticed_in = fault
    return edited_sources(folder, *edit), noticed_in


@pytest.mark.parametrize("name", FAULTS | RACES)
@pytest.mark.slow_except("no-barrier-between-stages")
def test_standin(name, tmp_path):
    sources, noticed_in = plant((FAULTS | RACES)[name], tmp_path)
    backend = OnStandIn(StandIn(sources), "warp")
    assert noticed_in in check(Case(384, 384, 16, is_causal=True, heads=(1, 1), batch=()), backend)


PRODUCT_FAULTS = {
    "scale-of-the-block-before": ("gemm/params/weight_format.h", "+ phase) /", "+ phase / 2) /", "y"),
    "no-barrier-before-the-epilogue": (
        "gemm/warp/quantized.h",
        "place = x; });\n    ptx::sync_block();",
        "place = x; });",
        "y",
    ),
}


@pytest.mark.parametrize("name", PRODUCT_FAULTS)
@pytest.mark.slow_except("scale-of-the-block-before")
def test_product_on_the_standin(name, tmp_path):
    sources, noticed_in = plant(PRODUCT_FAULTS[name], tmp_path)
    backend = products.OnStandIn(StandIn(sources), "warp")
    assert noticed_in in products.violations(backend, *products.Product(9, 100, 37, "flat8").operands())


WITH_OTHER_KERNELS = """
import sys
from jax_fmha import _extension
from jax_fmha._core import runtime
from tests.attention.test_planted_faults import CASE, UnderJax, check
_extension.set_compiler_paths(_extension.CompilerPaths(runtime.nvrtc_library(), *sys.argv[1:]))
for implementation in ("cuda:sm90", "cuda:warp"):
    print(*check(CASE, UnderJax(implementation)))
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAULTS)
def test_kernels(name, tmp_path):
    sources, noticed_in = plant(FAULTS[name], tmp_path)
    command = [sys.executable, "-c", WITH_OTHER_KERNELS, sources, tmp_path / "cache"]
    found = subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).splitlines()
    assert [noticed_in in line.split() for line in found] == [True, True]
