"""Head dims from 264 to 576, whose backward pass stores the scores of a chunk of keys at a time."""

import numpy as np
import pytest

from tests.support.accuracy import check
from tests.support.attention.case import Case
from tests.support.backends import UnderJax

pytestmark = pytest.mark.gpu

SM90 = UnderJax("cuda:sm90")
DIMS = [
    (264, 264),
    (320, 320),
    (384, 384),
    (448, 440),
    (512, 512),
    (576, 576),
    (576, 512),
    (24, 520),
    (520, 8),
]
# With four heads or more, a chunk is at its shortest.
CHUNKED = {"heads": (4, 4), "batch": (8,), "value_dim": 64}


@pytest.mark.parametrize(("head_dim", "value_dim"), DIMS)
def test_head_dims(head_dim, value_dim):
    dtype = "float16" if head_dim % 128 else "bfloat16"
    assert not check(Case(300, 270, head_dim, dtype, head_dim % 16 == 0, (4, 2), value_dim=value_dim), SM90)


@pytest.mark.parametrize(
    "case",
    [
        Case(140, 2200, 264, **CHUNKED),
        Case(260, 2200, 264, is_causal=True, offset="each", lengths="qk", window=(700, 0), **CHUNKED),
        Case(260, 2200, 264, segments="shuffled", reproducible=True, **CHUNKED),
        Case(2500, 200, 512, heads=(2, 1), batch=()),
        Case(200, 330, 512, bias="bnts", mask="bts", softcap=5.0, alibi=True, sinks=True, dropout=0.2),
        Case(200, 330, 320, mods="every-index", traced_scale=True, residual_gradient=True),
        Case(270, 270, 512, is_causal=True, heads=(4, 2), qkv=True, layout="BNTH", lengths="qk"),
    ],
    ids=str,
)
def test_chunks_splits_and_options(case):
    assert not check(case, SM90)


def test_large_scores_keep_their_weights():
    case = Case(200, 200, 512, "float16", heads=(1, 1), batch=())
    _, key, value, d_output, d_residual = case.inputs()
    key = (key.astype(np.float32) * 1000).astype(key.dtype)
    results = SM90.run(case, [key, key, value, d_output, d_residual])
    np.testing.assert_array_equal(results["output"], value)
    np.testing.assert_array_equal(results["d_value"], d_output)
