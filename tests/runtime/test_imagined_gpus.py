"""What XLA's real GPU compiler makes of our programs, for four imagined H100s. This needs no GPU."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.xla import programs

BOTH = {"forward": 1, "backward": 1}


def typed(mesh, shape, *spec, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))


def trained(function, operands, d_output):
    """The compiled program of both passes."""

    def both_passes(operands, d_output):
        output, pull_back = jax.vjp(function, *operands)
        return output, pull_back(d_output)

    return jax.jit(both_passes).lower(operands, d_output).compile()


def attend(*operands):
    return jax_fmha.attention(*operands, is_causal=True)


def with_dropout(*operands):
    return jax_fmha.attention(*operands, dropout_rate=0.1, dropout_rng=jax.random.key(0))


@pytest.mark.parametrize("mode", ["auto", "explicit", "manual"])
@pytest.mark.parametrize("sizes", [{"data": 4}, {"model": 4}, {"data": 2, "model": 2}], ids="-".join)
@pytest.mark.parametrize("name", ["gqa", "mqa", "shared-bias-and-dropout"])
# Data and tensor parallelism together, on each kind of mesh axis.
@pytest.mark.slow_except("gqa-data-model")
def test_sharded_attention_has_no_gather_and_no_copy(name, sizes, mode):
    mesh = programs.mesh_of(programs.imagined_h100s(), mode, **sizes)
    batch, heads = (axis if axis in sizes else None for axis in ("data", "model"))
    query = typed(mesh, (8, 1024, 16, 128), batch, None, heads)
    key = (
        typed(mesh, (8, 1024, 1, 128), batch)
        if name == "mqa"
        else typed(mesh, (8, 1024, 4, 128), batch, None, heads)
    )
    operands, function, is_summed = [query, key, key], attend, name == "mqa" and heads
    if name == "shared-bias-and-dropout":
        operands, function, is_summed = [*operands, typed(mesh, (16, 1024, 1024), heads)], with_dropout, batch
    if mode == "manual":
        specs = tuple(x.sharding.spec for x in operands)
        function = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=specs[0])
    text = trained(function, operands, query).as_text()
    assert programs.passes(text) == BOTH
    assert set(programs.collectives(text)) == ({"all-reduce"} if is_summed else set())
    assert not programs.copied_operands(text)


def test_axes_of_any_name_gather_nothing():
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=2, y=2)
    for spec in (("x",), (None, None, ("x", "y")), ("y", None, "x")):
        x = typed(mesh, (8, 1024, 16, 128), *spec)
        text = trained(attend, [x] * 3, x).as_text()
        assert not programs.collectives(text) and not programs.copied_operands(text)


def test_a_copy_would_be_noticed():
    x = typed(programs.mesh_of(programs.imagined_h100s(), "auto", x=1), (8, 16, 16, 128))
    text = trained(lambda query, key, value: attend(query.swapaxes(1, 2), key, value), [x] * 3, x).as_text()
    assert len(programs.copied_operands(text)) == 2


def moved_arrays(text, least):
    """The instructions, fused or not, that copy, cut, join or transpose at least so many values."""
    moves = "copy|slice|dynamic-slice|dynamic-update-slice|concatenate|transpose|pad|fusion"
    found = re.findall(rf"= \(?\w+\[([\d,]+)\][^=]*? ({moves})\(", text)
    return [name for dims, name in found if math.prod(map(int, dims.split(","))) >= least]


def projected(storage, key_heads, lengths=None):
    """Attention as a function of its stored operands, and their shapes but for the batch."""
    layout = "BNTH" if "BNTH" in storage else "BTNH"
    options = {"is_causal": True, "layout": layout}
    options |= dict.fromkeys(("query_seq_lengths", "key_value_seq_lengths"), lengths)
    function, heads = functools.partial(jax_fmha.attention, **options), (16, key_heads, key_heads)
    if "qkv" in storage:
        function, heads = (
            functools.partial(jax_fmha.qkv_attention, key_heads=key_heads, **options),
            [sum(heads)],
        )
    return function, [(n, 1024, 128) if layout == "BNTH" else (1024, n, 128) for n in heads]


@pytest.mark.parametrize("storage", ["qkv", "BNTH", "qkv+BNTH"])
@pytest.mark.parametrize("name", ["mha", "gqa", "lengths", "auto", "explicit"])
@pytest.mark.slow_except("lengths")
def test_other_storage_moves_nothing(name, storage):
    """The last two shard the batch."""
    mode = "explicit" if name == "explicit" else "auto"
    mesh = programs.mesh_of(programs.imagined_h100s(), mode, x=4 if name == mode else 1)
    lengths = np.arange(32) * 30 if name == "lengths" else None
    function, shapes = projected(storage, 16 if name == "mha" else 4, lengths)
    operands = [typed(mesh, (32, *shape), "x") for shape in shapes]
    text = trained(function, operands, typed(mesh, jax.eval_shape(function, *operands).shape, "x")).as_text()
    assert programs.passes(text) == BOTH and not programs.copied_operands(text)
    assert not programs.collectives(text) and not moved_arrays(text, 8 * 1024 * 4 * 128)


def test_a_move_would_be_noticed():
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=1)
    qkv, d_output = (typed(mesh, (8, 1024, heads, 128)) for heads in (12, 4))
    text = trained(lambda x: attend(*jnp.split(x, 3, -2)), [qkv], d_output).as_text()
    assert {"slice", "concatenate"} <= set(moved_arrays(text, 8 * 1024 * 4 * 128))


def one_head(*operands):
    return attend(*(x[:, None] for x in operands))[:, 0]


# The function, and the batch dims of the query, the key and the value.
MAPPED = {
    "shared-keys": (jax.vmap(attend, (0, None, None)), (4, 2), (2,), (2,)),
    "shared-query": (jax.vmap(attend, (None, 0, 0)), (2,), (4, 2), (4, 2)),
    "nested": (jax.vmap(jax.vmap(attend, (None, 0, None)), (0, None, None)), (4, 2), (3, 2), (2,)),
    "head-by-head": (jax.vmap(jax.vmap(one_head, 1, 1)), (4,), (4,), (4,)),
}


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_copies_no_operand(name):
    function, *batches = MAPPED[name]
    mesh = programs.mesh_of(programs.imagined_h100s(), "auto", x=1)
    operands = [typed(mesh, (*batch, 1024, 8, 64)) for batch in batches]
    text = trained(function, operands, typed(mesh, jax.eval_shape(function, *operands).shape)).as_text()
    assert programs.passes(text) == BOTH and not programs.copied_operands(text)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize(("inputs", "outputs"), [(None, "model"), ("model", None)])
def test_sharded_weight_is_not_copied_and_needs_one_reduction_at_most(inputs, outputs, mode):
    mesh = programs.mesh_of(programs.imagined_h100s(), mode, data=2, model=2)
    weight = jax.eval_shape(lambda: jax_fmha.quantize(jnp.zeros((4096, 8192), jnp.float16), "nf4"))
    weight = jax.tree.map(
        lambda a: typed(mesh, a.shape, *(inputs, outputs) * (a.ndim == 2), dtype=a.dtype), weight
    )
    x, bias = typed(mesh, (4, 8, 4096), "data", None, inputs), typed(mesh, (8192,), outputs)
    text = jax.jit(jax_fmha.quantized_matmul).lower(x, weight, bias).compile().as_text()
    assert programs.kernel_calls(text) == {"product": 1}
    assert programs.collectives(text) == ({"all-reduce": 1} if inputs else {})
    assert not programs.copied_operands(text, slice(1, 3))


@functools.cache
def compiled_ring(devices):
    mesh = programs.mesh_of(programs.imagined_h100s(), "manual", sequence=devices)
    query, key = (typed(mesh, (1, 8192 * devices, heads, 128), None, "sequence") for heads in (32, 8))
    local = functools.partial(jax_fmha.ring_attention, axis_name="sequence", is_causal=True)
    ring = jax.shard_map(
        local, mesh=mesh, in_specs=jax.P(None, "sequence"), out_specs=jax.P(None, "sequence")
    )
    return trained(ring, [query, key, key], query)


def test_ring_computes_while_keys_travel():
    text = compiled_ring(4).as_text()
    assert set(programs.collectives(text)) == {"collective-permute"}
    loops = [
        re.search(rf"^{re.escape(name)} .*?^}}", text, re.M | re.S)[0]
        for name in re.findall(r"body=(%[\w.-]+)", text)
    ]
    assert len(loops) == 3  # The forward, shift and backward passes.
    for loop in loops:
        events = re.findall(r"collective-permute-(start|done)\(|custom_call_target=\"(jax_fmha)", loop)
        order = [start_or_done or kernel for start_or_done, kernel in events]
        transfers = order.count("start")
        assert transfers and order == ["start"] * transfers + ["jax_fmha"] + ["done"] * transfers
