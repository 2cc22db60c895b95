"""An operand may start at any address, and a result that overlaps one is refused."""

import contextlib
import dataclasses
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fmha
from jax_fmha._core import slice_fusion
from tests.support import accuracy, backends, products
from tests.support.attention import paging
from tests.support.attention.case import Case
from tests.support.matrices import assert_matches, drawn, stored
from tests.support.random_problems import Attention, Gemm, Quantized
from tests.support.xla.buffers import needs_slices_in_place, slices_in_place

EVERY_ARRAY = {
    "bias": "nts",
    "mask": "bts",
    "lengths": "qk",
    "segments": "packed",
    "alibi": True,
    "sinks": True,
    "residual_gradient": True,
}
# Between them, they read every operand of every handler.
ON_STANDIN = {
    "every-array": ("ampere", Attention(Case(70, 72, 16, dropout=0.2, **EVERY_ARRAY), True)),
    "tables": ("turing", Attention(Case(20, 40, 20, "float16", mods="every-index"), True)),
    "float32": ("fma", Attention(Case(20, 34, 6, "float32", bias="ts"), True)),
    "paged": ("ampere", Attention(Case(2, 768, 32, heads=(4, 1), lengths="k", is_causal=True), False, 16)),
    "nf4": ("ampere", Quantized(products.Product(3, 200, 48, bias="float16"))),
    "dynamic8": ("turing", Quantized(products.Product(3, 72, 48, "dynamic8", bias="float32"))),
    "uint8": ("fma", Quantized(products.Product(3, 72, 48, "uint8"))),
    "input-order": ("ampere", Quantized(products.Product(3, 72, 48, "int4+zeros+order"))),
    **{
        f"gemm-{dtype}": (
            "ampere",
            Gemm((24, 48, 80), ((2,), ()), dtype, (False, False), False, (True, True)),
        )
        for dtype in ("bfloat16", "int8", "float64")
    },
}


@pytest.mark.parametrize("name", ON_STANDIN)
@pytest.mark.slow_except("every-array", "nf4", "gemm-int8")
def test_every_operand_at_an_odd_address(name, standin, monkeypatch):
    """The stand-in stops at a misaligned load, and at one that reaches past the array."""
    forced, problem = ON_STANDIN[name]
    monkeypatch.setattr(standin, "shifts", (1, 3, 7, 5))
    assert not problem.violations(backends.OnStandIn(standin, forced))


@pytest.mark.parametrize("shift", [2, 4, 8])
@pytest.mark.parametrize("operand", [0, 1, 2, 7], ids=["query", "key", "value", "bias"])
@pytest.mark.slow
def test_one_operand_that_is_aligned_only_for_its_values(operand, shift, standin, monkeypatch):
    monkeypatch.setattr(standin, "shifts", [shift * (i == operand) for i in range(13)])
    assert not Attention(Case(20, 40, 16, bias="ts"), False).violations(backends.OnStandIn(standin, "ampere"))


def test_column_scales_at_an_odd_address(standin, monkeypatch):
    rng = np.random.default_rng(0)
    a, b, rows, columns = *(drawn(rng, (32, 32), "int8") for _ in "ab"), *rng.random((2, 32), np.float32)
    monkeypatch.setattr(standin, "shifts", (0, 0, 0, 1))
    with standin.as_gpu():
        got = jax.jit(lambda *x: jax_fmha.gemm(a, b, alpha=x, implementation="cuda:ampere"))(rows, columns)
    assert_matches(got, a, b, lambda x: rows[:, None] * x * columns)


def test_bias_that_is_a_misaligned_slice(implementation):
    x, b = Case(256, 256, batch=(1,)).inputs()[0], drawn(np.random.default_rng(0), (1, 257), "bfloat16")
    attention = functools.partial(jax_fmha.attention, x, x, x, implementation=implementation)
    got, want = jax.jit(lambda b: attention(b[:, 1:]))(b), jax.jit(attention)(b[:, 1:])
    np.testing.assert_array_equal(np.asarray(got), np.asarray(want))


