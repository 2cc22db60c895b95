"""Rows that are hidden throughout have no say in the rounding to int8."""

from unittest import mock

import jax
import numpy as np
import pytest

import jax_fmha
from jax_fmha._attention import api
from jax_fmha._attention.cuda import used_rows
from jax_fmha._attention.xla import blocks
from tests.support.attention import combinations, functions, int8
from tests.support.attention.int8 import hard_operands


def primitive_call(*operands, **options):
    """The arrays and the options that the forward pass gets."""
    with mock.patch.object(api, "_run") as run:
        jax_fmha.attention(*operands, **options)
    given, _, options, *_ = run.call_args.args
    return jax.jit(lambda given: api._with_batch_dims(given, options))(given), options


@pytest.mark.slow
@pytest.mark.parametrize("case", list(combinations.drawn("used rows", 24, [(64, None)])), ids=str)
def test_a_row_that_some_pair_has_always_counts(case, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_BLOCK", max(case.queries, case.keys))
    arrays, options = primitive_call(*case.inputs()[:3], **functions.closed(case.options()))
    place = np.arange(case.queries, dtype=np.int32), np.arange(case.keys, dtype=np.int32)
    visible = jax.jit(lambda x: blocks.Grid(x, options).visible(*place))(arrays)
    visible = np.broadcast_to(visible, (*visible.shape[:-2], case.queries, case.keys))
    for name, counts in jax.jit(used_rows.counts, static_argnums=1)(arrays, options).items():
        needed = visible.any((-3, -1 if name == "used_queries" else -2))
        assert (np.diff(counts, prepend=0) >= needed).all(), name


def hiding(how, real):
    """Options that hide all but the first keys, from 200 queries."""
    ids = np.zeros(200, np.int32), np.where(real, 0, -1).astype(np.int32)
    return {
        "mask": {"mask": real},
        "bias": {"bias": np.where(real, 0, -1e9).astype(np.float32)},
        "segments": {"segment_ids": ids},
        "position": {"is_causal": True, "query_offset": int(real.sum()) - 200},
    }[how]


each_way_to_hide = pytest.mark.parametrize("how", ["mask", "bias", "segments", "position"])


@each_way_to_hide
def test_hidden_keys_do_not_count(how):
    real = np.arange(3000) < 300
    arrays, options = primitive_call(*hard_operands("plain", 200, 3000, 64), **hiding(how, real))
    assert (used_rows.counts(arrays, options)["used_keys"] == real.cumsum()).all()


@pytest.mark.parametrize(("queries", "rounds"), [(1, False), (8192, True)])
def test_only_a_call_that_may_round_counts_rows(queries, rounds):
    query, key = (jax.ShapeDtypeStruct((2, n, 4, 128), "bfloat16") for n in (queries, 8192))
    attend = jax.jit(lambda q, k, mask: jax_fmha.attention(q, k, k, mask=mask, precision="8bit"))
    traced = attend.trace(query, key, jax.ShapeDtypeStruct((2, 1, 1, 8192), bool))
    assert ("has_used_keys" in traced.lower(lowering_platforms=("cuda",)).as_text()) == rounds


@pytest.mark.gpu
@each_way_to_hide
@pytest.mark.parametrize("garbage", [0, 100, 3e4])
def test_hidden_keys_may_hold_anything(how, garbage):
    query, key, value = hard_operands("common-parts", 200, 3000, 128)
    real = np.arange(3000) < 300
    key[:, ~real] = garbage
    found, usual = (
        int8.on_hopper(query, key, value, **hiding(how, real), precision=x) for x in ("8bit", None)
    )
    assert 0.002 < int8.errors(found, usual).max() < int8.BOUND
