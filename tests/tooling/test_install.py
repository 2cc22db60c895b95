"""The package runs the README's code when installed outside the checkout, by each route that users take."""

import os
import subprocess
import sys

import pytest

from tests.support.pages import README
from tests.support.paths import ROOT

pytestmark = pytest.mark.install

PROGRAM = ROOT / "tests/support/machine/installed_program.py"
PYTHON = os.environ.get("JAX_FMHA_TEST_PYTHON") or sys.executable
JAX = os.environ.get("JAX_FMHA_TEST_JAX")  # By default, the newest that this Python gets.
PINS = [f"jax=={JAX}", f"jaxlib=={JAX}"] if JAX else []


def run(python, *arguments, folder):
    """Without PYTHONPATH, which could lead back into the checkout."""
    environment = {name: x for name, x in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output([python, "-P", *arguments], cwd=folder, env=environment, text=True)


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    subprocess.run([PYTHON, "-m", "venv", folder], check=True)
    run(folder / "bin/python", "-m", "pip", "install", "-q", "nvidia-cuda-nvrtc", folder=folder)
    return folder / "bin/python"


def make_source(route, python, folder):
    if route == "git":
        return f"git+{ROOT.as_uri()}"
    if route == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, folder=folder)
    else:
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", ROOT, folder=folder)
    (source,) = folder.iterdir()
    return source


@pytest.mark.parametrize("route", ["sdist", "wheel", "git"])
def test_install(route, python, tmp_path):
    source = make_source(route, python, tmp_path)
    run(python, "-m", "pip", "uninstall", "-qy", "jax_fmha", folder=tmp_path)
    run(
        python, "-m", "pip", "install", "-q", "--no-cache-dir", "--no-compile", source, *PINS, folder=tmp_path
    )
    assert run(python, PROGRAM, folder=tmp_path).startswith(str(python.parents[1]))

    code, shown = (
        "".join(x.text for x in README.blocks if x.language == kind) for kind in ("python", "text")
    )
    assert run(python, "-c", code, folder=tmp_path) == shown
