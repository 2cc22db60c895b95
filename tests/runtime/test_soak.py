"""What only quantity shows: rare wrong results, leaks, and memory at great lengths."""

import ctypes
import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support import accuracy, backends, matrices, products, random_problems
from tests.support.attention import paging
from tests.support.attention.case import Case
from tests.support.backends import UnderJax
from tests.support.machine import driver
from tests.support.xla import programs


def failures(seed, problems, backend):
    """A line for each problem that breaks its rule."""
    found = []
    for number, problem in enumerate(problems):
        name = f'random_problems.group("{seed}")[1][{number}], {problem}'
        try:
            violations = problem.violations(backend)
        except AssertionError as error:
            violations = repr(error)
        except Exception as error:
            error.add_note("\n".join([*found, f"in {name}"]))
            raise
        if violations:
            found.append(f"{name}: {violations}")
    return found


@pytest.mark.soak
@pytest.mark.gpu
@pytest.mark.parametrize("seed", random_problems.SEEDS)
def test_random_problems(seed, strict_promotion):
    forced, problems = random_problems.group(seed)
    found = failures(seed, problems, UnderJax(f"cuda:{forced}".rstrip(":")))
    assert not found, "\n".join(found)


def test_2000_distinct_problems_are_drawn():
    assert len({x for seed in random_problems.SEEDS for x in random_problems.group(seed)[1]}) == 2000


@pytest.mark.parametrize("operation", random_problems.OPERATIONS)
@pytest.mark.slow
def test_a_random_problem_on_the_portable_path(operation, strict_promotion):
    seed = f"{operation}-1"
    assert not failures(seed, random_problems.group(seed)[1][:1], UnderJax("xla"))


def attention_step(case, implementation):
    """Each step is a compiled function, its arguments, and what finds the violations in its results."""
    inputs, compiled = case.inputs(), []

    def kept(function):
        return lambda *arguments: compiled.extend([jax.jit(function), arguments])

    backends.both_passes(case, inputs, {}, implementation, jit=kept)
    return *compiled, functools.partial(accuracy.violations, case, inputs)


def paged_step(case, implementation):
    operands, options = paging.paged(case, inputs := case.inputs(), 16)
    return (
        jax.jit(functools.partial(jax_fmha.paged_attention, **options, implementation=implementation)),
        operands,
        lambda got: accuracy.violations(case, inputs, {"output": got}, **paging.as_contiguous(case)),
    )


def quantized_step(case, implementation):
    with random_problems.on_host():
        x, weight, bias, _ = jax.device_get(case.operands())
        decoded = products.decoded(weight)
    multiply = jax.jit(functools.partial(jax_fmha.quantized_matmul, implementation=implementation))
    return multiply, (x, weight, bias), lambda got: products.violation(got, x, decoded, bias)


def gemm_step(size, implementation):
    a, b = matrices.drawn(np.random.default_rng(0), (2, size, size), "float16")
    multiply = jax.jit(functools.partial(jax_fmha.gemm, implementation=implementation))
    return multiply, (a, b), lambda got: matrices.assert_matches(got, a, b)


class MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`, of whose ten fields two count what is in use."""

    _fields_ = tuple(({4: "hblkhd", 7: "uordblks"}.get(i, f"unused_{i}"), ctypes.c_size_t) for i in range(10))


def memory_in_use():
    gc.collect()
    # Or each reading would walk all of JAX's objects again. Any later, it would keep garbage for good.
    gc.freeze()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # Or a leak would first fill the resident pages that the compilers freed.
    libc.mallinfo2.restype = MallocInfo
    heap, pool = libc.mallinfo2(), jax.devices()[0].memory_stats()
    return {
        "resident": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"),
        "heap": heap.uordblks + heap.hblkhd,
        "GPU, in XLA's pool": pool["bytes_in_use"],
        "GPU, outside the pool": driver.used_bytes() - pool.get("pool_bytes", 0),
    }


THREADS, ROUNDS, CALLS_IN_A_ROUND = 4, 200, 1000


@pytest.mark.soak
@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="needs the GPU to itself; run it without -n")
def test_calls_from_threads_leak_nothing(request):
    # Every handler, both families, and the kernels before and after the main ones.
    steps = [
        attention_step(Case(130, 130, mask="bts", is_causal=True), "cuda:sm90"),
        paged_step(Case(1, 640, heads=(4, 1), lengths="k", is_causal=True), "cuda:warp"),
        quantized_step(products.Product(4, 1024, 256, bias="float16"), "cuda:sm90"),
        quantized_step(products.Product(4, 1024, 256, "int8"), "cuda:warp"),
        gemm_step(128, "cuda:sm90"),
    ]
    calls = [functools.partial(function, *jax.device_put(arguments)) for function, arguments, _ in steps]
    together = threading.Barrier(THREADS, timeout=300)

    def share_of_a_round(_):
        together.wait()
        for turn in range(1, CALLS_IN_A_ROUND // THREADS // len(calls) + 1):
            results = [call() for call in calls]
            if turn % 10 == 0:  # Calls in flight hold memory.
                jax.block_until_ready(results)
        return jax.block_until_ready(results)

    readings = []
    request.addfinalizer(gc.unfreeze)
    with ThreadPoolExecutor(THREADS) as pool:
        jax.block_until_ready(list(pool.map(lambda call: call(), calls)))
        for _ in range(1 + ROUNDS):  # Pools and caches fill in the first.
            last = list(pool.map(share_of_a_round, range(THREADS)))
            readings.append(memory_in_use())

    for results in jax.device_get(last):
        assert not [found for (*_, judge), got in zip(steps, results, strict=True) if (found := judge(got))]
    # Under plain JAX too, the heap climbs for some 40,000 calls and falls back. A leak lifts its floor.
    floors = {name: np.reshape([x[name] for x in readings[1:]], (2, -1)).min(1) for name in readings[0]}
    growth = {name: int(late - early) for name, (early, late) in floors.items()}
    print("Growth of the lowest reading from the first half to the second, in bytes:", growth)
    # Resident pages come and go with fragmentation, so they can show only a large leak.
    assert growth.pop("resident") < 2**25
    # malloc's smallest block has 32 bytes.
    assert max(growth.values()) < 24 * (ROUNDS // 2) * CALLS_IN_A_ROUND / len(calls), growth
    for name in growth:  # The floors miss what starts to grow in the second half.
        assert readings[-1][name] - readings[0][name] < 2**24, name


def typed(*shape, dtype=jnp.bfloat16):
    on_h100 = jax.sharding.SingleDeviceSharding(programs.imagined_h100s()[0])
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on_h100)


def with_gradients(function):
    def both_passes(moving, *fixed):
        result, pull_back = jax.vjp(lambda moving: function(*moving, *fixed), moving)
        return result, pull_back(result)

    return both_passes


def training(length, attend, *more):
    operands = (typed(2, length, heads, 128) for heads in (16, 4, 4))
    return with_gradients(attend), (*operands, *more), typed(2, length, dtype=jnp.int32)


def with_options(length):
    def attend(query, key, value, bias, sinks, ids):
        masks = {"segment_ids": ids, "mask": ids[:, None, None] > 0, "key_value_seq_lengths": ids[:, 0]}
        dropout = {"dropout_rate": 0.1, "dropout_rng": jax.random.key(0)}
        return jax_fmha.attention(query, key, value, bias, sinks=sinks, softcap=30.0, **masks, **dropout)

    return training(length, attend, typed(16, 1, length), typed(16))


def with_functions(length):
    def attend(query, key, value, table, ids):
        functions = {
            "score_mod": lambda s, b, h, p, j: s + table[jnp.abs(p - j), h],
            "mask_mod": lambda b, h, p, j: ids[b, p] == ids[b, j],
        }
        return jax_fmha.attention(query, key, value, **functions)

    return training(length, attend, typed(length, 16, dtype=jnp.float32))


def reproducible_window(length):
    options = {"local_window_size": (1023, 0), "reproducible": True}
    return training(length, lambda q, k, v, _: jax_fmha.attention(q, k, v, **options))


def decoding(length):
    def attend(query, key, value, lengths):
        return jax_fmha.attention(query, key, value, key_value_seq_lengths=lengths)

    return attend, typed(8, 1, 32, 128), *[typed(8, length, 8, 128)] * 2, typed(8, dtype=jnp.int32)


def paged(length):
    table, lengths = (typed(*shape, dtype=jnp.int32) for shape in ((8, length // 16), (8,)))
    return (
        jax_fmha.paged_attention,
        typed(8, 1, 32, 128),
        *[typed(length // 2, 16, 8, 128)] * 2,
        table,
        lengths,
    )


def quantized(tokens):
    weight = jax.eval_shape(lambda: jax_fmha.quantize(jnp.zeros((4096, 4096), jnp.bfloat16), "nf4"))
    weight = jax.tree.map(lambda x: typed(*x.shape, dtype=x.dtype), weight)
    return with_gradients(jax_fmha.quantized_matmul), (typed(tokens, 4096),), weight


def gemm(rows):
    return with_gradients(jax_fmha.gemm), (typed(rows, 4096), typed(4096, 4096))


@pytest.mark.parametrize(
    ("program", "length"),
    [
        (with_functions, 8192),
        (with_options, 8192),
        (decoding, 8192),
        (reproducible_window, 8192),
        (paged, 8192),
        (quantized, 128),
        (gemm, 4096),
    ],
)
@pytest.mark.slow_except("with_options")
def test_ten_times_the_length_takes_ten_times_the_memory_at_most(program, length):
    def memory(length):
        """Without the arguments and results, which are linear and would hide the rest."""
        function, *arguments = program(length)
        compiled = jax.jit(function).lower(*arguments).compile()
        assert programs.kernel_calls(compiled.as_text())
        return compiled.memory_analysis().temp_size_in_bytes

    assert memory(10 * length) <= 10 * memory(length)
