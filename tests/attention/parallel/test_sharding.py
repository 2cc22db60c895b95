"""Attention sharded over batch and heads meets the accuracy rule, and gathers nothing.

It runs on CPU devices: the portable path, and CUDA's path through XLA's partitioner and the stand-in.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check, violations
from tests.support.attention.case import Case
from tests.support.backends import UnderJax, both_passes
from tests.support.xla import programs

small = functools.partial(Case, 24, 40, 16, "float16", batch=(4,))
GRID = {"data": 2, "model": 2}
OPTIONS = {"bias": "nts", "mask": "bts", "segments": "packed", "lengths": "qk", "sinks": True, "alibi": True}
# The case, the mesh, and its axes for the batch and for the heads.
PLACED = {
    "gqa": (small(heads=(8, 4), is_causal=True), GRID, "data", "model"),
    "mqa": (small(heads=(4, 1)), GRID, "data", "model"),
    "fewer-key-heads-than-shards": (small(heads=(8, 2)), {"x": 4}, None, "x"),
    "several-pieces-on-a-device": (small(heads=(4, 2), bias="ts"), {"x": 2, "y": 2}, "x", None),
    "options": (small(heads=(4, 2), dropout=0.2, residual_gradient=True, **OPTIONS), GRID, "data", "model"),
    "functions": (small(heads=(4, 2), mods="every-index"), GRID, "data", "model"),
}


def specs_of(mesh, batch_axis, head_axis, arrays):
    def spec(name, x):
        rows = (batch_axis, None, head_axis, None)
        axes = {
            **dict.fromkeys(("query", "key", "value", "d_output"), rows),
            "d_residual": rows[:3],
            **dict.fromkeys(("bias", "mask"), (batch_axis, head_axis, None, None)),
            **dict.fromkeys(("alibi_slopes", "sinks"), (head_axis,)),
            **dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), (batch_axis,)),
            "segment_ids": (batch_axis, None),
        }.get(name, (None,) * x.ndim)
        sizes = zip(axes[len(axes) - x.ndim :], x.shape, strict=True)
        return jax.P(*(axis if axis and size % mesh.shape[axis] == 0 else None for axis, size in sizes))

    return {name: jax.tree.map(functools.partial(spec, name), x) for name, x in arrays.items()}


def by_hand(mesh, batch_axis, head_axis, **arguments):
    """`attention` under `shard_map`, which checks what varies."""
    arrays = {name: x for name, x in arguments.items() if isinstance(jax.tree.leaves([x, 0])[0], jax.Array)}
    rows = jax.P(batch_axis, None, head_axis)
    specs = specs_of(mesh, batch_axis, head_axis, arrays)
    local = jax.shard_map(
        lambda own: jax_fmha.attention(**arguments | own), mesh=mesh, in_specs=(specs,), out_specs=rows
    )
    return local(arrays)


def run_sharded(case, mode, mesh, axes, implementation):
    """The results, and the compiled program."""
    texts = []

    def jit(function):
        def placed(*inputs):
            named = dict(zip(("query", "key", "value", "d_output", "d_residual"), inputs[:5], strict=True))
            shardings = jax.tree.map(
                lambda spec: jax.NamedSharding(mesh, spec),
                [specs_of(mesh, *axes, x) for x in (named, inputs[5])],
            )
            arguments = (
                *map(jax.device_put(named, shardings[0]).get, named),
                jax.device_put(inputs[5], shardings[1]),
            )
            compiled = jax.jit(function).lower(*arguments).compile()
            texts.append(compiled.as_text())
            return compiled(*arguments)

        return placed

    attention = functools.partial(by_hand, mesh, *axes) if mode == "manual" else jax_fmha.attention
    return both_passes(case, case.inputs(), {}, implementation, attention, jit), texts[0]


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("name", PLACED)
# Each kind of mesh axis, options, and the kernels behind the partitioner.
@pytest.mark.slow_except("xla-gqa", "xla-options-explicit", "standin-mqa-auto")
def test_matches_the_dense_formula_with_no_gather(name, mode, cpu_implementation):
    case, sizes, *axes = PLACED[name]
    if mode == "manual" and case.mods:
        pytest.skip("a shard counts from 0; mods/test_transformations.py adds its place")
    if mode == "manual":  # A shard knows nothing of the others' heads and examples.
        key_heads = 1 if case.heads[1] == 1 else math.lcm(case.heads[1], sizes.get(axes[1], 1))
        case = dataclasses.replace(case, heads=(case.heads[0], key_heads), broadcast_dropout=True)
    results, text = run_sharded(
        case, mode, programs.mesh_of(jax.devices("cpu"), mode, **sizes), axes, cpu_implementation
    )
    assert not violations(case, case.inputs(), results)
    # Where all shards have all key heads, XLA may finish the sum of their two gradients with a gather.
    found, keys_are_whole = programs.collectives(text), name == "fewer-key-heads-than-shards"
    assert found["all-gather"] <= 2 * keys_are_whole and not found["all-to-all"]
    if cpu_implementation != "xla":
        assert programs.passes(text) == {"forward": 1, "backward": 1}


def test_dropout_under_shard_map_differs_by_shard_if_its_key_does():
    mesh, x = programs.mesh_of(jax.devices("cpu"), "manual", data=2), np.ones((2, 16, 1, 8), np.float32)

    def attend(x, rng):
        own = jax.random.fold_in(rng, jax.lax.axis_index("data"))
        return jax_fmha.attention(x, x, x, dropout_rate=0.5, dropout_rng=own)

    first, second = np.asarray(
        jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=(jax.P("data"), jax.P()), out_specs=jax.P("data")))(
            x, jax.random.key(0)
        )
    )
    want = jax_fmha.attention(
        x[1], x[1], x[1], dropout_rate=0.5, dropout_rng=jax.random.fold_in(jax.random.key(0), 1)
    )
    np.testing.assert_allclose(second, want, rtol=1e-5)
    assert not np.allclose(first, second)


def loss(x):
    return jnp.sin(jax_fmha.attention(x, x, x, is_causal=True, sinks=jnp.ones(x.shape[-2]))).sum()


TRANSFORMATIONS = {
    "eager-grad": jax.grad(loss),
    "jvp": jax.jit(lambda x: jax.jvp(loss, (x,), (x,))[1]),
    "vmap-of-grad": jax.jit(jax.vmap(jax.grad(loss))),
    "vmap-over-heads": jax.jit(jax.vmap(jax.vmap(jax.grad(lambda x: loss(x[:, None])), 1, 1))),
    "checkpoint-in-scan": jax.jit(
        jax.grad(
            lambda x: jax.lax.scan(
                jax.checkpoint(lambda y, _: (jax_fmha.attention(y, y, y), None)), x, length=2
            )[0].sum()
        )
    ),
    "gradient-penalty": jax.jit(jax.grad(lambda x: jnp.square(jax.grad(loss)(x)).sum())),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow_except("vmap-over-heads")
def test_transformations_over_explicit_axes(name):
    x = np.random.default_rng(0).standard_normal((2, 9, 2, 8), np.float32)
    mesh, spec = programs.mesh_of(jax.devices("cpu"), "explicit", **GRID), jax.P("data", None, "model", None)
    with jax.set_mesh(mesh):
        got = TRANSFORMATIONS[name](jax.device_put(x, spec))
    assert not got.ndim or got.sharding.spec == spec
    with jax.default_device("cpu"):
        np.testing.assert_allclose(got, TRANSFORMATIONS[name](x), rtol=1e-3, atol=1e-4)


def test_wide_segment_ids_over_explicit_axes():
    sharding = jax.NamedSharding(programs.mesh_of(jax.devices("cpu"), "explicit", data=2), jax.P("data"))
    x = np.random.default_rng(0).standard_normal((2, 3, 1, 4), np.float32)
    ids = np.uint32([[1, 2, 3], [2**31, 0, 2**32 - 1]])
    output = jax_fmha.attention(x, x, x, segment_ids=jax.device_put(ids, sharding))
    np.testing.assert_allclose(output, x, rtol=1e-5)


def test_gradient_of_an_unplaced_bias_outside_set_mesh():
    case = small(bias="bnts")
    (*operands, d_output, _), bias = case.inputs(), case.options()["bias"]
    mesh = jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)
    placed = jax.device_put((d_output, *operands), jax.NamedSharding(mesh, jax.P("data", None, "model")))

    @jax.jit
    def gradient(bias, d_output, *operands):
        return jax.vjp(lambda bias: jax_fmha.attention(*operands, bias), bias)[1](d_output)[0]

    assert not violations(case, case.inputs(), {"d_bias": np.asarray(gradient(bias, *placed))})


def test_explicitly_sharded_sequence_is_refused():
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    x = jax.device_put(np.ones((8, 2, 4), np.float32), jax.NamedSharding(mesh, jax.P("x")))
    with pytest.raises(
        ValueError, match=r"query can be sharded over its batch dims and heads.*ring_attention"
    ):
        jax_fmha.attention(x, x, x)


TAKING = {
    "attention": lambda x: jax_fmha.attention(x, x, x),
    "paged_attention": lambda x: jax_fmha.paged_attention(x[0], x, x, [0], 16),
    "gemm": lambda x: jax_fmha.gemm(x, x),
    "quantize": lambda x: jax_fmha.quantize(x, "int8"),
    "quantized_matmul": lambda x: jax_fmha.quantized_matmul(x, jax_fmha.quantize(jnp.ones((8, 8)), "int8")),
}


@pytest.mark.parametrize(
    ("name", "kind"),
    [(x, "reduced") for x in TAKING] + [("attention", "unreduced"), ("gemm", "manual")],
)
def test_reduced_axes_are_refused(name, kind):
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    spec = jax.P(reduced={"x"}) if kind == "reduced" else jax.P(unreduced={"x"})
    function = TAKING[name]
    if kind == "manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec)
    x = jax.ShapeDtypeStruct((1, 16, 8, 8), np.float32, sharding=jax.NamedSharding(mesh, spec))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="no array with reduced or unreduced mesh axes"):
        jax.jit(function).trace(x)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["cuda:sm90", "cuda:warp"])
@pytest.mark.parametrize("name", ["gqa", "mqa", "several-pieces-on-a-device", "options", "functions"])
def test_split_form_on_one_gpu(name, implementation, monkeypatch):
    programs.split_every_label(monkeypatch)
    assert not check(
        dataclasses.replace(PLACED[name][0], queries=300, keys=328, head_dim=64), UnderJax(implementation)
    )
