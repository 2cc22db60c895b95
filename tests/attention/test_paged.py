"""`paged_attention` gives what `attention` would on the gathered cache, whatever the unused pages hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support.accuracy import violations
from tests.support.attention import paging
from tests.support.attention.case import Case
from tests.support.backends import UnderJax
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

cache = functools.partial(Case, head_dim=16, heads=(4, 2), batch=(3,), lengths="k", is_causal=True)


def paged_violations(case, page_size, backend):
    case, backend = backend.fit(case)
    inputs = case.inputs()
    operands, options = paging.paged(case, inputs, page_size)
    results = backend.forward(case, jax_fmha.paged_attention, *operands, **options)
    return violations(case, inputs, results, **paging.as_contiguous(case))


@pytest.mark.parametrize(
    ("case", "page_size"),
    [
        (cache(1, 640, batch=(6,), window=(200, 0), softcap=2.5, alibi=True, sinks=True), 16),
        (cache(200, 480, lengths="qk", window=(100, 0), batch=(2,)), 48),
        (cache(4, 768, head_dim=128, heads=(4, 1), batch=(1,)), 256),
        (cache(7, 400, head_dim=21, value_dim=6, mask="bts", batch=(2, 2)), 80),
        (cache(150, 256, head_dim=64, batch=()), 16),
        (cache(30, 32, heads=(8, 2), bias="nts", dropout=0.2), 32),
        (cache(2, 192, head_dim=300, heads=(2, 1), batch=(1,)), 16),
    ],
    ids=str,
)
# Decoding, and chunked prefill.
@pytest.mark.slow_except("1x640x16", "200x480x16")
def test_tokens_and_chunks(case, page_size, backend):
    assert not paged_violations(case, page_size, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [16, 48, 128, 1536])
@pytest.mark.parametrize("queries", [1, 5, 700])
def test_a_models_sizes(queries, page_size):
    assert not paged_violations(cache(queries, 3072, head_dim=128, heads=(8, 2)), page_size, UnderJax("cuda"))


SMALL = cache(3, 48, dtype="float16", batch=(4,))
(QUERY, KEY_PAGES, VALUE_PAGES, TABLE, LENGTHS), _ = paging.paged(SMALL, SMALL.inputs(), 16)
OPERANDS = QUERY, KEY_PAGES, VALUE_PAGES, TABLE, LENGTHS


def small_violations(**results):
    return violations(SMALL, SMALL.inputs(), jax.tree.map(np.asarray, results), **paging.as_contiguous(SMALL))


def test_page_numbers_in_use_are_clamped(implementation):
    pools = [np.nan_to_num(x) for x in (KEY_PAGES, VALUE_PAGES)]
    attend = jax.jit(functools.partial(jax_fmha.paged_attention, implementation=implementation))
    wild = np.resize(paging.FAR, TABLE.shape)
    expected = attend(QUERY, *pools, wild.clip(0, len(KEY_PAGES) - 1), LENGTHS)
    np.testing.assert_array_equal(attend(QUERY, *pools, wild, LENGTHS), expected)


@pytest.mark.slow_except("xla")
def test_gradients_reach_the_pages(implementation):
    def attend(*operands):
        return jax_fmha.paged_attention(*operands, TABLE, LENGTHS, implementation=implementation)

    d_query, *d_pools = jax.jit(lambda *xs: jax.vjp(attend, *xs)[1](SMALL.inputs()[3]))(*OPERANDS[:3])
    real = (np.arange(48) < LENGTHS[:, None])[..., None, None]
    d_key, d_value = (np.asarray(x)[TABLE.clip(0, len(x) - 1)].reshape(4, 48, 2, 16) * real for x in d_pools)
    assert not small_violations(d_query=d_query, d_key=d_key, d_value=d_value)
    assert not np.asarray(d_pools[0])[np.isnan(KEY_PAGES)].any()


@pytest.mark.slow_except("xla")
def test_vmap_over_examples_and_over_layers(implementation):
    attend = functools.partial(jax_fmha.paged_attention, implementation=implementation)
    assert not small_violations(output=jax.vmap(attend, (0, None, None, 0, 0))(*OPERANDS))
    layers = (np.stack([np.zeros_like(x), x]) for x in OPERANDS[:3])
    assert not small_violations(output=jax.vmap(attend, (0, 0, 0, None, None))(*layers, TABLE, LENGTHS)[1])


SPECS = jax.P("data", None, "model"), *[jax.P(None, None, "model")] * 2, jax.P("data"), jax.P("data")


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.slow_except("xla-auto")
def test_sharded_over_examples_and_heads(mode, cpu_implementation):
    mesh = programs.mesh_of(jax.devices("cpu"), mode, data=2, model=2)
    operands = jax.device_put(OPERANDS, tuple(jax.NamedSharding(mesh, spec) for spec in SPECS))
    attend = functools.partial(jax_fmha.paged_attention, implementation=cpu_implementation)
    assert not small_violations(output=jax.jit(attend)(*operands))
    if cpu_implementation == "xla":
        d_query = jax.jit(lambda query, *rest: jax.vjp(lambda q: attend(q, *rest), query)[1](query)[0])(
            *operands
        )
        assert np.isfinite(d_query).all() and np.any(d_query)


@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("sizes", [{"data": 2, "model": 2}, {"x": 4}], ids="-".join)
def test_a_sharded_pool_is_read_where_it_lies(sizes, mode):
    mesh = programs.mesh_of(programs.imagined_h100s(), mode, **sizes)
    shapes = (8, 1, 32, 128), *[(999, 16, 8, 128)] * 2, (8, 256), (8,)
    specs = SPECS if "data" in sizes else (*[jax.P(None, None, "x")] * 3, jax.P(), jax.P())
    operands = [
        jax.ShapeDtypeStruct(
            shape, "bfloat16" if len(shape) == 4 else "int32", sharding=jax.NamedSharding(mesh, spec)
        )
        for shape, spec in zip(shapes, specs, strict=True)
    ]
    text = jax.jit(jax_fmha.paged_attention).lower(*operands).compile().as_text()
    assert programs.kernel_calls(text) == {"forward": 1}
    assert not programs.copied_operands(text, slice(1, 3))
    assert not programs.collectives(text) or (mode == "auto" and "data" in sizes), (
        "only then are queries gathered"
    )


@pytest.mark.parametrize("sizes", [{"data": 4}, {"model": 4}], ids="".join)
def test_a_whole_pool_with_few_heads_is_not_copied_under_auto_axes(sizes):
    whole = jax.NamedSharding(programs.mesh_of(programs.imagined_h100s(), "auto", **sizes), jax.P())
    shapes = (8, 1, 32, 128), *[(9999, 16, 2, 128)] * 2, (8, 256), (8,)
    operands = [
        jax.ShapeDtypeStruct(x, "bfloat16" if len(x) == 4 else "int32", sharding=whole) for x in shapes
    ]
    text = jax.jit(jax_fmha.paged_attention).lower(*operands).compile().as_text()
    assert not programs.copied_operands(text, slice(1, 3))


def test_a_table_may_be_far_longer_than_the_pool():
    query, pool = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((1024, 1, 64, 128), (20000, 16, 32, 128)))
    table, lengths = (jax.ShapeDtypeStruct(x, "int32") for x in ((1024, 2**16), (1024,)))
    assert jax_fmha.explain(query, pool, pool, page_table=table, lengths=lengths, device="sm_90").forward


def test_export_with_symbolic_batch_pool_and_table():
    shapes = jax.export.symbolic_args_specs(OPERANDS, ("b, ...", "p, ...", "p, ...", "b, m", "b"))
    exported = jax.export.export(
        jax.jit(jax_fmha.paged_attention),
        platforms=["cpu", "cuda"],
        disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS,
    )(*shapes)
    assert not small_violations(output=exported.call(*OPERANDS))


def test_empty_tables_and_queries(implementation):
    attend = functools.partial(jax_fmha.paged_attention, implementation=implementation)
    output = attend(QUERY, KEY_PAGES, VALUE_PAGES, TABLE[:, :0], LENGTHS)
    np.testing.assert_array_equal(output, np.zeros_like(QUERY))
    assert attend(QUERY[:, :0], *OPERANDS[1:]).shape == (4, 0, 4, 16)


def test_explain_takes_pages():
    explanation = jax_fmha.explain(*OPERANDS[:3], page_table=TABLE, lengths=LENGTHS, device="sm_90")
    assert any(".page_size = 16" in kernel.source for kernel in explanation.forward)
    assert not explanation.backward


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"key_pages": KEY_PAGES[:, :0], "value_pages": VALUE_PAGES[:, :0]},
            "page size of 1 or more",
        ),
        ({"key_pages": KEY_PAGES[0]}, r"key_pages must have shape \[pages, page_size, heads, head_dim\]"),
        ({"value_pages": VALUE_PAGES[:0]}, "value_pages must .* a page or more"),
        ({"value_pages": VALUE_PAGES[1:]}, "value_pages must have key_pages's pages and page size"),
        ({"value_pages": VALUE_PAGES.astype(jnp.bfloat16)}, "value_pages must have query's dtype"),
        ({"key_pages": KEY_PAGES[..., :8]}, "key_pages must have query's head dim"),
        ({"page_table": TABLE.astype(np.float32)}, "page_table must be an array of integers"),
        ({"page_table": TABLE[:3]}, r"page_table must broadcast to \[..., max_pages\]"),
        ({"query": QUERY[:, 0]}, r"one token for each example, give x\[:, None\]"),
        ({"page_table": [[0, 1], [2]]}, "rows padded to one length"),
        ({"page_table": 0}, "page_table must have shape"),
        ({"lengths": LENGTHS[:3]}, "lengths must broadcast to the batch dims"),
        ({"lengths": None}, "lengths must be an array of integers"),
        ({"is_causal": False}, "always causal"),
        ({"query_offset": 3}, "takes no query_offset"),
        ({"mask": np.ones((3, 16), bool)}, r"mask must broadcast to .*\(4, 4, 3, 48\)"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(changes, message):
    arguments = dict(
        zip(("query", "key_pages", "value_pages", "page_table", "lengths"), OPERANDS, strict=True)
    )
    with pytest.raises((TypeError, ValueError), match=message):
        jax_fmha.paged_attention(**arguments | changes)
