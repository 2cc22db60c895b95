"""Forward mode is held to the accuracy rule."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import _extension
from jax_fmha._core import runtime
from tests.support.attention import combinations, functions
from tests.support.attention.calls import as_called
from tests.support.attention.case import Case
from tests.support.attention.dense import dense_attention
from tests.support.backends import OnStandIn
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

QKV = "query", "key", "value"
EVERYTHING = *QKV, "bias", "alibi_slopes", "scale"
one = functools.partial(Case, batch=(1,))


def arguments(case, moving):
    """The arguments, and tangents for those of `moving` that are arrays. Both have NaN in the padding."""
    rng, given = np.random.default_rng([case.seed, 3]), dict(zip(QKV, case.inputs(), strict=False))
    given |= case.options()

    def tangent(x, size):
        return np.asarray(rng.normal(0, size, x.shape) + 0 * x.astype(np.float32)).astype(x.dtype)

    return given, {
        name: jax.tree.map(
            functools.partial(tangent, size=0.05 if name in EVERYTHING[4:] else 1), given[name]
        )
        for name in moving
        if isinstance(given.get(name), np.ndarray | tuple)
    }


def assert_accurate(case, backend, given, tangents, wide_softmax=False):
    def attend(moving):
        fixed = {"precision": case.precision, "implementation": backend.implementation}
        return as_called(case)(**functions.closed(given | moving | fixed), return_residual=True)

    with backend.running() as calls:
        found = jax.jit(lambda *xs: jax.jvp(attend, *zip(xs))[1])({x: given[x] for x in tangents}, tangents)
        found = dict(zip(("output", "residual"), map(np.asarray, found), strict=True))
    if backend.implementation != "xla" and (list(tangents) != ["value"] or case.qkv):
        assert calls.count(runtime.ATTENTION_TANGENT) == 1

    tf32 = case.dtype == "float32" and case.precision != "highest"
    formula = functools.partial(dense_attention, **given, tangents=tangents)
    unused = dict(zip(("d_output", "d_residual"), case.inputs()[3:], strict=True))
    with np.errstate(all="ignore"):
        exact = formula(**unused, dtype=np.float64)
        plain = formula(**unused, dtype=jnp.dtype(case.dtype), tf32=tf32, wide_softmax=wide_softmax)
    assert (found["output"].dtype, found["residual"].dtype) == (jnp.dtype(case.dtype), np.float32)
    for name, want in exact.items():
        rounding = float(jnp.finfo("float16" if tf32 else found[name].dtype).eps) / 2
        floor = (rounding + 32 * np.finfo(np.float32).eps) * np.abs(want).max()
        error = np.abs(found[name].astype(np.float64) - want).max()
        assert error <= 2 * np.abs(plain[name] - want).max() + floor, name


def check(case, backend, moving=EVERYTHING):
    case, backend = backend.fit(case)
    assert_accurate(case, backend, *arguments(case, moving))


CASES = {
    "plain": one(70, 300, 32, heads=(2, 1)),
    "options": Case(
        70, 136, 16, "float16", True, (2, 1), bias="nts", more_biases=(("bs", "float32"),), mask="bts",
        lengths="qk", offset="each", softcap=2.5, alibi=True, sinks=True, dropout=0.25, traced_scale=True,
    ),
    "stored": Case(150, 150, 32, heads=(4, 2), qkv=True, layout="BNTH", lengths="qk", window=(70, 9)),
    "functions": one(70, 140, 32, mods="every-index"),
    "slices": one(40, 70, 300, value_dim=200, is_causal=True, heads=(1, 1)),
    "odd": one(33, 203, 21, "float32", value_dim=6),
    "h128": one(270, 300, 128, is_causal=True),
    "h192": one(130, 200, 192, "float16", value_dim=128, segments="packed"),
    "h96": one(130, 333, 96, bias="nts"),
    "many_tiles": Case(640, 640, 64, is_causal=True, batch=(4,), heads=(16, 4), lengths="k"),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.standin_atoms_for("plain", "options", "slices", "odd")
@pytest.mark.exhaustive_for(
    "xla and h128",
    "xla and h192",
    "xla and h96",
    "many_tiles and xla",
    *(f"standin and {x}" for x in list(CASES)[2:]),
)
@pytest.mark.slow
def test_tangent(name, backend):
    check(CASES[name], backend)


@pytest.mark.parametrize("moving", ["query", "key", "value", "bias", "key+value", "scale+alibi_slopes"])
@pytest.mark.standin_atoms_for("query")
@pytest.mark.exhaustive_for("xla", "standin")
@pytest.mark.slow
def test_some_tangents(moving, backend):
    check(one(70, 136, 32, bias="ts", alibi=True, traced_scale=True), backend, moving.split("+"))


@pytest.mark.parametrize("case", list(combinations.drawn(21, 24)), ids=str)
@pytest.mark.exhaustive_for("xla", "standin")
@pytest.mark.standin_atoms_for()
@pytest.mark.slow
def test_combination(case, backend):
    rng = random.Random(case.seed)
    check(case, backend, [rng.choice(QKV[:2]), *(name for name in EVERYTHING if rng.random() < 0.8)])


@pytest.mark.parametrize("heavy", [0, 250, 511])
@pytest.mark.exhaustive_for("xla", "standin and 250", "standin and 511")
@pytest.mark.standin_atoms_for("0")
@pytest.mark.slow
def test_common_term_wherever_the_weight_lies(heavy, backend):
    """The tangent of the scores is large, and far from its mean in blocks that have little weight."""
    case, backend = backend.fit(one(70, 512, 32, heads=(2, 1)))
    given, tangents = arguments(case, QKV)
    keys = np.arange(512, dtype=np.float32)
    given["bias"], tangents["bias"] = -np.abs(keys - heavy) / 8, 1000 + keys
    assert_accurate(case, backend, given, tangents, wide_softmax=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("shifted", ["query", "bias"])
def test_misaligned_tangent(shifted, standin, monkeypatch):
    """It is the call's last operand, and all the others are aligned."""
    rows = _extension.operation(runtime.ATTENTION_TANGENT).operands
    monkeypatch.setattr(standin, "shifts", (0,) * sum(not row.announced_by for row in rows) + (2,))
    check(one(70, 136, 32, bias="ts"), OnStandIn(standin, "warp"), [shifted])


@pytest.mark.parametrize("split", [False, True], ids=["whole", "split"])
@pytest.mark.exhaustive_for("xla", "standin")
@pytest.mark.slow
def test_tangents_of_shared_operands(split, implementation, monkeypatch):
    """As in `jacfwd`. Split, the call has its form for several devices."""
    case = Case(70, 90, 32, "float16", heads=(4, 2), batch=(4,), bias="nts")
    given, tangents = arguments(dataclasses.replace(case, bias="bnts"), (*QKV, "bias"))
    primals = {name: given[name][0] for name in tangents}

    def tangent(implementation, moved):
        return jax.jvp(
            lambda x: jax_fmha.attention(**x, implementation=implementation), (primals,), (moved,)
        )[1]

    want = np.float64(jax.jit(jax.vmap(functools.partial(tangent, "xla")))(tangents))
    if split:
        programs.split_every_label(monkeypatch)
    got = np.float64(jax.jit(jax.vmap(functools.partial(tangent, implementation)))(tangents))
    assert np.linalg.norm(got - want) < 2e-3 * np.linalg.norm(want)
