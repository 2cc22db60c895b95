import os

# Test processes share one GPU, and autotuning would cost more than the tiny programs here take.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Each core already has a test process.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")  # NVRTC's own cache would skip ptxas, whose report we read.

import jax
import pytest

from tests.support.backends import FORCED, OnStandIn, UnderJax
from tests.support.standin import StandIn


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


@pytest.fixture(params=["xla", "standin", *ON_GPU])
def backend(request):
    if request.param == "standin":
        return OnStandIn(request.getfixturevalue("standin"))
    return UnderJax(request.param)
