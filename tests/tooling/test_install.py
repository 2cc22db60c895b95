"""The package runs when installed outside the checkout, by each route that users take."""

import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.install

PROGRAM = ROOT / "tests/support/machine/installed_program.py"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "-q", "nvidia-cuda-nvrtc"], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize("route", ["sdist", "wheel", "git"])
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
    location = subprocess.check_output([python, "-P", PROGRAM], cwd=tmp_path, text=True)
    assert location.startswith(str(python.parents[1]))
