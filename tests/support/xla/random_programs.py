"""Seeded programs that wrap each operation in slices, updates, loops, branches and transformations.

A program is a tree of steps, each of which changes a state: `x`, a `stack` of arrays like it, a `flat`
buffer, and the `outputs` of the last scan. It runs on our operations, or on plain formulas in float32.
"""

import dataclasses
import functools
import math
import random
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_fmha

LAYERS, HEADS, HEAD_DIM, WIDTH, PAGE_SIZE = 3, 4, 64, 128, 16
SPARE = 16  # Values at the end of `flat`, so that its slices can start anywhere.


class Context(NamedTuple):
    """What steps only read."""

    is_plain: bool  # Plain formulas stand in for our operations.
    blob: Any  # The bytes of float16 values, after one spare byte.
    weights: Any  # A stack of quantized weights.
    flag: Any
    index: Any  # The innermost loop's.
    scanned: Any  # The innermost scan's element of `stack`.


def _first(x, *shape):
    return x.reshape(-1)[: math.prod(shape)].reshape(shape)


def _plain_attention(query, key, value, bias=None, **options):
    wide = jax.tree.map(jnp.float32, (query, key, value, bias))
    return jax.nn.dot_product_attention(*wide, **options).astype(query.dtype)


def _attention(context, *operands, **options):
    if context.is_plain:
        return _plain_attention(*operands, **options)
    return jax_fmha.attention(*operands, **options)


# A narrow window keeps the outputs about as large as the values. At the usual scale, a loop of self-attention
# would magnify each rounding error hundreds of times.
LOCAL = {"is_causal": True, "local_window_size": (3, 0), "scale": 1 / 64}


def attention(context, x, y, z):
    return _attention(context, x, y, z, **LOCAL)


def with_bias(context, x, y, z):
    return _attention(context, x, y, y, _first(z, x.shape[1], x.shape[1]), **LOCAL)


def with_table(context, x, y, z):
    table = _first(z, HEADS, x.shape[1])
    if context.is_plain:
        return _plain_attention(x, y, y, table[:, None], **LOCAL)
    return _attention(context, x, y, y, score_mod=lambda s, b, h, p, j: s + table[h, j], **LOCAL)


def decoding(context, x, y, z):
    return x.at[:1, :4].set(_attention(context, x[:1, :4], y[1:], z[:1]))


def paged(context, x, y, z):
    pools, length = [a.reshape(-1, PAGE_SIZE, HEADS, HEAD_DIM) for a in (y, z)], 40
    query, table = x[:1, :1], np.int32([[5, 2, 7]])
    if context.is_plain:
        cache = (pool[table].reshape(1, -1, HEADS, HEAD_DIM)[:, :length] for pool in pools)
        return x.at[:1, :1].set(_plain_attention(query, *cache))
    return x.at[:1, :1].set(jax_fmha.paged_attention(query, *pools, table, np.int32([length])))


def gemm(context, x, y, z):
    a, b, c, alpha = x.reshape(-1, WIDTH), _first(y, WIDTH, WIDTH), z.reshape(-1, WIDTH), 1 / 32
    if context.is_plain:
        return (
            (alpha * jnp.float32(a) @ jnp.float32(b) + 0.75 * jnp.float32(c)).astype(x.dtype).reshape(x.shape)
        )
    return jax_fmha.gemm(a, b, c, alpha=alpha, beta=0.75).reshape(x.shape)


def quantized(context, x, y, z):
    weight = jax.tree.map(lambda stack: stack[context.index], context.weights)
    rows, bias = x.reshape(-1, WIDTH), _first(z, WIDTH)
    if context.is_plain:
        product = jnp.float32(rows) @ jax_fmha.dequantize(weight, jnp.float32)
        return (product + jnp.float32(bias)).astype(x.dtype).reshape(x.shape)
    return jax_fmha.quantized_matmul(rows, weight, bias).reshape(x.shape)


OPERATIONS = {f.__name__: f for f in (attention, with_bias, with_table, decoding, paged, gemm, quantized)}


@dataclasses.dataclass(frozen=True)
class Place:
    """Part of an array. It moves with the loop's index if `moves`; `shift` misaligns it in `flat`."""

    array: str
    layer: int
    moves: bool
    shift: int

    def _layer(self, context):
        return (
            (context.index, LAYERS - 1 - context.index, context.index)[self.layer]
            if self.moves
            else self.layer
        )

    def _start(self, state, context):
        return self._layer(context) * (state["x"].size + self.moves * self.shift) + self.shift * (
            self.layer == 0
        )

    def read(self, state, context):
        x = state["x"]
        if self.array in ("stack", "outputs"):
            return state[self.array][self._layer(context)]
        if self.array == "flat":
            return lax.dynamic_slice_in_dim(state["flat"], self._start(state, context), x.size).reshape(
                x.shape
            )
        if self.array == "blob":
            return context.blob[1:].view(x.dtype).reshape(x.shape)
        return {"x": x, "computed": 0.5 * x, "scanned": context.scanned}[self.array]

    def written(self, state, context, value):
        if self.array == "flat":
            value = lax.dynamic_update_slice_in_dim(
                state["flat"], value.ravel(), self._start(state, context), 0
            )
        elif self.array == "stack" and self.shift == 1:
            value = state["stack"].at[self._layer(context)].set(value)
        elif self.array == "stack":
            value = lax.dynamic_update_index_in_dim(state["stack"], value, self._layer(context), 0)
        return state | {self.array: value}


