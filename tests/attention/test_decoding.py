"""Short queries, whose heads are packed into one tile and whose keys are split, on every back end."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_fmha
from jax_fmha._core.custom_call import CustomCall
from tests.support.accuracy import check, violations
from tests.support.attention.case import Case
from tests.support.backends import OnStandIn, UnderJax

pytestmark = pytest.mark.usefixtures("strict_promotion")

cached = functools.partial(Case, head_dim=16, heads=(8, 2), batch=(3,), lengths="k", offset="each")


def decoded(case, backend, alter=lambda inputs: None, **options):
    """The rule's violations by the forward pass."""
    case, backend = backend.fit(case)
    inputs, options = case.inputs(), case.options() | options
    alter(inputs)
    return violations(
        case, inputs, backend.forward(case, jax_fmha.attention, *inputs[:3], **options), **options
    )


def kernels(case, device="sm_90", **options):
    operands = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in case.inputs()[:3])
    return jax_fmha.explain(*operands, **case.options(), **options, device=device).forward


SPLIT = [
    cached(1, 700, is_causal=True, window=(300, 0), softcap=2.5, sinks=True, alibi=True),
    cached(5, 900, heads=(6, 2), lengths="qk", is_causal=True, sinks=True, bias="nts", value_dim=7),
    Case(1, 2100, 128, heads=(4, 1), batch=()),
    cached(3, 800, heads=(7, 1), mask="bnts", alibi=True, head_dim=21),
    cached(9, 600, heads=(4, 2), dropout=0.25, segments="shuffled"),
    cached(40, 700, heads=(6, 1), batch=(2,), is_causal=True),
    cached(1, 300, heads=(2, 1), batch=(5, 9)),
    cached(2, 400, head_dim=300, heads=(2, 1), batch=(1,)),
    cached(64, 520, heads=(2, 2), head_dim=72, batch=(2,), mask="bs", bias="bs"),
    cached(1, 600, heads=(136, 1), head_dim=8, batch=(1,)),
]


@pytest.mark.parametrize("case", SPLIT, ids=str)
# One query and several, with GQA packed into a tile.
@pytest.mark.slow_except("1x700x16", "5x900x16")
def test_split_keys(case, backend):
    assert kernels(case)[-1].name == "attention_split_kv_reduce"
    assert not decoded(case, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("batch", "queries", "keys"), [(1, 1, 32768), (32, 1, 1024), (4, 8, 4096), (300, 2, 130), (600, 1, 64)]
)
def test_a_models_sizes(batch, queries, keys, dtype):
    case = cached(queries, keys, head_dim=128, dtype=dtype, heads=(8, 2), batch=(batch,), precision="default")
    assert not decoded(case, UnderJax("cuda"))


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("lengths", [(1, 1), (1, 300), (5, 2), (64, 64)], ids=str)
def test_sm90_still_takes_short_queries_when_forced(lengths, head_dim):
    assert not check(Case(*lengths, head_dim, heads=(6, 2)), UnderJax("cuda:sm90"))


PADDED = cached(1, 1000, heads=(4, 1), batch=(4,), lengths="", offset=0, dtype="float16")


@pytest.fixture(params=["xla", "standin", pytest.param("cuda", marks=pytest.mark.gpu)])
def one_backend(request):
    if request.param == "standin":
        return OnStandIn(request.getfixturevalue("standin"), "ampere")
    return UnderJax(request.param)


def test_left_padding(one_backend):
    """One example has fewer visible blocks than splits, and one has none."""
    real = np.arange(1000) >= np.array([0, 450, 990, 1000])[:, None]
    ids = np.zeros((4, 1), np.int32), real.astype(np.int32) - 1
    assert not decoded(PADDED, one_backend, mask=real[:, None, None, :])
    assert not decoded(PADDED, one_backend, segment_ids=ids)


@pytest.mark.parametrize("heights", [(-300, 300), (300, -300), (-9000, -9000)], ids=str)
def test_splits_whose_scores_lie_far_apart(heights, one_backend):
    def tilt(inputs):
        inputs[0][..., 0] = 4
        inputs[1][..., 0] = np.linspace(*heights, 1000)[:, None]

    assert not decoded(PADDED, one_backend, tilt)


def test_split_is_equal_bit_for_bit_and_works_in_any_scratch(one_backend, monkeypatch):
    """An exported program keeps the scratch memory that it was given."""
    inputs = PADDED.inputs()
    first, again = (one_backend.forward(PADDED, jax_fmha.attention, *inputs[:3]) for _ in range(2))
    assert first["output"].tobytes() == again["output"].tobytes()
    monkeypatch.setattr(CustomCall, "scratch_bytes", lambda *_: 3000)
    assert not decoded(PADDED, one_backend)


def config(kernel, field):
    return int(re.search(rf"{field} = (\d+)", kernel.source + f"{field} = 1")[1])


@pytest.mark.parametrize("device", ["sm_50", "sm_70", "sm_75", "sm_86", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("queries", "heads", "packed", "warps"),
    [(1, (32, 8), 4, 1), (8, (32, 8), 4, 2), (1, (8, 8), 1, 1), (33, (12, 2), 3, 8), (1, (71, 1), 71, 8)],
)
def test_a_key_heads_queries_share_one_tile_on_every_gpu(queries, heads, packed, warps, device):
    forward = kernels(Case(queries, 1024, 128, heads=heads, batch=(1,)), device)[0]
    assert forward.name == "attention_forward_warp"
    assert (config(forward, "packed_gqa_heads"), config(forward, "warps")) == (packed, warps)


def test_keys_are_split_only_where_that_can_fill_the_gpu():
    def plan(batch, keys, **options):
        query, key = (jax.ShapeDtypeStruct((batch, *x, 128), "bfloat16") for x in ((1, 32), (keys, 8)))
        return jax_fmha.explain(query, key, key, **options, device="sm_90").forward

    assert len(plan(1, 32768)) == 2 and plan(1, 32768)[0].blocks == 2 * 132
    assert len(plan(31, 4096)) == 1 and len(plan(20, 4096)) == 2, (
        "only the first nearly fills a wave as it is"
    )
    assert len(plan(1, 100)) == len(plan(128, 512)) == len(plan(400, 4096)) == 1
    assert plan(100, 4096)[0].blocks >= 2 * 100 * 8, "a few whole caches would be left for a second wave"
    assert len(plan(1, 32768, local_window_size=(50, 0), query_offset=32767)) == 1
    # One of many examples may be far the longest.
    assert len(plan(128, 512, key_value_seq_lengths=jax.ShapeDtypeStruct((128,), "int32"))) == 2
