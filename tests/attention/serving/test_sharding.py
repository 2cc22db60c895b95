"""A step with its heads sharded, and what XLA's GPU compiler does with a donated pool."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.attention.mixes import FP8, INT8, Mix, mix_violations
from tests.support.xla import programs

PAGES, TOKENS, EXAMPLES, LAYERS = 9973, 96, 8, 3


def step(pools, query, new, table, lengths, starts, scale):
    """With one pool, it is latent."""
    layout = {"page_table": table, "lengths": lengths, "query_starts": starts}
    pools = [jax_fmha.write_pages(x, new, scale=scale, **layout) for x in pools]
    values = {"value_pages": pools[1]} if pools[1:] else {"value_pages": None, "value_dim": 512}
    output = jax_fmha.paged_attention(query, pools[0], key_scale=scale, value_scale=scale, **values, **layout)
    return pools, output


def scanned_step(pools, query, new, table, *rest):
    """The layers share each pool, in which each has its own range of pages."""

    def layer(carry, number):
        pools, output = step(*carry, new, table + number * (PAGES // LAYERS), *rest)
        return (pools, carry[1].at[..., : output.shape[-1]].add(output)), None

    return jax.lax.scan(layer, (pools, query), jnp.arange(LAYERS))[0]


def compiled_step(function, mode, dtype, kind):
    mesh = programs.mesh_of(programs.imagined_h100s(), mode, x=1 if mode == "one" else 4)
    key_heads, dim = (1, 576) if kind == "latent" else (8, 128)

    def array(shape, dtype, heads=None):
        sharded = heads is not None and shape[heads] > 1
        spec = jax.P(*[None] * (heads % len(shape)), "x") if sharded else jax.P()
        return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, spec))

    rows = (EXAMPLES, 1) if kind == "padded" else (TOKENS,)
    pool = array((PAGES, 16, key_heads, dim), dtype, -2)
    operands = (
        [pool] * (1 if kind == "latent" else 2),
        array((*rows, 64, dim), "bfloat16", -2),
        array((*rows, key_heads, dim), "bfloat16", -2),
        array((EXAMPLES, 64), "int32"),
        array((EXAMPLES,), "int32"),
        None if kind == "padded" else array((EXAMPLES + 1,), "int32"),
        None if dtype == "bfloat16" else array((key_heads,), "float32", -1),
    )
    shard_bytes = math.prod(pool.sharding.shard_shape(pool.shape)) * pool.dtype.itemsize
    return jax.jit(function, donate_argnums=0).lower(*operands).compile(), shard_bytes, len(operands[0])


@pytest.mark.parametrize("mode", ["one", "auto", "explicit"])
@pytest.mark.parametrize(
    ("function", "dtype", "kind"),
    [
        (step, "bfloat16", "padded"),
        (step, FP8, "flat"),
        (step, "bfloat16", "latent"),
        (scanned_step, INT8, "padded"),
        (scanned_step, "bfloat16", "flat"),
        (scanned_step, FP8, "latent"),
    ],
)
@pytest.mark.slow_except(f"step-{FP8}-flat")
def test_a_donated_pool_is_never_copied(function, dtype, kind, mode):
    compiled, shard_bytes, pools = compiled_step(function, mode, dtype, kind)
    text, memory = compiled.as_text(), compiled.memory_analysis()
    assert programs.kernel_calls(text) == {"forward": 1}
    assert memory.alias_size_in_bytes == pools * shard_bytes
    assert memory.temp_size_in_bytes < shard_bytes
    of_pools = re.findall(rf"= \(?\w+\[(?:\d+,)*(?:{PAGES}|{PAGES * 16}),[^=]*? ([a-z-]+)\(", text)
    assert of_pools.count("scatter") == pools
    assert not {x.removesuffix("-start") for x in of_pools} & {"copy", "convert", *programs.COLLECTIVES}
    # Auto axes split the heads only as far as the pool has them, so they gather a latent call's queries.
    assert not programs.collectives(text) or (mode, kind) == ("auto", "latent")


MIXES = {
    "8bit": Mix(((1, 40), (0, 5), (9, 30)), 3, (8, 4), stored=(FP8, INT8), scales="heads", sinks=True),
    "few-key-heads": Mix(((1, 40), (9, 30)), 8, (8, 2), stored=(INT8, FP8), scales="heads"),
    "latent": Mix(((2, 40), (5, 30)), 8, (8, 1), value_dim=8, latent=True, scales="scalar"),
}


def placed(mesh, x, axis):
    is_sharded = x is not None and x.ndim > axis and x.shape[axis] % 4 == 0
    return jax.device_put(x, jax.NamedSharding(mesh, jax.P(*[None] * axis, "x") if is_sharded else jax.P()))


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", MIXES)
@pytest.mark.slow_except("xla-8bit-explicit")
@pytest.mark.exhaustive_for("few-key-heads", "xla-latent")
def test_sharded_heads(name, mode, cpu_implementation):
    mix, mesh = MIXES[name], programs.mesh_of(jax.devices("cpu"), mode, x=4)
    _, (query, key, value, *rest), options = mix.call()
    scales = {name: placed(mesh, options.pop(name), 0) for name in ("key_scale", "value_scale")}

    def attend(query, pools, scales):
        return jax_fmha.paged_attention(
            query, *pools, *rest, **options, **scales, implementation=cpu_implementation
        )

    def d_query(d_output, query, *others):
        return jax.vjp(lambda x: attend(x, *others), query)[1](d_output)[0]

    operands = placed(mesh, query, 1), (placed(mesh, key, 2), placed(mesh, value, 2)), scales
    results = {"output": jax.jit(attend)(*operands)}
    if cpu_implementation == "xla":
        results["d_query"] = jax.jit(d_query)(placed(mesh, mix.step.d_output, 1), *operands)
    assert not mix_violations(mix, results)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_writes_to_sharded_heads(mode):
    mesh, rng = programs.mesh_of(jax.devices("cpu"), mode, x=4), np.random.default_rng(0)
    pool, new, scale = (
        np.zeros((6, 2, 4, 3), np.int8),
        rng.normal(size=(5, 4, 3)),
        np.float32([1, 2, 3, 4]) / 50,
    )
    layout = {"page_table": np.arange(6).reshape(2, 3), "lengths": [3, 6], "query_starts": [0, 1, 4]}
    found = jax_fmha.write_pages(
        placed(mesh, pool, 2), placed(mesh, new, 1), scale=placed(mesh, scale, 0), **layout
    )
    np.testing.assert_array_equal(found, jax_fmha.write_pages(pool, new, scale=scale, **layout))
    assert found.sharding.shard_shape(found.shape) == (6, 2, 1, 3)


@pytest.mark.slow_except("xla")
def test_a_flat_batch_on_each_device(cpu_implementation):
    mix, mesh = MIXES["8bit"], programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    _, (query, *pools, table, lengths), options = mix.call()

    @jax.jit
    @jax.shard_map(mesh=mesh, out_specs=jax.P("x"))
    def attend(query, starts):
        given = options | {"query_starts": starts, "implementation": cpu_implementation}
        return jax_fmha.paged_attention(query, *pools, table, lengths, **given)

    both = np.concatenate([query, query]), np.concatenate([0 * mix.step.starts, mix.step.starts])
    empty, output = np.split(
        np.asarray(attend(*jax.device_put(both, jax.NamedSharding(mesh, jax.P("x"))))), 2
    )
    assert not empty.any() and not mix_violations(mix, {"output": output})


def test_a_flat_batch_is_not_sharded_over_its_examples():
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", x=2)
    _, (*rest, table, lengths), options = MIXES["latent"].call()
    with pytest.raises(ValueError, match="flat batch can be sharded only over its heads, but page_table"):
        jax_fmha.paged_attention(
            *rest, jax.device_put(table, jax.NamedSharding(mesh, jax.P("x"))), lengths, **options
        )
