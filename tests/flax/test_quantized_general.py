"""A quantized `LinearGeneral` or `Einsum` does what Flax's own does with the decoded kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import AxisType

from jax_fmha.flax import (
    QuantizedEinsum,
    QuantizedLinear,
    QuantizedLinearGeneral,
    make_attention_fn,
    quantize_model,
)
from tests.flax.test_quantized_layer_contract import OPTIONS, placed, precisions
from tests.support.compare import assert_close, assert_same
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("float32_matmuls")

# With this table a block of -1, 0 and 1 is stored exactly, however the kernel is folded. Sums are exact too.
EXACT = np.resize([-1.0, 0.0, 1.0], 16)


def integers(key, shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(len(shape)).integers(-1, 2, shape), dtype)


def inputs(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def general(*sizes, **options):
    options = {"kernel_init": integers, "bias_init": integers} | options
    return nnx.LinearGeneral(*sizes, rngs=nnx.Rngs(0), **options)


def einsum(*arguments, **options):
    return nnx.Einsum(*arguments, kernel_init=integers, bias_init=integers, rngs=nnx.Rngs(0), **options)


def converted(layer, format=EXACT, **options):
    return quantize_model(nnx.Sequential(nnx.clone(layer)), format, **options).layers[0]


def adapted(layer):
    """A quantized copy, whose adapter is then added to `layer`'s own kernel."""
    ours = converted(layer, lora_rank=2, lora_alpha=4, rngs=nnx.Rngs(0))
    for factor in (ours.lora_a, ours.lora_b):
        factor.set_value(integers(None, factor.shape))
    layer.kernel[...] += ours.folding.unfold(2 * ours.lora_a[...] @ ours.lora_b[...])
    return ours


def called(layer, x, **arguments):
    return nnx.jit(lambda layer, x: layer(x, **arguments))(layer, x)


def matmuls(function, *arguments):
    return str(jax.make_jaxpr(function)(*arguments)).count("jax_fmha_quantized_product")


# Each has the layer, the shape of x, and that of the weight.
FORMS = {
    "heads": (lambda: general(8, (3, 4)), (2, 5, 8), (8, 12)),
    "out": (lambda: general((3, 4), 8, axis=(-2, -1)), (2, 5, 3, 4), (12, 8)),
    "unsorted": (lambda: general((4, 4), (2, 3), axis=(-1, 0)), (4, 5, 4), (16, 6)),
    "batch_axis": (lambda: general(8, (3, 4), axis=2, batch_axis={0: 2, 1: 3}), (2, 3, 8, 5), (2, 3, 8, 12)),
    "vector": (lambda: general(8, 6, use_bias=False), (8,), (8, 6)),
    "qkv": (lambda: einsum("btd,ndh->btnh", (3, 8, 4), (3, 4)), (2, 5, 8), (8, 12)),
    "merged": (lambda: einsum("bnh,nhd->bd", (3, 4, 8), (8,)), (5, 3, 4), (12, 8)),
    "ellipsis": (lambda: einsum("... d, dh -> ... h", (8, 6)), (2, 5, 8), (8, 6)),
    "experts": (lambda: einsum("ecd,edf->ecf", (3, 8, 6), (3, 6)), (3, 5, 8), (3, 8, 6)),
    "shuffled": (lambda: einsum("hten,fnegh->gtfe", (2, 4, 3, 5, 4), (30,)), (4, 6, 3, 4), (3, 16, 10)),
    "ellipses": (lambda: einsum("...cd,...df->...cf", (2, 3, 8, 6)), (2, 3, 5, 8), (2, 3, 8, 6)),
}


