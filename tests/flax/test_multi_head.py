"""The two attention layers, against Flax's own and against a full pass."""

import dataclasses
import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import linen, nnx

import jax_fmha
from jax_fmha.flax import (
    MultiHeadAttention,
    MultiHeadDotProductAttention,
    attention_fn,
    make_attention_fn,
    quantize_model,
)
from tests.support.compare import assert_close, assert_same

pytestmark = pytest.mark.usefixtures("float32_matmuls")

LENGTH, HEADS, WIDTH = 8, 2, 16
TOKENS, MEMORY = np.random.default_rng(0).standard_normal((2, 2, LENGTH, WIDTH), np.float32)
IDS = np.int32([[0, 0, 0, 1, 1, 2, 2, 2], [-1, -1, 0, 0, 0, 0, 0, 0]])
DISTANCE = np.arange(LENGTH)[:, None] - np.arange(LENGTH)
SINKS = np.float32([0.5, -1])


def close(got, want):
    assert_close(got, want, atol=1e-5)


class Linen:
    """A layer with its state, behind the same interface as `Nnx`."""

    OURS, FLAX = MultiHeadDotProductAttention, linen.MultiHeadDotProductAttention

    def __init__(self, kind=OURS, room=LENGTH, **fields):
        self.layer = kind(HEADS, **fields)
        maker = self.FLAX(HEADS, **fields | {"attention_fn": linen.dot_product_attention})
        maker = maker.clone(deterministic=True)
        self.variables = jax.jit(maker.init)(jax.random.key(0), TOKENS[:, :room])

    def __call__(self, *inputs, jit=jax.jit, **options):
        def apply(variables, *inputs):
            rngs = {"dropout": jax.random.key(1)}
            return self.layer.apply(variables, *inputs, mutable="cache", rngs=rngs, **options)

        output, changed = jit(apply)(self.variables, *inputs)
        self.variables |= changed
        return output

    @property
    def cache(self):
        return self.variables["cache"]


class Nnx:
    OURS, FLAX = MultiHeadAttention, nnx.MultiHeadAttention

    def __init__(self, kind=OURS, room=LENGTH, decode=False, **fields):
        self.layer = kind(HEADS, WIDTH, decode=decode, rngs=nnx.Rngs(0), **fields)
        if decode:
            self.layer.init_cache(TOKENS[:, :room].shape)

    def __call__(self, *inputs, jit=nnx.jit, **options):
        return jit(lambda layer, *inputs: layer(*inputs, **options))(self.layer, *inputs)

    @property
    def cache(self):
        return nnx.to_pure_dict(nnx.state(self.layer, nnx.Cache))


both = pytest.mark.parametrize("make", [Linen, Nnx])


def eagerly(function):
    return function


def in_chunks(layer, ends=(4, 5), **options):
    return np.concatenate([layer(chunk, **options) for chunk in np.split(TOKENS, ends, 1)], 1)


@both
def test_matches_flax(make):
    fields = {"normalize_qk": True, "qkv_features": 8, "out_features": 5}
    fields |= {"num_kv_heads": 1} if make is Nnx else {}
    inputs, mask = (TOKENS, MEMORY[:, :6], MEMORY[:, 2:]), np.float32([1, 0, 1, 1, 0, 1]).reshape(1, 1, 1, 6)
    close(make(**fields)(*inputs, mask=mask), make(make.FLAX, **fields)(*inputs, mask=mask))


@both
def test_options_equal_flaxs_mask(make):
    ids = abs(IDS)
    mask = (ids[:, None, :, None] == ids[:, None, None]) & (DISTANCE >= 0) & (DISTANCE <= 2)
    found = make()(TOKENS, is_causal=True, segment_ids=ids, local_window_size=2)
    close(found, make(make.FLAX)(TOKENS, mask=mask))


@both
def test_single_query_is_at_position_zero_whatever_the_mask(make):
    mask = np.ones((1, 1, 1, LENGTH))
    found = make()(TOKENS[:, :1], MEMORY, mask=mask, is_causal=True)
    close(found, make(make.FLAX)(TOKENS[:, :1], MEMORY[:, :1]))


@both
def test_call_keeps_what_it_does_not_set(make):
    def check(query, key, value, *, is_causal, precision, **options):
        assert (is_causal, precision) == (True, "highest") and "input_positions" not in options
        return query

    layer = make(attention_fn=functools.partial(check, is_causal=True), precision="highest")
    layer(TOKENS, precision=None, input_positions=None)


