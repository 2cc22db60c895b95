"""With `score_mod` and `mask_mod`, JAX's transformations give what they give for the dense formula."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.compare import assert_close
from tests.support.xla import programs

BATCH, LENGTH, HEADS = 2, 11, 2
SHAPES = {"x": (BATCH, LENGTH, HEADS, 8), "table": (7, HEADS), "gates": (BATCH, LENGTH), "temperature": ()}


def arrays(seed, *batch):
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray(rng.standard_normal((*batch, *shape), np.float32)) for name, shape in SHAPES.items()
    }


def functions(a, first_example=0):
    def score_mod(score, b, h, p, j):
        gate = jax.nn.softplus(a["gates"][first_example + b, j])
        return score * a["temperature"] * gate + 2 * a["table"][jnp.clip(j - p + 3, 0, 6), h]

    return {
        "score_mod": score_mod,
        "mask_mod": lambda b, h, p, j: (j <= p + h) | (a["gates"][first_example + b, j] > 0.5),
    }


def ours(a, implementation=None, **options):
    return jax_fmha.attention(
        a["x"], a["x"], a["x"], **functions(a, **options), precision="highest", implementation=implementation
    )


def dense(a):
    scores = jnp.einsum("btnh,bsnh->bnts", a["x"], a["x"], precision="highest") * 8**-0.5
    cells = [x.ravel() for x in jnp.indices(scores.shape)]
    score_mod, mask_mod = map(jax.vmap, functions(a).values())
    scores = jnp.where(mask_mod(*cells), score_mod(scores.ravel(), *cells), -jnp.inf).reshape(scores.shape)
    return jnp.einsum("bnts,bsnh->btnh", jax.nn.softmax(scores), a["x"], precision="highest")


def gradient(f):
    return jax.grad(lambda a: sum(jnp.sin(x).sum() for x in jax.tree.leaves(f(a))))


def mapped(f, name):
    return lambda a: jax.vmap(lambda d: f(a | {name: a[name] + d}))(arrays(2, 3)[name])


TRANSFORMATIONS = {
    "vmap-of-grad-over-a-table": lambda f: mapped(gradient(f), "table"),
    "grad-of-vmap-over-a-table": lambda f: gradient(mapped(f, "gates")),
    "jvp": lambda f: lambda a: jax.jvp(f, (a,), (arrays(1),))[1],
    "vmap-of-grad": lambda f: mapped(gradient(f), "x"),
    "checkpoint": lambda f: gradient(jax.checkpoint(f, policy=jax_fmha.checkpoint_policy)),
    "scan-over-tables": lambda f: gradient(
        lambda a: jax.lax.scan(
            lambda x, t: (f(a | {"x": x, "table": t}), None), a["x"], jnp.stack([a["table"]] * 2)
        )[0]
    ),
    "gradient-penalty": lambda f: gradient(gradient(f)),
}


close = functools.partial(assert_close, rtol=1e-4, of_largest=1e-4)


@pytest.fixture
def attend(implementation):
    """In float32, which the stand-in's usual atom does not take."""
    return functools.partial(ours, implementation=implementation.replace("ampere", "fma"))


@pytest.mark.parametrize("name", TRANSFORMATIONS)
@pytest.mark.slow_except("vmap-of-grad-over-a-table")
def test_matches_the_dense_formula(name, attend):
    close(*(jax.jit(TRANSFORMATIONS[name](f))(arrays(0)) for f in (attend, dense)))


def test_each_head_of_a_vmap_has_its_own_gradient_of_a_shared_table():
    def loss(table, x):
        return jnp.sin(jax_fmha.attention(x, x, x, score_mod=lambda s, b, h, p, j: s + table[j] + h)).sum()

    table, heads = arrays(0)["gates"][0], arrays(0)["x"][:, :, :1]
    each = jax.jit(jax.grad(loss))
    close(jax.vmap(each, (None, 0))(table, heads), jnp.stack([each(table, x) for x in heads]))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.slow_except("xla-True")
def test_a_shard_can_add_its_place(check_vma, cpu_implementation):
    def local(a):
        return ours(a, cpu_implementation.replace("ampere", "fma"), first_example=jax.lax.axis_index("data"))

    mesh = programs.mesh_of(jax.devices("cpu"), "manual", data=BATCH)
    specs = dict.fromkeys(SHAPES, jax.P()) | {"x": jax.P("data")}
    sharded = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=jax.P("data"), check_vma=check_vma)
    with jax.default_device("cpu"):
        close(*(jax.jit(gradient(f))(arrays(0)) for f in (sharded, dense)))


@pytest.mark.slow_except("xla")
def test_export_with_a_table_of_symbolic_size(attend):
    shapes = {"x": "b, t, ...", "gates": "b, t", "table": None, "temperature": None}
    exported = jax.export.export(
        jax.jit(gradient(attend)),
        platforms=[jax.config.jax_default_device or jax.export.default_export_platform()],
        disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS,
    )(*jax.export.symbolic_args_specs((arrays(0),), (shapes,)))
    reloaded = jax.export.deserialize(exported.serialize())
    close(reloaded.call(arrays(0)), jax.jit(gradient(dense))(arrays(0)))