@pytest.mark.slow_except("out", "batch_axis", "qkv", "shuffled")
@pytest.mark.parametrize("name", FORMS)
def test_each_form_is_one_matmul(name):
    make, shape, stored = FORMS[name]
    theirs, x = make(), inputs(*shape)
    ours = adapted(theirs)
    assert ours.kernel.shape == stored and matmuls(ours, x) == 1

    @nnx.jit
    def both_passes(layer):
        y, pull_back = jax.vjp(layer, jnp.asarray(x))
        return y, pull_back(jnp.asarray(inputs(*y.shape)))

    assert_same(both_passes(ours), both_passes(theirs))
    kept = {name: x for name, x in vars(theirs).items() if not name.startswith(("_", "kernel", "bias"))}
    assert {name: getattr(ours, name) for name in kept} == kept


def test_blocks_run_along_the_contracted_dims():
    theirs = einsum("btd,ndh->btnh", (2, 16, 3))
    theirs.kernel[...] *= 4.0 ** np.arange(6).reshape(2, 1, 3)  # Exact only with a scale for each output.
    assert_same(called(converted(theirs), inputs(1, 2, 16)), theirs(inputs(1, 2, 16)))


@pytest.mark.parametrize(
    ("equation", "shape", "is_fused"),
    [
        ("xyz,xyw->wzx", (3, 8, 5), True),
        ("ecf,edf->ecd", (3, 5, 6), False),
        ("ecd,edf->cf", (3, 5, 8), False),
        ("ecd,edf->ef", (3, 5, 8), False),
        ("ecd,edf->ecf", (1, 5, 8), False),
        ("edd,edf->ef", (3, 8, 8), False),
    ],
    ids=["renamed", "transposed", "experts summed", "rows summed", "broadcast", "diagonal"],
)
@pytest.mark.slow_except("renamed", "transposed", "broadcast")
def test_another_einsum_in_a_call(equation, shape, is_fused):
    theirs, x = einsum("ecd,edf->ecf", (3, 8, 6)), inputs(*shape)
    ours = adapted(theirs)
    assert matmuls(lambda x: ours(x, equation), x) == is_fused
    assert_same(called(ours, x, einsum_str=equation), theirs(x, equation))


def test_layers_that_are_no_matmul_or_are_tied_stay():
    forms = ("btd,d->btd", (8,)), ("btd,d->bt", (8,)), ("bd,dd->bd", (8, 8)), ("bd,dhk->bh", (8, 2, 2))
    others = [einsum(*form) for form in forms] + [general(8, 8), einsum("bd,hd->bh", (8, 8))]
    others[-1].kernel = others[-2].kernel
    others += [
        general(8, 8, param_dtype=jnp.complex64),
        type("Own", (nnx.Einsum,), {})("a,ab->b", (8, 8), rngs=nnx.Rngs(0)),
    ]
    shared = general(8, 8)
    layers = quantize_model(nnx.Sequential(*others, shared, shared), EXACT).layers
    assert all(new is old for new, old in zip(layers, others, strict=False))
    assert type(layers[-1]) is QuantizedLinearGeneral and layers[-1] is layers[-2]
    assert layers[-1].bias is shared.bias


def doubled_einsum(*arguments, **keywords):
    return 2 * jnp.einsum(*arguments, **keywords)


GENERAL_OPTIONS = OPTIONS | {
    "dot_general_cls": {"dot_general_cls": lambda: OPTIONS["dot_general"]["dot_general"]},
    "einsum_op": {"einsum_op": doubled_einsum},
}


@pytest.mark.slow_except("wider result", "dot_general", "promote_dtype", "einsum_op")
@pytest.mark.parametrize("name", GENERAL_OPTIONS)
def test_options_are_honoured(name):
    options, x = GENERAL_OPTIONS[name], inputs(5, 3, 4) * 9
    if name == "einsum_op":
        theirs = einsum("bnh,dnh->bd", (8, 3, 4), (8,), **options)
    else:
        theirs = general((3, 4), 8, axis=(1, 2), **options)
    assert_same(called(converted(theirs, lora_rank=2, rngs=nnx.Rngs(0)), x), theirs(x))