@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("to_layer", [False, True])
def test_8_bit_precision_reaches_attention(api, to_layer, monkeypatch):
    found = []

    def attention(*args, **options):
        found.append(options["precision"])
        return jax_fmha.attention(*args, **options)

    def run(x):
        fields, options = ({"precision": "8bit"}, {})[:: 1 if to_layer else -1]
        fields["dtype"] = jnp.bfloat16
        if api == "linen":
            return Linen.OURS(HEADS, **fields).init_with_output(jax.random.key(0), x, **options)[0]
        return Nnx(**fields).layer(x, **options)

    monkeypatch.setattr("jax_fmha.flax._attention.attention", attention)
    assert jax.eval_shape(run, TOKENS).dtype == jnp.bfloat16 and found == ["8bit"]


def test_linen_captures_the_intermediates_that_flax_does():
    def captured(kind):
        layer = kind(HEADS, attention_fn=linen.dot_product_attention)
        variables = layer.init(jax.random.key(0), TOKENS)
        return layer.apply(variables, TOKENS, sow_weights=True, capture_intermediates=True)

    ours, theirs = (jax.eval_shape(functools.partial(captured, x)) for x in (Linen.OURS, Linen.FLAX))
    assert ours == theirs


@both
@pytest.mark.slow_except("Nnx")
def test_dropout_is_that_of_flaxs_layer_with_the_adapter(make):
    fields = {"dropout_rate": 0.5, "broadcast_dropout": False}
    dropped = make(**fields)(TOKENS, deterministic=False)
    close(dropped, make(make.FLAX, attention_fn=attention_fn, **fields)(TOKENS, deterministic=False))
    kept = make(**fields)(TOKENS, deterministic=True)
    close(kept, make(make.FLAX)(TOKENS))
    assert not np.allclose(dropped, kept, atol=0.01)


@both
@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.slow_except("False-Linen", "True-Nnx")
def test_further_results(make, decode):
    found = []
    make(make.FLAX, attention_fn=lambda *x, **_: found.extend(x) or x[0])(TOKENS, jit=eagerly)
    options = {"is_causal": True, "return_residual": True, "return_max_score": True}
    output, *others = make(decode=decode)(TOKENS, **options)
    assert output.shape == TOKENS.shape
    close(others, list(jax_fmha.attention(*found, **options)[1:]))


POSITIONAL = {
    "causal": {},
    "all": {
        "local_window_size": 3,
        "alibi_slopes": np.float32([1, 0.5]),
        "sinks": SINKS,
        "segment_ids": IDS,
        "mask": np.arange(LENGTH) != 4,
        "score_mod": lambda score, b, h, p, j: score + p * j % 3,
        "mask_mod": lambda b, h, p, j: p - j != 1,
    },
}


@both
@pytest.mark.parametrize("name", POSITIONAL)
@pytest.mark.slow_except("all")
def test_prefill_step_and_chunk_equal_the_full_pass(make, name):
    options = POSITIONAL[name]
    close(in_chunks(make(decode=True), **options), make()(TOKENS, is_causal=True, **options))


@pytest.mark.slow_except("xla")
def test_unfilled_part_of_the_cache_reaches_nothing(implementation):
    options = {"implementation": implementation.replace("ampere", "fma"), "local_window_size": 3}
    model = Nnx(decode=True)
    for variable in (model.layer.cached_key, model.layer.cached_value):
        variable[...] += jnp.nan
    close(
        in_chunks(model, **options),
        Nnx(Nnx.FLAX)(TOKENS, mask=((DISTANCE >= 0) & (DISTANCE <= 3))[None, None]),
    )


@both
def test_prefill_leaves_the_cache_that_flaxs_steps_do(make):
    ours, theirs = make(decode=True), make(make.FLAX, decode=True)
    ours(TOKENS[:, :2])
    for token in np.split(TOKENS[:, :2], 2, 1):
        theirs(token, jit=eagerly)
    close(ours.cache, theirs.cache)


