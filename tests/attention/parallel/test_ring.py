"""`merge_attention`, and `ring_attention` on CPU devices, under the accuracy rule."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._attention.xla import portable
from tests.support.accuracy import violations
from tests.support.attention.case import Case
from tests.support.attention.ring import ROWS, in_a_ring
from tests.support.backends import both_passes
from tests.support.xla import programs

small = functools.partial(Case, head_dim=16, dtype="float16", heads=(4, 2), residual_gradient=True)
OPTIONS = {"segments": "packed", "lengths": "qk", "sinks": True, "alibi": True, "softcap": 5.0}
CASES = {
    "full-with-other-lengths": small(24, 40),
    "causal": small(48, 48, is_causal=True),
    "causal-with-odd-shards": small(28, 28, is_causal=True),
    "causal-window": small(48, 48, is_causal=True, window=14),
    "window-both-ways": small(48, 48, window=(5, 12)),
    "heads-first-traced-window": small(48, 48, window=(14, 5), traced_window="l", layout="BNTH"),
    "offset": small(16, 48, is_causal=True, offset="each"),
    "options": small(48, 48, is_causal=True, gradients=("sinks", "alibi_slopes"), **OPTIONS),
    "functions": small(48, 48, is_causal=True, mods="every-index"),
    "huge-scores-that-tie": small(24, 40, mods="soft-mask"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.exhaustive_for(
    "standin-functions",
    "standin-huge-scores-that-tie",
    "standin-offset",
    "standin-heads-first-traced-window",
    "standin-window-both-ways",
)
@pytest.mark.slow_except("xla-options", "standin-causal-window")
def test_matches_the_dense_formula(name, cpu_implementation):
    case = CASES[name]
    assert not violations(
        case, case.inputs(), both_passes(case, case.inputs(), {}, cpu_implementation, in_a_ring)
    )


def loss(f):
    return lambda x: jnp.sin(f(x, x[..., :1, :], x[..., 1:, :], is_causal=True)).sum()


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x: jax.jvp(loss(f), (x,), (x[::-1],))[1],
    "vmap-of-grad": lambda f: lambda x: jax.vmap(jax.grad(loss(f)))(x[:, None]),
    "checkpoint": lambda f: jax.grad(jax.checkpoint(loss(f), policy=jax_fmha.checkpoint_policy)),
    "jvp-of-grad": lambda f: lambda x: jax.jvp(jax.grad(loss(f)), (x,), (x[::-1],))[1],
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow_except("vmap-of-grad")
def test_transformations(name):
    x = np.random.default_rng(0).standard_normal((2, 16, 2, 8), np.float32)
    with jax.default_device("cpu"):
        got, want = (jax.jit(TRANSFORMATIONS[name](f))(x) for f in (in_a_ring, jax_fmha.attention))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def visible_pairs(monkeypatch, **options):
    """What each device is given to do at each hop: [device, hop]."""
    seen = [[] for _ in range(4)]

    def count(device, queries, keys, offsets):
        seen[device].append(sum(np.tri(queries, keys, offset).sum() for offset in offsets.ravel()))

    def recording(arrays, options):
        sizes = arrays["query"].shape[-3], arrays["key"].shape[-3]
        jax.debug.callback(count, jax.lax.axis_index("sequence"), *sizes, arrays["query_offset"])
        return forward(arrays, options)

    forward = portable.forward
    monkeypatch.setattr(portable, "forward", recording)
    x = np.ones((1, 64, 1, 8), np.float32)
    jax.block_until_ready(jax.jit(functools.partial(in_a_ring, is_causal=True, **options))(x, x, x))
    return np.array(seen)


def test_causal_work_is_equal_on_all_devices_at_every_hop(monkeypatch):
    pairs = visible_pairs(monkeypatch)
    assert pairs.sum() == 64 * 65 / 2 and (np.sort(pairs) == np.sort(pairs[0])).all()


def test_window_takes_only_the_hops_that_it_reaches(monkeypatch):
    assert visible_pairs(monkeypatch, local_window_size=16).shape == (4, 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": np.zeros(1, np.float32)}, ValueError, "takes no bias, mask or dropout, but got bias"),
        ({"dropout_rate": 0.1}, ValueError, "but got dropout_rate"),
        ({"causal": True}, TypeError, "unexpected keyword argument 'causal'"),
        ({"segment_ids": jnp.zeros((1, 8), jnp.uint32)}, TypeError, "int32 or narrower in ring_attention"),
    ],
)
def test_refusals(options, error, message):
    x = np.ones((1, 8, 1, 4), np.float32)
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(in_a_ring, **options), x, x, x)


def test_axes_out_of_the_meshs_order_are_refused():
    mesh, x = programs.mesh_of(jax.devices("cpu"), "manual", a=2, b=2), np.ones((8, 1, 4), np.float32)
    local = functools.partial(jax_fmha.ring_attention, axis_name=("b", "a"))
    with pytest.raises(ValueError, match="in the mesh's order"):
        jax.shard_map(local, mesh=mesh, in_specs=jax.P(("b", "a")), out_specs=jax.P(("b", "a")))(x, x, x)


def test_beside_an_explicit_axis_with_no_check_of_what_varies():
    mesh, rows = (
        programs.mesh_of(jax.devices("cpu"), "explicit", data=2, sequence=2),
        jax.P("data", "sequence"),
    )
    x = np.random.default_rng(0).standard_normal((2, 8, 1, 4), np.float32)
    local = functools.partial(jax_fmha.ring_attention, axis_name="sequence", is_causal=True)
    with jax.set_mesh(mesh):
        attend = jax.shard_map(local, in_specs=ROWS, out_specs=ROWS, axis_names={"sequence"}, check_vma=False)
        got = jax.jit(attend)(*[jax.device_put(x, rows)] * 3)
    np.testing.assert_allclose(
        got, jax_fmha.attention(x, x, x, is_causal=True, precision="highest"), atol=1e-5
    )


def test_outside_shard_map_is_refused():
    x = np.ones((8, 1, 4), np.float32)
    with pytest.raises(ValueError, match=r"axes of an enclosing jax\.shard_map, \(\), .* but got 'x'"):
        jax_fmha.ring_attention(x, x, x, axis_name="x")


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("join", [list, jnp.stack])
@pytest.mark.slow_except("list")
def test_merging_gives_attention_over_all_keys(join):
    def in_parts(query, key, value, *, query_offset, **options):
        parts = [
            jax_fmha.attention(
                query, key[:, first:end], value[:, first:end], query_offset=query_offset - first, **options
            )
            for first, end in ((0, 9), (9, 30))
        ]
        return jax_fmha.merge_attention(*(join(list(results)) for results in zip(*parts, strict=True)))

    case = small(24, 30, is_causal=True, offset=-3)  # The first rows see no key, and the next only one part.
    assert not violations(case, case.inputs(), both_passes(case, case.inputs(), {}, None, in_parts))


@pytest.mark.parametrize(
    ("outputs", "residuals", "message"),
    [
        ([], [], "1 or more, but got 0 and 0"),
        (
            np.ones((2, 3, 1, 4), np.float32),
            np.ones((3, 3, 1)),
            "equally many parts, 1 or more, but got 2 and 3",
        ),
        (np.ones((2, 3, 1, 4), np.float32), np.ones((2, 1, 3)), r"residuals\[0\] must have shape \(3, 1\)"),
        ([np.ones((3, 1, n), np.float32) for n in (4, 5)], np.ones((2, 3, 1)), r"outputs\[1\] must be like"),
    ],
)
def test_merging_refuses_parts_that_do_not_fit(outputs, residuals, message):
    with pytest.raises(ValueError, match=message):
        jax_fmha.merge_attention(outputs, residuals)
