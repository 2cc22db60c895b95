import pytest

from tests.support import marks
from tests.support.backends import OnStandIn, UnderJax


@pytest.fixture(params=["xla", "standin"])
def on_cpu(request):
    """As `backend`, for the two that need no GPU."""
    return (
        UnderJax("xla") if request.param == "xla" else OnStandIn(request.getfixturevalue("standin"), "warp")
    )


@pytest.fixture(params=marks.on_gpu("cuda:sm90", "cuda:warp"))
def family(request):
    """As `backend`, for each family of kernels on a GPU."""
    return UnderJax(request.param)
