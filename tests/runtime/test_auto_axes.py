"""Under Auto axes a call takes the form for the sharding that XLA chooses, whatever the axes are called."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies

import jax_fmha
from jax_fmha import attention, gemm, quantized_matmul
from tests.support.xla import programs

WEIGHT = jax.eval_shape(lambda: jax_fmha.quantize(jnp.zeros((8192, 28672), jnp.bfloat16), "int8"))  # 238 MiB.
QUERY, KEY, BIAS = (8, 2048, 16, 128), (8, 16384, 1, 128), (16, 2048, 2048)
LEFT, RIGHT = (2048, 8192), (8192, 8192)


def with_table(x, table):
    return attention(x, x, x, score_mod=lambda score, b, h, p, j: score + table[p, j])


# The function, and each operand's shape with the dim that is sharded.
CALLS = {
    "weight-by-outputs": (quantized_matmul, ((16, 8192), None), (WEIGHT, 1)),
    "weight-by-inputs": (quantized_matmul, ((16, 8192), 1), (WEIGHT, 0)),
    "tokens": (quantized_matmul, ((16, 8192), 0), (WEIGHT, None)),
    "nothing": (quantized_matmul, ((16, 8192), None), (WEIGHT, None)),
    "batch-with-a-shared-bias": (attention, *[(QUERY, 0)] * 3, (BIAS, None)),
    "heads-with-a-shared-bias": (attention, *[(QUERY, 2)] * 3, (BIAS, 0)),
    "batch-with-one-key-head": (attention, (QUERY, 0), *[(KEY, 0)] * 2),
    "heads-with-one-key-head": (attention, (QUERY, 2), *[(KEY, None)] * 2),
    "batch-with-two-key-heads": (attention, (QUERY, 0), *[((8, 16384, 2, 128), 0)] * 2),
    "batch-with-a-table": (with_table, (QUERY, 0), (BIAS[1:], None)),
    "rows": (gemm, (LEFT, 0), (RIGHT, None)),
    "columns": (gemm, (LEFT, None), (RIGHT, 1)),
    "batch-with-a-shared-matrix": (gemm, ((4, *LEFT), 0), (RIGHT, None)),
}
SMALL = 2 * 2**20  # Beside arrays of 8 MiB and more.


def typed(mesh, like, *spec):
    def one(x):
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    return jax.tree.map(one, jax.ShapeDtypeStruct(like, jnp.bfloat16) if isinstance(like, tuple) else like)


def sharded(name, **sizes):
    """The function and its operands, sharded over the first axis."""
    function, *operands = CALLS[name]
    mesh, axis = programs.mesh_of(programs.imagined_h100s(), "auto", **sizes), next(iter(sizes))
    return function, *(
        typed(mesh, like, *([] if dim is None else [None] * dim + [axis])) for like, dim in operands
    )


def cost(function, *operands):
    """Temporary bytes, collectives and kernels."""
    compiled = jax.jit(function).lower(*operands).compile()
    text = compiled.as_text()
    kernels = programs.kernel_calls(text).total()
    return compiled.memory_analysis().temp_size_in_bytes, programs.collectives(text), kernels


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow_except("weight-by-outputs", "batch-with-a-shared-bias", "rows")
def test_memory_is_small_whatever_the_axis_is_called(name):
    costs = [cost(*sharded(name, **{axis: 4})) for axis in ("model", "x", "fsdp")]
    assert costs[0] == costs[1] == costs[2]
    for temporary, collectives, kernels in (costs[0], cost(*sharded(name, x=2, idle=2))):
        assert temporary < SMALL and kernels == 1
        assert collectives == ({"all-reduce": 1} if name == "weight-by-inputs" else {})


@pytest.mark.parametrize("queries", [16, 128])
@pytest.mark.slow
def test_the_pieces_on_a_device_share_one_allowance_for_split_keys(queries):
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=4)
    query, key = (typed(mesh, (4, *x, 128), None, None, "x") for x in ((queries, 32), (65536, 4)))
    assert SMALL < cost(attention, query, key, key)[0] < 32 * 2**20 + SMALL


def test_gemm_over_a_sharded_depth_sums_once():
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=4)
    found = cost(gemm, typed(mesh, LEFT, None, "x"), typed(mesh, RIGHT, "x"))
    assert found[0] < 2 * 4 * math.prod(LEFT) + SMALL  # A shard's float32 sums, and their total.
    assert found[1:] == ({"all-reduce": 1}, 1)


def test_weight_stays_where_the_tokens_have_its_axis():
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=4)
    assert cost(quantized_matmul, typed(mesh, (16, 8192), "x"), typed(mesh, WEIGHT, "x"))[0] < SMALL


@pytest.mark.parametrize("name", ["weight-by-outputs", "columns"])
def test_scan_copies_no_more_than_a_layer(name):
    function, x, weight = sharded(name, x=4)
    stack = jax.tree.map(lambda w: jax.ShapeDtypeStruct((8, *w.shape), w.dtype), weight)
    temporary, *rest = cost(
        lambda x, stack: jax.lax.map(functools.partial(function, x[:16]), stack),
        x,
        typed(x.sharding.mesh, stack, None, None, "x"),
    )
    assert temporary < sum(w.size * w.dtype.itemsize for w in jax.tree.leaves(weight)) / 4 + SMALL
    assert rest == [{}, 1]


@pytest.mark.parametrize("other", ["Explicit", "Manual"])
def test_beside_an_axis_of_another_kind(other):
    kinds = (
        jax.sharding.AxisType.Explicit if other == "Explicit" else jax.sharding.AxisType.Auto,
        jax.sharding.AxisType.Auto,
    )
    mesh = jax.sharding.Mesh(np.reshape(programs.imagined_h100s(), (2, 2)), ("x", "y"), axis_types=kinds)
    function = quantized_matmul
    if other == "Manual":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(jax.P("x"), jax.P()), out_specs=jax.P("x"), axis_names={"x"}
        )
    temporary, *rest = cost(function, typed(mesh, (16, 8192), "x"), typed(mesh, WEIGHT, None, "y"))
    assert temporary < SMALL and rest == [{}, 1]


@pytest.mark.parametrize("symbolic", [False, True])
def test_exported_program(symbolic):
    function, x, weight = sharded("weight-by-outputs", x=4)
    shape = jax.export.symbolic_shape("4 * n, 8192") if symbolic else x.shape
    export = jax.export.export(
        jax.jit(function), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    stored = export(jax.ShapeDtypeStruct(shape, x.dtype, sharding=x.sharding), weight).serialize()
    temporary, *rest = cost(jax.export.deserialize(stored).call, x, weight)
    assert temporary < SMALL and rest == [{}, 1]


def test_program_is_the_same_each_time_as_the_compilation_cache_needs():
    def lowered():
        function, *operands = sharded("weight-by-outputs", x=2, y=2)
        return jax.jit(lambda *xs: function(*xs)).lower(*operands).as_text()

    assert lowered() == lowered()


def test_mesh_with_more_ways_than_branches():
    devices = topologies.get_topology_desc(
        "many", "cuda", target_config=programs.H100, topology="1x8x8"
    ).devices
    mesh = programs.mesh_of(devices, "auto", x=2, y=4, z=8)
    operands = typed(mesh, (64, 8192), ("x", "y")), typed(mesh, WEIGHT, None, "z")
    assert jax.jit(quantized_matmul).lower(*operands).as_text().count("@jax_fmha") <= 16
    temporary, *rest = cost(quantized_matmul, *operands)
    assert temporary < SMALL and rest == [{}, 1]


# For a [B, M, K], b [K, N] and c [M, N].
GEMM_SPECS = {
    "batch-and-columns": (("x",), (None, "y"), ()),
    "rows-and-depth": ((None, "x", "y"), ("y",), ("x",)),
    "rows-and-columns-on-one-axis": ((None, "x"), (None, "x"), (None, "y")),
}


def gemm_operands():
    rng = np.random.default_rng(0)
    return [rng.integers(-4, 5, shape).astype(np.float16) for shape in ((4, 24, 40), (40, 56), (24, 56))]


@pytest.mark.parametrize("name", GEMM_SPECS)
def test_values_of_gemm(name, cpu_implementation):
    mesh, (a, b, c) = programs.mesh_of(jax.devices("cpu"), "auto", x=2, y=2), gemm_operands()
    shardings = [jax.NamedSharding(mesh, jax.P(*spec)) for spec in GEMM_SPECS[name]]
    multiply = functools.partial(gemm, alpha=2.0, beta=3.0, implementation=cpu_implementation)
    np.testing.assert_array_equal(multiply(*jax.device_put([a, b, c], shardings)), 2 * a @ b + 3 * c)


def test_values_of_gemm_where_only_c_has_the_batch(cpu_implementation):
    mesh, (a, b, c) = programs.mesh_of(jax.devices("cpu"), "auto", x=2, y=2), gemm_operands()
    operands = a[0], b, np.stack([c, -c])
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in (jax.P(None, "y"), jax.P("y"), jax.P("x")))
    multiply = jax.vmap(functools.partial(gemm, beta=1.0, implementation=cpu_implementation), (None, None, 0))
    np.testing.assert_array_equal(multiply(*jax.device_put(operands, shardings)), a[0] @ b + operands[2])


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cuda:sm90", "cuda:warp"])
def test_split_form_of_gemm_on_one_gpu(implementation, monkeypatch):
    programs.split_every_label(monkeypatch)
    a, b, c = gemm_operands()
    multiply = functools.partial(gemm, alpha=2.0, beta=3.0, implementation=implementation)
    np.testing.assert_array_equal(jax.jit(multiply)(a, b, c), 2 * a @ b + 3 * c)
