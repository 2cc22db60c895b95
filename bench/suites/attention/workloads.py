"""Attention as models use it, each beside what it should be compared with.

A step takes the attention function as an argument, so that the same step on `formula` is its reference.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

import jax_fmha
from bench.harness.results import OURS
from bench.suites.attention.cases import Case

LAYERS = 6

Attend = Callable[..., Any]
Shape = tuple[int, ...]


def formula(query: Array, key: Array, value: Array, *biases: Array, is_causal: bool) -> Array:
    """Dense attention, a head at a time so that the scores fit."""
    length, heads, head_dim = query.shape[1:]

    @jax.checkpoint
    def attend(head: Array) -> Array:
        key_head = head // (heads // key.shape[2])
        scores = jnp.einsum("bth,bsh->bts", query[:, :, head], key[:, :, key_head]) * head_dim**-0.5
        scores += sum(bias[:, head % bias.shape[1]] for bias in biases)
        if is_causal:
            scores = jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)
        return jax.nn.softmax(scores) @ value[:, :, key_head]

    return jnp.moveaxis(jax.lax.map(attend, jnp.arange(heads)), 0, 2)


class Contender(NamedTuple):
    step: Callable[..., Sequence[Array]]  # Of the attention function and the operands.
    shapes: tuple[Shape, ...]  # Of the operands.
    attend: Attend
    formula: Attend = formula


class Workload(NamedTuple):
    case: Case
    contenders: Callable[[Case], dict[str, Contender]]

    @property
    def name(self) -> str:
        return self.case.name


def _shapes(case: Case) -> tuple[Shape, ...]:
    """Of the output's cotangent, the query, the key, the value and any bias."""
    heads = case.query_heads, case.query_heads, case.key_heads, case.key_heads
    bias = [(1, case.query_heads, case.length, case.length)] if case.bias else []
    return *((case.batch, case.length, n, case.head_dim) for n in heads), *bias


def _train(attend: Attend, d_output: Array, *operands: Array) -> Sequence[Array]:
    output, pull_back = jax.vjp(attend, *operands)
    return output, *pull_back(d_output)


def _training(case: Case) -> Contender:
    return Contender(_train, _shapes(case), jax_fmha.attention)


def _fused_qkv(case: Case) -> dict[str, Contender]:
    def sliced(qkv: Array, is_causal: bool) -> Array:
        starts = case.query_heads, case.query_heads + case.key_heads
        return formula(*jnp.split(qkv, starts, axis=2), is_causal=is_causal)

    qkv = case.batch, case.length, case.query_heads + 2 * case.key_heads, case.head_dim
    fused = functools.partial(jax_fmha.qkv_attention, key_heads=case.key_heads)
    return {OURS: Contender(_train, (_shapes(case)[0], qkv), fused, sliced), "separate": _training(case)}


def _and_xla(ours: Contender) -> dict[str, Contender]:
    xla = functools.partial(jax.nn.dot_product_attention, implementation="xla")
    return {OURS: ours, "xla": ours._replace(attend=xla)}


def _beside_xla(case: Case) -> dict[str, Contender]:
    return _and_xla(_training(case))


def _heads_first(case: Case) -> dict[str, Contender]:
    def swapped(*operands: Array, is_causal: bool) -> Array:
        return formula(*(x.swapaxes(1, 2) for x in operands), is_causal=is_causal).swapaxes(1, 2)

    shapes = tuple((b, n, t, h) for b, t, n, h in _shapes(case))
    attend = functools.partial(jax_fmha.attention, layout="BNTH")
    return {OURS: Contender(_train, shapes, attend, swapped), "BTNH": _training(case)}


def _train_layers(attend: Attend, d_output: Array, *operands: Array, scan: bool) -> Sequence[Array]:
    """Residual layers that hold little but attention, and keep only what our policy saves."""

    def model(x: Array, key: Array, value: Array) -> Array:
        layer = jax.checkpoint(lambda x: x + attend(x, key, value), policy=jax_fmha.checkpoint_policy)
        if scan:
            return jax.lax.scan(lambda x, _: (layer(x), None), x, length=LAYERS)[0]
        for _ in range(LAYERS):
            x = layer(x)
        return x

    return _train(model, d_output, *operands)