def rotated(x, start):
    angles = (start + jnp.arange(x.shape[-3]))[:, None, None] * 0.5 ** jnp.arange(x.shape[-1] // 2)
    pairs = jax.lax.complex(*jnp.split(x, 2, -1)) * jnp.exp(1j * angles)
    return jnp.concatenate([pairs.real, pairs.imag], -1)


@both
@pytest.mark.slow_except("Linen")
def test_wrapper_gets_the_position_and_the_mask(make):
    def with_rope(query, key, value, *, query_offset=0, **options):
        return attention_fn(
            rotated(query, query_offset), rotated(key, 0), value, query_offset=query_offset, **options
        )

    def by_flax(query, key, value, mask, **_):
        return linen.dot_product_attention(rotated(query, 0), rotated(key, 0), value, mask=mask)

    kept = np.arange(LENGTH) != 2
    expected = make(make.FLAX, attention_fn=by_flax)(TOKENS, mask=kept & (DISTANCE >= 0))
    close(in_chunks(make(decode=True, attention_fn=with_rope), mask=kept), expected)


@both
@pytest.mark.slow_except("Nnx")
def test_fixed_options_combine_with_a_calls(make):
    fixed = make(decode=True, attention_fn=make_attention_fn(local_window_size=2))
    with pytest.raises(ValueError, match=r"local_window_size was given both .* give it once"):
        fixed(TOKENS, local_window_size=3)
    close(fixed(TOKENS, sinks=SINKS), make()(TOKENS, is_causal=True, local_window_size=2, sinks=SINKS))


class Block(nnx.Module):
    def __init__(self, is_fixed):
        self.sinks, self.scale = nnx.Param(jnp.asarray(SINKS)), nnx.Param(jnp.float32(0.3))
        self.table, self.is_fixed = nnx.Param(jnp.zeros((HEADS, LENGTH))), is_fixed
        function = make_attention_fn(**self.options() if is_fixed else {})
        self.layer = MultiHeadAttention(HEADS, WIDTH, decode=False, attention_fn=function, rngs=nnx.Rngs(0))

    def options(self):
        return {"sinks": self.sinks, "scale": self.scale, "score_mod": self.score_mod}

    def score_mod(self, score, b, h, p, j):
        return score + self.table[h, abs(p - j)]


@pytest.mark.slow
def test_variables_are_trained_as_options_of_a_call_or_fixed():
    def loss(block):
        return (block.layer(TOKENS, **{} if block.is_fixed else block.options()) ** 2).sum()

    given, fixed = (nnx.to_pure_dict(nnx.jit(nnx.grad(loss))(Block(x))) for x in (False, True))
    assert all(given[name].any() for name in ("sinks", "scale", "table"))
    close(given, fixed)


@pytest.mark.parametrize("dtype", [None, jnp.float32])
@pytest.mark.slow_except("None")
def test_cache_is_never_cast(dtype):
    layer = MultiHeadAttention(HEADS, WIDTH, dtype=jnp.bfloat16, decode=True, rngs=nnx.Rngs(0))
    layer.init_cache((2, 123, WIDTH), dtype)
    assert layer.cached_key.dtype == (dtype or jnp.bfloat16)
    traced = jax.jit(lambda layer, x: layer(x)).trace(layer, TOKENS)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "jax_fmha" in text and traced.out_info.dtype == jnp.bfloat16
    assert not [line for line in text.splitlines() if "stablehlo.convert" in line and "x123x" in line]


@pytest.mark.slow
def test_quantized_layer_decodes():
    full, decoding = Nnx(), Nnx(decode=True)
    for model in (full, decoding):
        quantize_model(model.layer, "int8", dtype=jnp.float16)
    assert_close(in_chunks(decoding), full(TOKENS, is_causal=True), of_largest=2e-3)  # Two float16 roundings.


@pytest.mark.parametrize("kinds", [(Linen.OURS, Linen.FLAX), (Linen.FLAX, Linen.OURS)], ids=["ours", "flax"])
def test_linen_checkpoint_loads_in_the_other_layer(kinds):
    class Model(linen.Module):
        kind: type

        @linen.compact
        def __call__(self, x):
            decoding = self.kind(HEADS, normalize_qk=True, decode=True)
            return self.kind(HEADS)(decoding(x))

    writer, reader = map(Model, kinds)
    saved = jax.jit(writer.init)(jax.random.key(0), TOKENS)
    blank = jax.jit(reader.init)(jax.random.key(0), TOKENS)
    assert_same(blank, saved)
    loaded = flax.serialization.from_bytes(
        jax.tree.map(np.zeros_like, blank), flax.serialization.to_bytes(saved)
    )
    close(*(x.apply(y, TOKENS[:, :1], mutable="cache") for x, y in ((reader, loaded), (writer, saved))))


def test_linen_layer_may_be_called_twice_and_lifted():
    class Model(linen.Module):
        kind: type

        @linen.compact
        def __call__(self, x):
            layer = linen.remat(self.kind)(HEADS)
            return layer(layer(x))

    close(*(jax.jit(Model(x).init_with_output)(jax.random.key(0), TOKENS) for x in (Linen.OURS, Linen.FLAX)))


@pytest.mark.parametrize("kinds", [(Nnx.OURS, Nnx.FLAX), (Nnx.FLAX, Nnx.OURS)], ids=["ours", "flax"])
def test_nnx_checkpoint_loads_in_the_other_layer(kinds, tmp_path):
    fields = {"normalize_qk": True, "num_kv_heads": 1, "decode": True}
    writer, reader = (kind(HEADS, WIDTH, rngs=nnx.Rngs(seed), **fields) for seed, kind in enumerate(kinds))
    for layer in (writer, reader):
        layer.init_cache(TOKENS.shape)
    writer(TOKENS[:, :1])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", nnx.state(writer))
        checkpointer.wait_until_finished()
        nnx.update(reader, checkpointer.restore(tmp_path / "state", nnx.state(reader)))
    close(reader(TOKENS[:, 1:2]), writer(TOKENS[:, 1:2]))


@both
def test_call_past_the_caches_end(make):
    layer = make(decode=True, room=5)
    with pytest.raises(ValueError, match="room for 5 tokens, but needs it for 8"):
        layer(TOKENS)
    assert np.isfinite(layer(TOKENS[:, :3])).all()
    with pytest.raises(ValueError, match="needs it for 6; make the cache"):
        layer(TOKENS[:, :3], jit=eagerly)
    assert np.isnan(layer(TOKENS[:, :3])).all()


def swallows(query, key, value, **_):
    return query


def forgets(query, key, value, *, query_offset=0, **options):
    return attention_fn(query, key, value, **options)


@dataclasses.dataclass
class Bad:
    message: str
    options: dict = dataclasses.field(default_factory=dict)
    function: object = attention_fn
    inputs: tuple = (TOKENS[:, :2],)


BAD = {
    "name": Bad("unknown option 'causal'; did you mean is_causal", {"causal": True}),
    "rope": Bad("for rotary embeddings, wrap", {"input_positions": np.arange(2)}),
    "mask": Bad("for a KV cache, the whole cache's", {"mask": np.tri(2)[None, None]}),
    "layout": Bad("takes no layout", {"layout": "BNTH"}),
    "dropout": Bad("give it to the layer's constructor", {"dropout_rate": 0.1}),
    "weights": Bad("use Flax's own attention_fn", {"sow_weights": True}),
    "lengths": Bad("leave key_value_seq_lengths out.*pad on the left", {"key_value_seq_lengths": [1, 2]}),
    "offset": Bad("leave query_offset out", {"query_offset": 3}),
    "segments": Bad("each of the cache's 8 positions", {"segment_ids": IDS[:, :2]}),
    "swallows": Bad("must name the argument query_offset", function=swallows),
    "forgets": Bad("a wrapper has dropped it", function=forgets),
    "cross": Bad("for cross-attention, use decode=False", inputs=(TOKENS[:, :2], MEMORY)),
    "batch": Bad(r"batch dims \(2,\), but the inputs have \(1,\)", inputs=(TOKENS[:1, :2],)),
}


@both
@pytest.mark.parametrize("bad", BAD.values(), ids=BAD)
def test_bad_call_leaves_the_cache_alone(make, bad):
    layer = make(decode=True, attention_fn=bad.function)
    with pytest.raises((TypeError, ValueError), match=bad.message):
        layer(*bad.inputs, jit=eagerly, **bad.options)
    assert layer.cache["cache_index"] == 0


@pytest.mark.parametrize(
    ("fields", "options", "message"),
    [
        ({}, {}, "give decode=True or False"),
        ({}, {"decode": True}, "call init_cache"),
        ({"dropout_rate": 0.1}, {"decode": False}, "give deterministic=True or False"),
        (
            {"dropout_rate": 0.1, "keep_rngs": False},
            {"decode": False, "deterministic": False},
            "give the call rngs",
        ),
        ({}, {"decode": False, "inputs_v": MEMORY}, "give it as inputs_k"),
    ],
)
def test_nnx_setting_is_missing(fields, options, message):
    with pytest.raises(ValueError, match=message):
        MultiHeadAttention(HEADS, WIDTH, rngs=nnx.Rngs(0), **fields)(TOKENS, **options)


def test_8_bit_cache_is_refused():
    layer = Nnx(decode=True).layer
    layer.init_cache(TOKENS.shape, jnp.int8)
    with pytest.raises(TypeError, match="use write_pages"):
        layer(TOKENS)
