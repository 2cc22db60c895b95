import collections
import os
import shutil
import sys

# Test processes share one GPU, and autotuning would cost more than the tiny programs here take.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Each core already has a test process.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")  # NVRTC's own cache would skip ptxas, whose report we read.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # XLA's GPU compiler then loads without CUDA's libraries.
    os.environ["XLA_FLAGS"] += (
        " --xla_backend_optimization_level=0"  # LLVM takes longer than the programs run.
    )

import jax
import pytest

from tests.support.backends import FORCED, OnStandIn, UnderJax, chosen_implementation
from tests.support.standin import StandIn

jax.config.update("jax_num_cpu_devices", 4)


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="also run the cases that `sampled` leaves out")


def pytest_configure(config):
    # XLA's older CPU emitters compile much faster. The flag is in jax 0.10, the last for Python 3.11.
    if sys.version_info < (3, 12) and not config.getoption("thorough"):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


def pytest_collection_modifyitems(config, items):
    counts = collections.Counter()
    for item in items:
        marker, on_standin = item.get_closest_marker("sampled"), "standin" in item.name
        if not marker or config.getoption("thorough") or item.get_closest_marker("gpu"):
            continue
        if on_standin or not marker.kwargs.get("standin_only"):
            # Steps of the golden ratio fall in with no period that a list of cases has.
            if counts[item.function, on_standin] * 0.618034 % 1 >= marker.args[0]:
                item.add_marker(pytest.mark.skip(reason="runs with --thorough"))
            counts[item.function, on_standin] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture(scope="session")
def standin(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return StandIn((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "standin")


ON_GPU = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", *(f"cuda:{x}" for x in FORCED))]


# Values for `attention`'s argument. For the second fixture, the arrays must be on CPU devices.
implementation = pytest.fixture(
    chosen_implementation, name="implementation", params=["xla", "standin", *ON_GPU[:2]]
)
cpu_implementation = pytest.fixture(
    chosen_implementation, name="cpu_implementation", params=["xla", "standin"]
)


@pytest.fixture(params=["xla", "standin", *ON_GPU])
def backend(request):
    if request.param == "standin":
        return OnStandIn(request.getfixturevalue("standin"))
    return UnderJax(request.param)
