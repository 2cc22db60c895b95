"""Seeded problems for every operation, in groups that share their kernels.

A group fixes what a kernel is compiled for: dtypes, head dims, options, and the ranges of sizes within which
the planner chooses alike. Its problems differ in their sizes and values.
"""

import dataclasses
import functools
import math
import random
import zlib

import jax
import jax.numpy as jnp
import numpy as np

import jax_fmha
from tests.support import accuracy, backends, matrices, products
from tests.support.attention import combinations, paging
from tests.support.attention.case import Case

HALVES = "bfloat16", "float16"
FLOATS = *HALVES, "float32"

# What the tests themselves compute stays off the GPU, for which many processes take turns.
on_host = functools.partial(jax.default_device, "cpu")


@dataclasses.dataclass(frozen=True)
class Attention:
    case: Case
    both_passes: bool
    page_size: int | None = None

    def violations(self, backend):
        case, inputs, options = self.case, self.case.inputs(), {}
        if self.both_passes:
            results = backend.run(case, inputs)
        elif self.page_size:
            operands, paged_options = paging.paged(case, inputs, self.page_size)
            results = backend.forward(case, jax_fmha.paged_attention, *operands, **paged_options)
            options = paging.as_contiguous(case)
        else:
            results = backend.forward(case, jax_fmha.attention, *inputs[:3], **case.options())
        with on_host():
            return accuracy.violations(case, inputs, results, **options)


@functools.lru_cache(1)
def _weight(case):
    with on_host():
        weight = case.weight(np.random.default_rng(case.seed))
        return jax.device_get(weight), products.decoded(weight)


@dataclasses.dataclass(frozen=True)
class Quantized:
    """Both passes. A group shares one weight, because `quantize` is slow to compile."""

    case: products.Product

    def violations(self, backend):
        case, rng = self.case, np.random.default_rng([self.case.seed, self.case.tokens])
        weight, decoded = _weight(dataclasses.replace(case, tokens=0))
        x, d_y = (matrices.drawn(rng, (case.tokens, n), case.dtype) for n in decoded.shape)
        bias = case.bias and matrices.drawn(rng, (case.outputs,), case.bias)
        with backend.running() as calls:
            y, d_x = products.both_passes(backend.implementation, x, weight, bias, d_y)
        assert len(calls) == (0 if backend.implementation == "xla" else 2)
        found = {"y": products.violation(y, x, decoded, bias), "d_x": products.violation(d_x, d_y, decoded.T)}
        return {name: text for name, text in found.items() if text}


@dataclasses.dataclass(frozen=True)
class Gemm:
    sizes: tuple[int, int, int]  # M, N and K.
    batches: tuple[tuple[int, ...], tuple[int, ...]]
    dtype: str
    layout: tuple[bool, bool]
    tf32: bool
    c_axes: tuple[bool, bool] | None  # Whether `c` has rows and columns of its own.

    def violations(self, backend):
        rng, (rows, columns, depth) = np.random.default_rng(zlib.crc32(repr(self).encode())), self.sizes
        a = matrices.drawn(rng, (*self.batches[0], rows, depth), self.dtype)
        b = matrices.drawn(rng, (*self.batches[1], depth, columns), self.dtype)
        *operands, flips = matrices.stored(a, b, self.layout)
        out_dtype, alpha, beta, c = matrices.result_dtype(self.dtype), 1, 0, np.zeros(())
        if self.c_axes:
            alpha, beta = rng.choice([-3, -1, 2, 5], 2).tolist()
            c = (8 * matrices.drawn(rng, np.where(self.c_axes, (rows, columns), 1), self.dtype)).astype(
                out_dtype
            )
            operands.append(c)
        precision = "highest" if self.dtype == "float32" and not self.tf32 else None
        options = {"precision": precision, "implementation": backend.implementation}
        with jax.enable_x64(self.dtype == "float64"), backend.running() as calls:
            got = jax.jit(functools.partial(jax_fmha.gemm, alpha=alpha, beta=beta, **flips, **options))(
                *operands
            )
        assert len(calls) == (backend.implementation != "xla") and got.dtype == out_dtype
        matrices.assert_matches(got, a, b, lambda x: alpha * x + beta * c.astype(x.dtype), self.tf32)
        return {}


