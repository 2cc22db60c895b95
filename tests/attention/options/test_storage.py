"""`layout="BNTH"` and `qkv_attention` give what the plain call does, under every transformation."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import check, violations
from tests.support.attention.calls import as_called
from tests.support.attention.case import Case
from tests.support.backends import both_passes
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

WAYS = {"BNTH": {"layout": "BNTH"}, "qkv": {"qkv": True}, "both": {"layout": "BNTH", "qkv": True}}
each_way = pytest.mark.parametrize("way", WAYS)
# Each kernel that reads or writes by strides.
KERNELS = {
    "dq-accumulator": Case(300, 300, 16, is_causal=True, heads=(4, 2), lengths="qk", sinks=True),
    "dkv-splits": Case(270, 270, 16, is_causal=True, heads=(16, 2), batch=(1,)),
    "packed-heads": Case(20, 20, 16, heads=(6, 2), traced_scale=True),
    "unscaled-output": Case(70, 70, 16, heads=(4, 2), dropout=0.2, residual_gradient=True),
}
SMALL = Case(24, 24, 16, "float16", is_causal=True, heads=(4, 2), batch=(4,), sinks=True)


def stored(case, way):
    return dataclasses.replace(case, **WAYS[way])


@each_way
@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.standin_atoms_for("dq-accumulator-both")
@pytest.mark.exhaustive_for("standin")
@pytest.mark.slow_except("standin-dq-accumulator-both")
def test_matches_the_dense_formula(backend, name, way):
    def with_a_key_center(inputs):
        inputs[1] += inputs[1].dtype.type(2)

    assert not check(stored(KERNELS[name], way), backend, with_a_key_center)


@pytest.mark.exhaustive_for("standin")
def test_decoding_with_split_keys(implementation):
    case = Case(3, 700, 16, heads=(6, 2), lengths="k", layout="BNTH")
    assert not violations(case, case.inputs(), both_passes(case, case.inputs(), {}, implementation))


@pytest.mark.gpu
@each_way
@pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
@pytest.mark.parametrize("lengths", ["", "qk"])
def test_sm90_gives_the_bits_of_the_plain_call(lengths, head_dim, way):
    case = Case(
        777, 777, head_dim, is_causal=True, heads=(4, 2), batch=(3,), lengths=lengths, reproducible=True
    )
    got, want = (both_passes(x, case.inputs(), {}, "cuda:sm90") for x in (stored(case, way), case))
    assert {name for name in want if got[name].tobytes() != want[name].tobytes()} == set()


def squares(f):
    return lambda *xs: jnp.square(f(*xs)).sum()


def gradients(f):
    return jax.grad(squares(f), (0, 1, 2, 3))


TRANSFORMATIONS = {
    "jvp": lambda f, *xs: jax.jvp(f, xs, tuple(map(jnp.cos, xs))),
    "second-derivative": lambda f, *xs: jax.grad(squares(lambda *ys: gradients(f)(*ys)[1]))(*xs),
    "vmap": lambda f, *xs: jax.vmap(gradients(f), (0, 0, 0, None))(*xs),
    "vmap-of-a-bias": lambda f, *xs: jax.vmap(gradients(f), (None, None, None, 0))(
        *xs[:3], jnp.stack([xs[3], -xs[3]])
    ),
}


@each_way
@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.exhaustive_for("standin", "BNTH", "qkv")
@pytest.mark.slow_except("xla-jvp-both")
def test_transformation(implementation, name, way):
    case = dataclasses.replace(SMALL, dtype="float32")
    fixed = {"implementation": "xla" if implementation == "xla" else "cuda:fma", "precision": "highest"}

    def results(case):
        def attend(query, key, value, bias):
            return as_called(case)(query, key, value, bias=bias, **case.options(), **fixed)

        bias = np.sin(np.arange(24 * 24, dtype=np.float32)).reshape(24, 24)
        return jax.jit(functools.partial(TRANSFORMATIONS[name], attend))(*case.inputs()[:3], bias)

    for got, want in zip(*(jax.tree.leaves(results(x)) for x in (stored(case, way), case)), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize("layout", ["BTNH", "BNTH"])
@pytest.mark.parametrize("sharded", ["batch", "heads"])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.exhaustive_for("standin", "BTNH")
@pytest.mark.slow_except("xla-explicit-heads-BNTH")
def test_sharded_qkv(cpu_implementation, mode, sharded, layout):
    mesh = programs.mesh_of(jax.devices("cpu"), mode, x=4)
    order = (0, 2, 1, 3) if layout == "BNTH" else (0, 1, 2, 3)
    spec = jax.P(
        *(np.array([("x", None, None, None), (None, None, "x", None)][sharded == "heads"])[[*order]])
    )
    *parts, d_output, _ = inputs = SMALL.inputs()
    options = SMALL.options() | {"key_heads": 2, "layout": layout, "implementation": cpu_implementation}

    def run(qkv, d_output):
        output, pull_back = jax.vjp(lambda x: jax_fmha.qkv_attention(x, **options), qkv)
        return output, *pull_back(d_output)

    arrays = [x.transpose(order) for x in (np.concatenate(parts, -2), d_output)]
    found = jax.jit(run)(*jax.device_put(arrays, jax.NamedSharding(mesh, spec)))
    output, d_qkv = (np.asarray(x).transpose(order) for x in found)
    results = dict(zip(("d_query", "d_key", "d_value"), np.split(d_qkv, [4, 6], -2), strict=True))
    assert not violations(SMALL, inputs, results | {"output": output})


def test_export_with_a_symbolic_batch_and_length():
    def loss(qkv, window):
        return jax_fmha.qkv_attention(qkv, key_heads=1, layout="BNTH", local_window_size=window).sum()

    def exported(platform, dtype):
        qkv = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, t, 16"), dtype)
        checks = jax_fmha.DISABLED_EXPORT_CHECKS
        return jax.export.export(gradient, platforms=[platform], disabled_checks=checks)(qkv, np.int32(0))

    gradient = jax.jit(jax.grad(loss))
    with jax.default_device("cpu"):
        qkv = np.random.default_rng(0).standard_normal((2, 4, 9, 16), np.float32)
        np.testing.assert_allclose(
            exported("cpu", "float32").call(qkv, np.int32(3)), gradient(qkv, 3), atol=1e-5
        )
    traced = jax.jit(exported("cuda", "float16").call).trace(
        np.ones((2, 4, 300, 16), np.float16), np.int32(3)
    )
    assert "qkv_key_heads = 1" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_storage_needs_no_kernels_of_its_own():
    def explained(*shapes, **options):
        operands = (jax.ShapeDtypeStruct((4, *shape, 128), jnp.bfloat16) for shape in shapes)
        return jax_fmha.explain(*operands, **options, device="sm_90")

    plain = explained((2048, 16), (2048, 4), (2048, 4))
    assert plain == explained((16, 2048), (4, 2048), (4, 2048), layout="BNTH")
    assert plain == explained((2048, 24), key_heads=4) == explained((24, 2048), key_heads=4, layout="BNTH")


def test_merge_takes_heads_first():
    query, key, value = np.random.default_rng(0).standard_normal((3, 2, 10, 8), np.float32)
    attend = functools.partial(jax_fmha.attention, layout="BNTH", return_residual=True, precision="highest")
    parts = [attend(query, key[:, i : i + 5], value[:, i : i + 5]) for i in (0, 5)]
    merged = jax_fmha.merge_attention(*zip(*parts, strict=True))
    for got, want in zip(merged, attend(query, key, value), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-5, strict=True)


def test_pages_and_flax_refuse_another_layout():
    x = np.ones((1, 16, 2, 8), np.float32)
    with pytest.raises(ValueError, match=r"paged_attention takes only .* swap the query's axes"):
        jax_fmha.paged_attention(x, x, x, [[0]], [16], layout="BNTH")
    with pytest.raises(TypeError, match="cannot fix layout"):
        jax_fmha.flax.make_attention_fn(layout="BNTH")