@dataclasses.dataclass(frozen=True)
class Call:
    operation: str
    operands: tuple[Place, ...]
    result: Place
    is_added: bool  # To `x` as well, as in a residual block.

    def __call__(self, state, context):
        value = OPERATIONS[self.operation](context, *(x.read(state, context) for x in self.operands))
        state = self.result.written(state, context, value)
        return state | {"x": 0.5 * (state["x"] + value)} if self.is_added else state


def _run(steps, state, context):
    return functools.reduce(lambda state, step: step(state, context), steps, state)


@dataclasses.dataclass(frozen=True)
class Block:
    kind: str
    steps: tuple

    def __call__(self, state, context):
        def body(state, steps=self.steps, **changes):
            return _run(steps, state, context._replace(**changes))

        def scan_step(state, element):
            state = body(state, index=element[0], scanned=element[1])
            return state, state["x"]

        match self.kind:
            case "scan":
                state, outputs = lax.scan(scan_step, state, (np.arange(LAYERS), state["stack"]))
                return state | {"outputs": outputs}
            case "fori_loop":
                return lax.fori_loop(0, LAYERS, lambda i, state: body(state, index=i), state)
            case "while_loop":  # Its traced bound makes it no scan.
                return lax.fori_loop(0, 2 + context.flag, lambda i, state: body(state, index=i), state)
            case "cond":
                return lax.cond(context.flag, body, functools.partial(body, steps=self.steps[1:]), state)
            case "checkpoint":
                return jax.checkpoint(body)(state)
            case "checkpoint_policy":
                return jax.checkpoint(body, policy=jax_fmha.checkpoint_policy)(state)
            case "jit":
                return jax.jit(body)(state)


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    length: int
    steps: tuple
    is_differentiated: bool
    is_donated: bool
    is_exported: bool

    def arguments(self):
        """The state, which may be donated, the cotangent of the final state, and what steps only read."""
        rng, shape = np.random.default_rng(self.seed), (2, self.length, HEADS, HEAD_DIM)

        def normal(*shape):
            return rng.standard_normal(shape, np.float32).astype(np.float16)

        def state():
            flat = normal(LAYERS * math.prod(shape) + SPARE)
            stacks = {name: normal(LAYERS, *shape) for name in ("stack", "outputs")}
            return {"x": normal(*shape), "flat": flat} | stacks

        blob = np.concatenate([np.uint8([0]), normal(math.prod(shape)).view(np.uint8)])
        return (
            state(),
            state(),
            blob,
            _weights(("nf4", "dynamic8", "uint4")[self.seed % 3]),
            np.bool_(self.seed % 5),
        )

    def jitted(self, platform, is_plain=False, **options):
        def run(state, cotangent, blob, weights, flag):
            def forward(state):
                return _run(self.steps, state, Context(is_plain, blob, weights, flag, 1, state["stack"][0]))

            if not self.is_differentiated:
                return forward(state)
            final, pull_back = jax.vjp(forward, state)
            return final, pull_back(cotangent)

        if self.is_exported and not is_plain:
            export = jax.export.export(
                jax.jit(run), platforms=[platform], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
            )
            run = export(*self.arguments()).call
        return jax.jit(run, donate_argnums=[0] * self.is_donated, **options)


@functools.cache
def _weights(format):
    with jax.default_device("cpu"):
        values = np.random.default_rng(0).standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / 16
        return jax.device_get(jax_fmha.quantize(values, format))


def program(seed):
    """Seeds take the operations in turn, and a third of the calls are of another."""
    rng = random.Random(seed)
    is_differentiated, own = rng.random() < 0.4, list(OPERATIONS)[seed % len(OPERATIONS)]
    kinds = ["scan", "scan", "fori_loop", "fori_loop", "cond", "jit"]
    kinds += ["checkpoint", "checkpoint_policy"] if is_differentiated else ["while_loop"]

    def place(*arrays):
        return Place(
            rng.choice(arrays), rng.randrange(LAYERS), rng.random() < 0.5, rng.choice([0, 0, 1, 2, 4])
        )

    def step(depth):
        if depth and rng.random() < 0.6:
            return Block(rng.choice(kinds), steps(depth - 1))
        result = place("x", "stack", "stack", "flat")
        # Writing where one has read is what tempts XLA.
        others = "x", "x", "computed", "scanned", "stack", "stack", "outputs", "flat", "blob"
        operands = tuple(result if rng.random() < 0.4 else place(*others) for _ in range(3))
        return Call(
            own if rng.random() < 2 / 3 else rng.choice(list(OPERATIONS)),
            operands,
            result,
            rng.random() < 0.3,
        )

    def steps(depth):
        return tuple(step(depth) for _ in range(rng.choice([1, 1, 2])))

    return Program(
        seed, rng.choice([128, 128, 384]), steps(2), is_differentiated, rng.random() < 0.6, rng.random() < 0.2
    )