def in_slices(function, shifts, least):
    """Like `jax.jit`, but each array reaches the function as a view of bytes that starts at the next shift.
    XLA may pass any of them in place, and must pass at least so many."""

    def call(*arguments):
        leaves, tree = jax.tree.flatten(arguments)
        starts = [
            shift * (isinstance(x, np.ndarray) and x.dtype != bool)
            for x, shift in zip(leaves, itertools.cycle(shifts))
        ]
        blobs = [
            np.concatenate([np.zeros(start, np.uint8), np.ravel(x).view(np.uint8)]) if start else x
            for x, start in zip(leaves, starts, strict=True)
        ]

        def unpacked(*blobs):
            views = (
                blob[start:].view(x.dtype).reshape(x.shape) if start else blob
                for blob, x, start in zip(blobs, leaves, starts, strict=True)
            )
            return function(*tree.unflatten(views))

        with mock.patch.object(slice_fusion, "operands", lambda arrays, _: arrays):
            lowered = jax.jit(unpacked).lower(*blobs)
        compiled = lowered.compile({"xla_gpu_graph_min_graph_size": 1})
        assert slices_in_place(compiled.as_text()) >= least
        return compiled(*blobs)

    return call


def on_gpu(test):
    return pytest.mark.gpu(needs_slices_in_place(test))


# XLA passes a slice in place only if it is a multiple of 256 bytes.
MISALIGNED = Case(384, 384, 64, heads=(4, 4), is_causal=True)


@on_gpu
@pytest.mark.parametrize("shifts", [(1,), (2,), (4, 0, 8), (3, 6, 12, 15)], ids=str)
@pytest.mark.parametrize(
    ("forced", "changes"),
    [
        *((forced, {}) for forced in ("", *backends.FORCED[2:])),
        ("", {"head_dim": 128, "dropout": 0.1, **EVERY_ARRAY, "bias_dtype": "float32"}),
        ("", {"head_dim": 300, "mods": "every-index"}),
    ],
    ids=lambda x: x if isinstance(x, str) else "-".join(x),
)
def test_attention_on_misaligned_slices(forced, changes, shifts):
    case = backends.adapted(dataclasses.replace(MISALIGNED, **changes), forced)
    jit, inputs = functools.partial(in_slices, shifts=shifts, least=4), case.inputs()
    results = backends.both_passes(case, inputs, {}, f"cuda:{forced}".strip(":"), jit=jit)
    assert not accuracy.violations(case, inputs, results)


@on_gpu
@pytest.mark.parametrize("shift", [1, 2, 8])
@pytest.mark.parametrize("changes", [{}, {"bias_dtype": "float32"}, EVERY_ARRAY], ids="-".join)
def test_sm90_takes_misaligned_options(changes, shift):
    case = dataclasses.replace(MISALIGNED, **{"bias": "nts"} | changes)
    # The first five are the query, key, value and cotangents.
    jit, inputs = functools.partial(in_slices, shifts=[0] * 5 + [shift] * 99, least=2), case.inputs()
    assert not accuracy.violations(case, inputs, backends.both_passes(case, inputs, {}, "cuda:sm90", jit=jit))


@on_gpu
def test_forced_sm90_refuses_a_misaligned_query_with_the_remedy():
    attention = functools.partial(jax_fmha.attention, implementation="cuda:sm90")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"TMA cannot load from.*optimization_barrier"):
        in_slices(attention, (2, 0, 0), 1)(*MISALIGNED.inputs()[:3]).block_until_ready()


@on_gpu
@pytest.mark.parametrize("shift", [1, 2, 4])
def test_misaligned_pages(shift):
    case = Case(1, 1024, 128, heads=(8, 2), batch=(4,), lengths="k", is_causal=True)
    inputs = case.inputs()
    operands, options = paging.paged(case, inputs, 16)
    attention = functools.partial(jax_fmha.paged_attention, **options)
    output = np.asarray(in_slices(attention, (shift,), 3)(*operands))
    assert not accuracy.violations(case, inputs, {"output": output}, **paging.as_contiguous(case))


@on_gpu
@pytest.mark.parametrize("shifts", [(1,), (2,), (0, 0, 4, 0, 0), (0, 0, 0, 1, 1)], ids=str)
@pytest.mark.parametrize(("format", "tokens"), [("nf4", 4), ("dynamic8", 200), ("uint4", 40)])
def test_quantized_matmul_on_misaligned_slices(format, tokens, shifts):
    x, weight, bias, _ = jax.device_get(
        products.Product(tokens, 1024, 256, format, bias="float32").operands()
    )
    y = np.asarray(in_slices(jax_fmha.quantized_matmul, shifts, 1)(x, weight, bias))
    assert not products.violation(y, x, products.decoded(weight), bias)


