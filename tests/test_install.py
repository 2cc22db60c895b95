"""The package runs when installed outside the checkout, by each route that users take."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.install

USE = """
import tempfile
import jax, jax.numpy as jnp
import jax_fmha
from jax_fmha import _extension, _runtime

x = jnp.ones((1, 8, 2, 64), jnp.bfloat16)
assert (jax.grad(lambda v: jax_fmha.attention(x, x, v).astype("float32").sum())(x) == 1).all()
(kernel,) = jax_fmha.explain(x, x, x, device="sm_90").forward
with tempfile.TemporaryDirectory() as cache:
    paths = _extension.CompilerPaths(_runtime.nvrtc_library(), _runtime.KERNEL_SOURCES, cache)
    assert _extension.Compiler(paths).compile(kernel.source, kernel.architecture).cubin
print(jax_fmha.__file__)
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", "nvidia-cuda-nvrtc"], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize("route", ["sdist", "wheel", "git"])
@pytest.mark.sampled(0.2)
def test_install(route, python, tmp_path):
    if route == "git":
        source = f"git+{ROOT.as_uri()}"
    else:
        subprocess.run([sys.executable, "-m", "build", f"--{route}", "--outdir", tmp_path, ROOT], check=True)
        (source,) = tmp_path.iterdir()
    subprocess.run([python, "-m", "pip", "uninstall", "-qy", "jax_fmha"], check=True)
    subprocess.run(
        [python, "-m", "pip", "install", "-q", "--no-cache-dir", "--no-compile", source], check=True
    )
    location = subprocess.check_output([python, "-c", USE], cwd=tmp_path, text=True)
    assert location.startswith(str(python.parents[1]))