def test_precision_metadata_and_attributes_are_kept():
    theirs = general(8, (3, 4), precision="high", kernel_metadata={"tag": "k"}, bias_metadata={"tag": "b"})
    theirs.role = "query"
    ours = QuantizedLinearGeneral(theirs, EXACT, lora_rank=2, rngs=nnx.Rngs(0))
    assert (ours.kernel.tag, ours.bias.tag, ours.role) == ("k", "b", "query")
    assert list(precisions(jax.make_jaxpr(ours)(inputs(2, 8)))) == [(lax.Precision.HIGH,) * 2] * 3


def test_filter_sees_each_layer_itself_with_the_sizes_of_its_matmul():
    def make():
        linear = nnx.Linear(8, 6, rngs=nnx.Rngs(0))
        return nnx.Sequential(FORMS["out"][0](), FORMS["qkv"][0](), FORMS["ellipsis"][0](), linear)

    model, seen = make(), {}

    def choose(path, layer):
        seen[path[1]] = layer.in_features, layer.out_features, layer.use_bias
        return layer is not model.layers[0]

    quantize_model(model, EXACT, filter=choose, lora_rank=2, rngs=nnx.Rngs(0))
    assert seen == {0: (12, 8, True), 1: (8, 12, True), 2: (8, 6, False), 3: (8, 6, True)}
    assert [*map(type, model.layers)] == [
        nnx.LinearGeneral,
        QuantizedEinsum,
        QuantizedEinsum,
        QuantizedLinear,
    ]
    assert model.layers[0].in_features == (3, 4) and not hasattr(model.layers[1], "in_features")
    fewer = quantize_model(make(), EXACT, filter=nnx.Linear, lora_rank=2, rngs=nnx.Rngs(0))
    assert type(fewer.layers[1]) is nnx.Einsum
    assert_same(fewer.layers[3].lora_a, model.layers[3].lora_a)


@pytest.mark.slow_except("after stacking")
@pytest.mark.parametrize("when", ["before stacking", "after stacking"])
def test_stacked_layers(when):
    convert = functools.partial(quantize_model, format=EXACT, lora_rank=2, rngs=None)

    def make(sign):
        block = nnx.Sequential(einsum("ecd,def->ecf", (8, 3, 8), (3, 8)))
        block.layers[0].kernel[...] *= sign
        return block

    signs, x = np.float32([1, -1]), inputs(3, 5, 8)
    theirs = nnx.vmap(make)(signs)
    if when == "before stacking":
        ours = nnx.vmap(lambda sign: convert(make(sign), rngs=nnx.Rngs(0)))(signs)
    else:
        ours = convert(nnx.clone(theirs), rngs=nnx.Rngs(0))
    scan = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    run = nnx.jit(lambda stack: (scan(x, stack), nnx.vmap(lambda block: block(x))(stack)))
    assert_same(run(ours), run(theirs))
    with pytest.raises(ValueError, match=r"use nnx\.vmap or nnx\.scan over a stack"):
        ours(x)


def attention(width=16, **options):
    return nnx.MultiHeadAttention(2, width, decode=False, rngs=nnx.Rngs(0), **options)


def test_attention_trains_only_its_adapters_and_biases():
    theirs, x = attention(kernel_init=integers), inputs(2, 5, 16) / 8
    ours = converted(theirs, lora_rank=2, rngs=nnx.Rngs(0))
    loss = nnx.jit(nnx.value_and_grad(lambda layer: jnp.sin(layer(x)).sum()))
    (found, gradients), (expected, through_kernels) = loss(ours), loss(theirs)
    assert_close(found, expected, rtol=1e-5)
    for name in ("query", "key", "value", "out"):
        assert set(gradients[name]) == {"bias", "lora_a", "lora_b"}
        a = getattr(ours, name).lora_a[...]
        through_b = a.T @ through_kernels[name]["kernel"][...].reshape(16, 16)
        assert_close(gradients[name]["lora_b"][...], through_b, of_largest=1e-4)