@functools.cache
def _aligned(sizes, alignment, most):
    """Those of the sizes whose greatest common divisor with `most` is `alignment`, if there are any."""
    return [size for size in sizes if math.gcd(size, most) == alignment] or sizes


def _lengths(rng, long):
    """Up to 256 rows, the backward pass fits its blocks to the length, in steps of 16."""
    if long:
        return range(257, rng.choice([330, 420, 540]))
    start = 16 * rng.randrange(4, 16)
    return range(start + 1, start + 17)


def _short_lengths(rng):
    """A short problem's warps go by powers of two."""
    most = rng.choice([1, 1, 4, 8, 16, 32, 64])
    return range(most // 2 + 1, most + 1)


def _kernel_options(rng, forced, share, leave_out=frozenset(), **fixed):
    """Draws a case with this share of the features. What it returns draws their values for new sizes."""
    features = {name for name in combinations.FEATURES if rng.random() < share} - leave_out
    head_dims = [dims for dims in combinations.HEAD_DIMS if forced != "sm90" or dims[0] % 8 == 0]
    head_dim, value_dim = rng.choice(head_dims)
    dtype = rng.choice(HALVES if forced == "sm90" else FLOATS)
    fixed |= {"head_dim": head_dim, "value_dim": value_dim, "dtype": dtype}
    if "bias" in features:
        fixed |= {"bias": rng.choice(combinations.AXES), "bias_dtype": rng.choice([None, *FLOATS])}
    if "mask" in features:
        fixed["mask"] = rng.choice(combinations.AXES)
    if "offset" in features:
        fixed["offset"] = rng.choice(["each", "each", -9, 37, 20])
    group, batch_rank = rng.choice([1, 1, 2, 4]), rng.choice([0, 1, 1, 1, 2])
    key_alignment = rng.choice([1, 2, 8])

    def draw(queries, keys, most_heads):
        if "bias" in features:  # The width of its loads is compiled in.
            keys = _aligned(keys, key_alignment, 8)
        batch = tuple(rng.randint(2, 3 if batch_rank == 1 else 2) for _ in range(batch_rank))
        key_heads = rng.randint(1, max(most_heads // group // math.prod(batch), 1))
        sizes = (rng.choice(queries), rng.choice(keys)), (batch, (key_heads * group, key_heads))
        return backends.adapted(combinations.of_sizes(rng, features, *sizes, **fixed), forced)

    return draw


def _attention(rng, index):
    forced = ("sm90", "sm90", backends.FORCED[index // 3 % len(backends.FORCED)])[index % 3]
    draw = _kernel_options(rng, forced, rng.choice([0.15, 0.4, 0.7]))
    long = rng.random() < 0.5
    queries, keys = _lengths(rng, long), _lengths(rng, long or rng.random() < 0.4)
    return forced, lambda: Attention(draw(queries, keys, 4 if long else 8), True)


def _functions(rng, index):
    forced = ("sm90", "warp")[index % 2]
    draw = _kernel_options(rng, forced, 0.15, mods=rng.randrange(1000))
    queries, keys = _lengths(rng, index % 4 == 0), _lengths(rng, index % 4 == 0)
    # The shapes of a function's arrays are compiled in, and these follow all sizes but the queries.
    first = draw(queries, keys, 2)

    def problem():
        case = draw(queries, (first.keys,), 2)
        return Attention(dataclasses.replace(case, batch=first.batch, heads=first.heads), True)

    return forced, problem


def _decoding(rng, index):
    forced = ("", backends.FORCED[index // 2 % len(backends.FORCED)])[index % 2]
    leave_out = {"reproducible", "residual_gradient", "offset"}
    draw = _kernel_options(rng, forced, 0.35, leave_out, offset=rng.choice(["each", "each", 280]))
    queries = _short_lengths(rng)
    return forced, lambda: Attention(draw(queries, range(300, 1500), 8), False)


def _paged(rng, index):
    forced = ("", backends.FORCED[index // 2 % len(backends.FORCED)])[index % 2]
    leave_out = {"reproducible", "residual_gradient", "offset", "segments"}
    draw = _kernel_options(rng, forced, 0.3, leave_out, is_causal=True, lengths=rng.choice(["k", "qk"]))
    queries = range(65, 200) if index % 3 == 2 else _short_lengths(rng)
    page_size = rng.choice([16, 16, 32, 48, 128, 256])
    keys = range(-(-256 // page_size) * page_size, 1100, page_size)
    return forced, lambda: Attention(draw(queries, keys, 8), False, page_size)


def _quantized(rng, index):
    forced = ("sm90", products.FORCED[index // 2 % len(products.FORCED)])[index % 2]
    format = products.FORMATS[index % len(products.FORMATS)]
    fixed = {
        "format": format,
        "block_size": rng.choice([16, 32, 64, 64, 128, 80, 4096 if "flat" in format else None]),
        "dtype": "float16" if forced in ("turing", "volta") else rng.choice(HALVES),
        "bias": rng.choice([None, *FLOATS]),
        "weight_dtype": rng.choice(FLOATS),
        "inputs": rng.randint(100, rng.choice([600, 3000])),
        "outputs": rng.randint(40, rng.choice([300, 1200])),
        "seed": rng.randrange(2**31),
    }
    tokens = rng.choice([range(1, 33), range(1, 33), range(33, 65), range(97, 129), range(260, 384)])
    return forced, lambda: Quantized(products.Product(rng.choice(tokens), **fixed))


def _gemm(rng, index):
    kernels = [(dtype, atom) for dtype, atoms in matrices.ATOMS.items() for atom in atoms]
    on_sm90 = [kernel for kernel in kernels if kernel[1] == "sm90"]
    dtype, forced = kernels[index] if index < len(kernels) else rng.choice(on_sm90)
    aligned = [16 // jnp.dtype(dtype).itemsize, 16]
    alignments = [rng.choice(aligned if forced == "sm90" else [1, 2, 4, 16, 16]) for _ in range(3)]
    most = 200 if dtype == "float64" else 500  # Its reference is slow.
    fixed = {
        "dtype": dtype,
        "layout": (rng.random() < 0.5, rng.random() < 0.5),
        "tf32": dtype == "float32" and forced != "fma",
        "c_axes": rng.choice([None, None, (True, True), (False, True), (True, False)]),
    }
    is_batched = rng.choice([(False, False), (False, False), (True, True), (True, False), (False, True)])

    def problem():
        sizes = tuple(rng.choice(_aligned(range(8, most), each, 16)) for each in alignments)
        batch = (rng.randint(2, 4),)
        return Gemm(sizes, tuple(batch * each for each in is_batched), **fixed)

    return forced, problem


# How to draw a group, the number of groups, and the problems in each. XLA compiles once for each problem, and
# takes longest over attention's gradients: so those groups are small, and come first.
OPERATIONS = {
    "functions": (_functions, 8, 10),
    "attention": (_attention, 30, 12),
    "decoding": (_decoding, 14, 24),
    "paged": (_paged, 12, 24),
    "quantized": (_quantized, 18, 20),
    "gemm": (_gemm, 36, 16),
}
SEEDS = [f"{name}-{index}" for name, (_, groups, _) in OPERATIONS.items() for index in range(groups)]


def group(seed):
    """The family or atom to force, or "", and the distinct problems for a seed such as "paged-3"."""
    name, index = seed.split("-")
    draw_group, _, count = OPERATIONS[name]
    forced, draw = draw_group(random.Random(seed), int(index))
    return forced, list(dict.fromkeys(draw() for _ in range(4 * count)))[:count]
