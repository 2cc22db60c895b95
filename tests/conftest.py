import os
import shutil

from tests.support.paths import CACHE

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test processes share one GPU.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Each core already has a test process.
os.environ.setdefault("CUDA_CACHE_DISABLE", "1")  # NVRTC's own cache would skip ptxas, whose report we read.
os.environ.setdefault("JAX_FMHA_CACHE_DIR", str(CACHE / "kernels"))
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # XLA's GPU compiler then loads without CUDA's libraries.

import jax
import pytest

from tests.support import marks
from tests.support.backends import FORCED, OnStandIn, UnderJax, chosen_implementation
from tests.support.standin import StandIn

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(CACHE / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    collected = yield
    if isinstance(collected, list) and collected:
        marks.apply_to_cases(collected)
    return collected


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture
def strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield


@pytest.fixture
def float32_matmuls():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="session")
def standin():
    return StandIn()


# Values for `attention`'s argument. For the second fixture, the arrays must be on CPU devices.
implementation = pytest.fixture(
    chosen_implementation,
    name="implementation",
    params=["xla", "standin", *marks.on_gpu("cuda", "cuda:warp")],
)
cpu_implementation = pytest.fixture(
    chosen_implementation, name="cpu_implementation", params=["xla", "standin"]
)


@pytest.fixture(params=marks.backends(FORCED))
def backend(request):
    place, _, atom = request.param.partition(":")
    if place == "standin":
        return OnStandIn(request.getfixturevalue("standin"), atom or "warp")
    return UnderJax(request.param)