@pytest.mark.slow_except("float32")
@pytest.mark.parametrize("cache", ["float32", "bfloat16"])
def test_decoding_writes_a_cache_of_any_dtype(cache):
    theirs, x = attention(kernel_init=integers), inputs(2, 3, 16) / 16
    ours = converted(theirs, dtype=jnp.bfloat16)
    ours.init_cache(x.shape, cache)
    step = nnx.jit(lambda layer, x: layer(x, decode=True))
    y = jnp.concatenate([step(ours, x[:, i : i + 1]) for i in range(3)], 1)
    assert y.dtype == jnp.bfloat16
    assert_close(y, called(theirs, x, mask=np.tri(3, dtype=bool)[None, None]), of_largest=2**-6)


@pytest.mark.parametrize("own", [None, jnp.bfloat16])
def test_attention_itself_keeps_its_dtype(own):
    seen = []

    def attend(query, key, value, **options):
        seen.append({x.dtype for x in (query, key, value)})
        return query

    theirs, x = attention(dtype=own, attention_fn=attend), jnp.ones((1, 2, 16), jnp.float16)
    nnx.eval_shape(lambda: theirs(x))
    assert nnx.eval_shape(lambda: converted(theirs, dtype=jnp.float16)(x)).dtype == jnp.float16
    assert seen[0] == seen[1]


def test_attention_on_a_gpu_reads_the_codes_in_place():
    def make():
        layer = attention(256, dtype=jnp.bfloat16, attention_fn=make_attention_fn())
        return quantize_model(layer, "nf4")

    graph, state = nnx.split(nnx.eval_shape(make))
    sharding = jax.sharding.SingleDeviceSharding(programs.imagined_h100s()[0])
    arguments = state, jax.ShapeDtypeStruct((2, 8, 256), jnp.bfloat16)
    arguments = jax.tree.map(lambda x: x.update(sharding=sharding), arguments)
    text = jax.jit(lambda state, x: nnx.merge(graph, state)(x)).lower(*arguments).compile().as_text()
    calls = re.findall(r'custom_call_target="jax_fmha_([a-z]+)', text)
    assert sorted(calls) == ["attention"] + ["quantized"] * 4
    assert set(re.findall(r"= u8\[(?:1,)*128,256\]\S* ([a-z-]+)\(", text)) - {"bitcast"} == {"parameter"}
    assert not re.search(r"(bf16|f32)\[(256,256|256,2,128|2,128,256)\]", text)


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), (AxisType[kind],) * 2, devices=jax.devices("cpu"))


# The einsum, the kernel's shape and axes, x's shape and axes, and the axes of the codes.
SHARDED = {
    "heads": ("btd,ndh->btnh", (4, 32, 8), ("model", None, None), (2, 3, 32), ("data",), (None, "model")),
    "minor": ("btd,dnh->btnh", (32, 3, 8), (None, None, "model"), (2, 3, 32), ("data",), (None, "model")),
    "both": ("btd,dnh->btnh", (32, 4, 8), (None, "model", "data"), (2, 3, 32), (), (None, "model")),
    "rows": (
        "bnh,nhd->bd",
        (4, 8, 6),
        ("model", None, "data"),
        (2, 4, 8),
        (None, "model"),
        ("model", "data"),
    ),
    "minor rows": ("bnh,nhd->bd", (4, 8, 6), (None, "model"), (2, 4, 8), ("data", None, "model"), ("model",)),
    "experts": ("ecd,def->ecf", (32, 2, 8), (None, "data", "model"), (2, 3, 32), (), ("data", None, "model")),
}


