"""Programs that outlive their process: exported, with symbolic shapes, or in JAX's compilation cache."""

import functools
import random
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._cli.program_kernels import kernels_of
from tests.support import plans
from tests.support.paths import ROOT
from tests.support.products import Product

SIZES = [(1, 1, 8), (3, 70, 530)]  # Of the batch, the queries and the keys.


def step(query, key, bias, ids, weight, implementation=None):
    def loss(query, key, bias):
        options = {
            "is_causal": True,
            "segment_ids": ids,
            "dropout_rate": 0.1,
            "dropout_rng": jax.random.key(0),
        }
        output = jax_fmha.attention(query, key, key, bias, implementation=implementation, **options)
        y = jax_fmha.quantized_matmul(
            output.reshape(*output.shape[:2], 32), weight, implementation=implementation
        )
        return jnp.square(y.astype(jnp.float32)).sum()

    return jax.value_and_grad(loss, (0, 1, 2))(query, key, bias)


def arguments(batch, queries, keys):
    rng = np.random.default_rng(0)
    shapes = (batch, queries, 2, 16), (batch, keys, 1, 16), (2, queries, keys)
    ids = tuple(np.arange(rows, dtype=np.int32) // 50 for rows in (queries, keys))
    return (
        *(rng.standard_normal(shape).astype(np.float16) for shape in shapes),
        ids,
        Product(1, 32, 16).operands()[1],
    )


def exported(implementation=None, **options):
    shapes = "b, t, _, _", "b, s, _, _", "_, t, s", ("t", "s"), None
    types = jax.export.symbolic_args_specs(arguments(*SIZES[0]), shapes)
    function = jax.jit(lambda *x: step(*x, implementation))
    return jax.export.export(function, disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS, **options)(*types)


def assert_like_a_direct_call(function):
    for sizes in SIZES:
        results = function(*arguments(*sizes)), jax.jit(step)(*arguments(*sizes))
        for got, want in zip(*map(jax.tree.leaves, results), strict=True):
            got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
            assert np.linalg.norm(got - want) <= 4e-3 * np.linalg.norm(want) + 1e-2 * (sizes[1] == 1)


def in_another_process(code, *arguments):
    command = [
        sys.executable,
        "-c",
        f"import sys, jax, tests.runtime.test_export as test\n{code}",
        *arguments,
    ]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=300)


RELOADED = """
test.assert_like_a_direct_call(jax.export.deserialize(open(sys.argv[1], "rb").read()).call)
print("same")
"""


def test_symbolic_program_runs_in_another_process(tmp_path):
    (tmp_path / "program").write_bytes(exported().serialize())
    assert in_another_process(RELOADED, tmp_path / "program") == "same\n"


def test_symbolic_kernel_calls_on_the_standin(standin):
    with standin.as_gpu() as calls:
        assert_like_a_direct_call(exported("cuda:ampere", platforms=["cpu"]).call)
    assert len(calls) == 6


def test_one_export_serves_both_platforms():
    text = exported(platforms=["cpu", "cuda"]).mlir_module()
    assert "@jax_fmha_attention_backward" in text and "dot_general" in text


CACHED = """
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, events = jax.numpy.ones((8, 2, 16), "float16"), []
function = jax.jit(jax.grad(lambda v: test.jax_fmha.attention(x, x, v).sum())).lower(x)
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
compiled = function.compile()
print(any("cache_hits" in event for event in events), float(compiled(x)[0, 0, 0]))
"""


def test_persistent_cache_serves_another_process(tmp_path):
    assert [in_another_process(CACHED, tmp_path) for _ in range(2)] == ["False 1.0\n", "True 1.0\n"]


def test_symbolic_vmap_of_one_head_and_symbolic_ring():
    mesh, rows = jax.sharding.AbstractMesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P(None, "x")
    local = functools.partial(jax_fmha.ring_attention, axis_name="x", local_window_size=3)
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4 * t, 1, 8"), jnp.float16)
    for function in (
        jax.vmap(jax_fmha.attention),
        jax.shard_map(local, mesh=mesh, in_specs=rows, out_specs=rows),
    ):
        export = jax.export.export(
            jax.jit(function), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
        )
        assert export(x, x, x).out_avals[0].shape == x.shape


def test_symbolic_head_dim_is_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("8, 2, h"), jnp.float32)
    with pytest.raises(ValueError, match="query can have symbolic batch dims and length, but not"):
        jax.eval_shape(jax_fmha.attention, x, x, x)


@pytest.mark.parametrize(
    ("dtype", "dim", "mask", "options"),
    [
        ("bfloat16", 64, None, {"reproducible": True}),
        ("bfloat16", 200, "b, 1, t, s", {}),
        ("float16", 128, "1, 4, 1, s", {"is_causal": True}),
        ("float32", 300, "b, 4, t, 1", {"mask_mod": lambda b, h, p, j: p + h > j}),
    ],
)
def test_scratch_memory_of_a_symbolic_call_is_enough_at_any_size(dtype, dim, mask, options):
    """The planner refuses a call that has too little."""

    def loss(query, key, mask):
        return jax_fmha.attention(query, key, key, mask=mask, **options).sum()

    def arguments(shape_of):
        query, key = (jax.ShapeDtypeStruct(shape_of(f"b, {rows}, 4, {dim}"), dtype) for rows in "ts")
        return query, key, mask and jax.ShapeDtypeStruct(shape_of(mask), bool)

    scope, rng = jax.export.SymbolicScope(), random.Random(0)
    export = jax.export.export(
        jax.jit(jax.grad(loss, (0, 1))), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    exported = export(*arguments(functools.partial(jax.export.symbolic_shape, scope=scope)))
    for _ in range(25):
        sizes = {
            name: rng.randint(1, 2 ** rng.randint(0, bits))
            for name, bits in zip("bts", (3, 15, 15), strict=True)
        }
        given = arguments(lambda text, sizes=sizes: [int(sizes.get(x, x)) for x in text.split(", ")])
        program = jax.jit(exported.call).trace(*given).lower(lowering_platforms=("cuda",)).as_text()
        assert any("backward" in kernel.name for kernel in kernels_of(program.encode(), plans.H100))


@pytest.mark.parametrize("symbols", ["b, _, _, _", "b, t, _, _"])
def test_symbolic_wide_heads_get_the_kernels_of_known_sizes(symbols):
    """Their scratch memory depends on the batch, and soon passes 2^31 bytes."""
    gradient = jax.jit(jax.grad(lambda x: jax_fmha.attention(x, x, x).sum()))
    export = jax.export.export(gradient, platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)
    for shape in (4, 1280, 1, 512), (8, 16384, 5, 512):
        exported = export(jax.ShapeDtypeStruct(jax.export.symbolic_shape(symbols, like=shape), jnp.bfloat16))
        traced = jax.jit(exported.call).trace(jax.ShapeDtypeStruct(shape, jnp.bfloat16))
        kernels = kernels_of(traced.lower(lowering_platforms=("cuda",)).as_text().encode(), plans.H100)
        assert "attention_backward_sm90_scores" in [kernel.name for kernel in kernels]


def test_call_with_too_little_scratch_memory_is_refused():
    x = jax.ShapeDtypeStruct((1, 512, 4, 64), "bfloat16")
    function = jax.jit(jax.grad(lambda x: jax_fmha.attention(x, x, x).sum()))
    program = function.trace(x).lower(lowering_platforms=("cuda",)).as_text()
    with pytest.raises(ValueError, match="has 4096 bytes of scratch memory, but needs"):
        kernels_of(re.sub(r"tensor<\d{5,}xui8>", "tensor<4096xui8>", program).encode(), plans.H100)
