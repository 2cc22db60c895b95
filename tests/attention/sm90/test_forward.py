"""The sm90 forward kernel's tile sizes, and the order of its loads from tile to tile."""

import pytest

from tests.support import plans
from tests.support.accuracy import check
from tests.support.attention.case import Case
from tests.support.backends import UnderJax


@pytest.mark.parametrize(("queries", "consumers"), [(197, 4), (257, 3), (384, 3), (729, 4), (4100, 4)])
def test_three_consumers_only_where_they_save_much_padding(queries, consumers):
    (kernel,) = plans.forward_kernels(plans.problem(head_dim=64, queries=queries))
    assert kernel.threads == 128 * (consumers + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(380, 60, heads=(30, 6), batch=(5,)),
        Case(500, 130, bias="nts", heads=(30, 6), batch=(5,)),
        Case(260, 260, 128, is_causal=True, segments="packed", heads=(30, 6), batch=(5,)),
        Case(260, 60, 192, heads=(30, 6), batch=(5,)),
    ],
    ids=str,
)
def test_each_thread_block_takes_several_short_tiles(case):
    """Q and K then run a tile or two ahead of V."""
    assert not check(case, UnderJax("cuda:sm90"))