@pytest.mark.slow_except("minor and Explicit")
@pytest.mark.parametrize(("name", "kind"), [("rows", "Auto"), *((name, "Explicit") for name in SHARDED)])
def test_sharding_goes_to_the_merged_dims(name, kind):
    equation, shape, axes, x_shape, x_axes, expected = SHARDED[name]
    bias = tuple(shape[equation.split(",")[1].index(c)] for c in equation.split(">")[1] if c in "nhdef")
    mesh, x = mesh_of(kind), inputs(*x_shape)
    plain = einsum(equation, shape, bias)
    adapter = adapted(plain)
    with jax.set_mesh(mesh):

        def make():
            layer = einsum(equation, shape, bias, kernel_metadata={"out_sharding": axes})
            return converted(layer, block_size=16, lora_rank=2, lora_alpha=4, rngs=nnx.Rngs(0))

        for ours in (nnx.jit(make)(), make()):
            assert placed(ours.kernel.codes, mesh, *expected)
            assert ours.kernel.out_sharding[: len(expected)] == expected
        nnx.update(ours, jax.device_put(jax.device_get(nnx.state(adapter, nnx.LoRAParam)), jax.P()))
        spread = jax.device_put(x, jax.P(*x_axes))
        y, d_x = nnx.jit(lambda f, x: (f(x), jax.grad(lambda x: f(x).sum())(x)))(ours, spread)
        if kind == "Explicit":
            assert placed(called(ours, spread, out_sharding=jax.P("model")), mesh, "model")
    assert_same((y, d_x), (plain(x), jax.grad(lambda x: plain(x).sum())(x)))
    if kind == "Explicit" and name in ("heads", "minor"):
        assert placed(y, mesh, "data", None, *(axes[equation.split(",")[1].index(c)] for c in "nh"))


def test_logical_names_and_a_shard_that_would_cut_a_block():
    rules = ("heads", None), ("width", "model"), ("embed", "data")
    metadata = {"out_sharding": ("heads", "width", "embed"), "sharding_rules": rules}
    mesh, x = mesh_of("Explicit"), inputs(2, 3, 32)
    with jax.set_mesh(mesh):
        theirs = einsum("bnh,nhd->bd", (3, 32, 8), kernel_metadata=metadata)
        ours = converted(theirs, block_size=32)
        assert ours.kernel.out_sharding == ("width", "embed") and placed(
            ours.kernel.codes, mesh, None, "data"
        )
        assert_same(called(ours, x), called(theirs, x, out_sharding=jax.P()))


@pytest.mark.parametrize("axes", [(None, "model", None), (None, None, "model")], ids=["first", "second"])
def test_shard_map_takes_shards_of_the_first_merged_dim(axes):
    x, options = inputs(3, 16), {"use_bias": False}
    with jax.set_mesh(mesh_of("Auto")):
        graph, state = nnx.split(
            converted(general(16, (4, 8), kernel_metadata={"out_sharding": axes}, **options))
        )
        run = jax.shard_map(
            lambda state: nnx.merge(graph, state)(x),
            in_specs=(nnx.get_partition_spec(state),),
            out_specs=jax.P(*axes),
        )
        if axes[1]:
            assert_same(jax.jit(run)(state), general(16, (4, 8), **options)(x))
        else:
            with pytest.raises(ValueError, match=r"merged dims \(4, 8\) must be sharded along the first"):
                jax.jit(run)(state)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: quantize_model(general(8, 8)), TypeError, "use QuantizedLinearGeneral"),
        (lambda: QuantizedEinsum(general(8, 8)), TypeError, r"must be an nnx\.Einsum, but got LinearGeneral"),
        (
            lambda: QuantizedEinsum(einsum("bd,d->bd", (8,))),
            ValueError,
            "must multiply by a matrix.* bd,d->bd",
        ),
        (lambda: converted(general(8, 8), lora_rank=2), ValueError, "rngs must be an nnx.Rngs"),
        (lambda: converted(general(8, 8, axis=2))(inputs(2, 8)), ValueError, r"must have the axes \(2,\)"),
        (lambda: converted(general((2, 4), 8, axis=(0, 1)))(inputs(4, 2)), TypeError, "contracting dim"),
        (lambda: converted(einsum("a,ab->b", (8, 8)))(inputs(8), "a,ab"), ValueError, "two operands and a"),
        (
            lambda: converted(einsum("a,ab->b", (8, 8)), implementation="cuda")(inputs(8), "b,ab->a"),
            ValueError,
            "b,ab->a .* needs the decoded weight",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