def _scanned(case: Case) -> dict[str, Contender]:
    """Outside a loop, XLA has no reason to clone the forward call."""
    return {
        name: _training(case)._replace(step=functools.partial(_train_layers, scan=name == OURS))
        for name in (OURS, "unrolled")
    }


def _two_biases(case: Case, trains_both: bool = False) -> dict[str, Contender]:
    """AlphaFold's: one for each pair, which the batch shares, and one that masks each example's keys."""

    def attend(query: Array, key: Array, value: Array, *biases: Array, is_causal: bool) -> Array:
        return jax_fmha.attention(query, key, value, biases, is_causal=is_causal)

    def train_first(attend: Attend, *operands: Array) -> Sequence[Array]:
        return _train(lambda *trained: attend(*trained, operands[-1]), *operands[:-1])

    shapes = *_shapes(case), (case.batch, 1, 1, case.length)
    ours = Contender(_train if trains_both else train_first, shapes, attend)
    return {OURS: ours, "one-bias": _training(case)}


def _jvp(case: Case) -> dict[str, Contender]:
    def jvp(attend: Attend, *operands: Array) -> Sequence[Array]:
        return jax.jvp(attend, operands[:3], operands[3:])

    shapes = _shapes(case)[1:]
    forward = Contender(lambda attend, *operands: [attend(*operands)], shapes, jax_fmha.attention)
    return _and_xla(Contender(jvp, shapes * 2, jax_fmha.attention)) | {"forward": forward}


def _max_score(case: Case) -> dict[str, Contender]:
    def train(attend: Attend, d_output: Array, *operands: Array) -> Sequence[Array]:
        output, pull_back, max_score = jax.vjp(attend, *operands, has_aux=True)
        return output, *pull_back(d_output), max_score

    def with_max(query: Array, key: Array, value: Array, is_causal: bool) -> tuple[Array, Array]:
        def largest(head: Array) -> Array:
            scores = query[:, :, head] @ key[:, :, head * case.key_heads // case.query_heads].mT
            visible = jnp.tri(case.length, dtype=bool) | (not is_causal)
            return jnp.where(visible, scores, -jnp.inf).max((1, 2)) * case.head_dim**-0.5

        max_score = jax.lax.map(largest, jnp.arange(case.query_heads)).T
        return formula(query, key, value, is_causal=is_causal), max_score

    attend = functools.partial(jax_fmha.attention, return_max_score=True)
    return {OURS: Contender(train, _shapes(case), attend, with_max), "plain": _training(case)}


# A case's sizes are B, T, N, K and H.
WORKLOADS = [
    Workload(Case(2, 8192, 8, 8, 128, causal=True, label="scan"), _scanned),
    Workload(Case(16, 1024, 16, 16, 128, causal=True, label="QKV"), _fused_qkv),
    Workload(Case(1, 8192, 8, 4, 512, causal=True, label="wide"), _beside_xla),
    Workload(Case(16, 1024, 16, 16, 128, causal=True, label="BNTH"), _heads_first),
    Workload(Case(32, 1024, 16, 16, 64, causal=False, label="jvp"), _jvp),
    Workload(Case(384, 384, 4, 4, 32, causal=False, label="two-biases", bias=True), _two_biases),
    Workload(
        Case(384, 384, 4, 4, 32, causal=False, label="two-trained-biases", bias=True),
        functools.partial(_two_biases, trains_both=True),
    ),
    Workload(Case(8192, 49, 3, 3, 32, causal=False, label="Swin", bias=True), _beside_xla),
    Workload(Case(4, 4096, 16, 16, 128, causal=False, label="max-score"), _max_score),
    Workload(Case(4096, 16, 12, 12, 64, causal=False, label="short"), _beside_xla),
]