@on_gpu
@pytest.mark.parametrize("shifts", [(1, 2), (4, 0), (0, 8)], ids=str)
@pytest.mark.parametrize("layout", [(False, False), (True, True)], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8", "float64"])
def test_gemm_on_misaligned_slices(dtype, layout, shifts):
    rng = np.random.default_rng(0)
    a, b = drawn(rng, (272, 400), dtype), drawn(rng, (400, 272), dtype)
    *operands, flips = stored(a, b, layout)
    with jax.enable_x64(dtype == "float64"):
        got = in_slices(functools.partial(jax_fmha.gemm, **flips), shifts, 1)(*operands)
    assert_matches(got, a, b, tf32=dtype == "float32")


@on_gpu
@pytest.mark.parametrize("unrolls", [False, True])
def test_slice_that_becomes_misaligned_within_a_loop(unrolls):
    """Only the execute stage sees such an address. With `unrolls`, it loads a kernel during a capture."""
    size = 136
    flat = drawn(np.random.default_rng(0), (size * 128 + 3,), "float16")

    def squared(flat, i):
        # No other test has these layouts and dtypes, so their kernels are not loaded yet.
        b = lax.dynamic_slice_in_dim(flat, i, size * 128).reshape(size, 128)
        return jax_fmha.gemm(b, b, transpose_a=unrolls, transpose_b=not unrolls, out_dtype=jnp.bfloat16)

    def loop(flat):
        return lax.scan(lambda i, _: (i + 1, squared(flat, i)), 0, length=4)[1]

    options = {
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_command_buffer_unroll_loops": unrolls,
        **(
            {"xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,WHILE"}
            if unrolls
            else {}
        ),
    }
    compiled = jax.jit(loop, compiler_options=options).lower(flat).compile()
    assert slices_in_place(compiled.as_text()) == 1
    for i, got in enumerate(compiled(flat)):
        b = flat[i : i + size * 128].reshape(size, 128)
        assert_matches(got, *((b.T, b) if unrolls else (b, b.T)))


@contextlib.contextmanager
def first_result_on(operand):
    """Meanwhile, XLA is told to give each call's first result the buffer of this operand."""
    lowering = functools.partial(jax.ffi.ffi_lowering, operand_output_aliases={operand: 0})
    with mock.patch.object(jax.ffi, "ffi_lowering", lowering):
        yield


SQUARE = np.ones((64, 64), np.float16)


@pytest.mark.parametrize("backend", ["standin", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("function", "operand"),
    [
        pytest.param(lambda x, **o: jax_fmha.attention(*[x[:, None]] * 3, **o), 2, id="attention"),
        pytest.param(lambda x, **o: jax_fmha.gemm(x, x, x, beta=1, **o), 5, id="gemm"),
        pytest.param(
            lambda x, **o: jax_fmha.quantized_matmul(x, jax_fmha.quantize(x, "int8"), **o), 0, id="quantized"
        ),
    ],
)
def test_result_on_an_operand_is_refused(function, operand, backend, request, capfd):
    running = request.getfixturevalue("standin").as_gpu if backend == "standin" else contextlib.nullcontext
    with first_result_on(operand), running(), pytest.raises(jax.errors.JaxRuntimeError) as error:
        jax.jit(functools.partial(function, implementation="cuda:ampere"))(SQUARE).block_until_ready()
    # The stand-in prints what a handler would return.
    assert "on top of another of the call's arrays" in str(error.value) + capfd.readouterr().err


def test_lse_needs_only_the_alignment_of_a_float(standin, monkeypatch):
    """XLA may fold it into a flat array, in a program that was exported without barriers."""
    x = np.random.default_rng(0).standard_normal((16, 4, 16)).astype(np.float16)

    def lse():
        with standin.as_gpu():
            attend = functools.partial(jax_fmha.attention, return_residual=True, implementation="cuda:ampere")
            return np.asarray(attend(x, x, x)[1])

    want = lse()
    monkeypatch.setattr(standin, "result_shifts", (0, 4, 4, 0))
    np.testing.assert_array_equal(lse(), want)
