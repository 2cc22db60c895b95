"""When an override is on: blocks, threads, imports and JAX's caches."""

import concurrent.futures
import inspect
import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pytest
from flax import linen, nnx
from jax.nn import dot_product_attention

import jax_fmha
from jax_fmha._override.frameworks import TARGETS
from tests.support.paths import ROOT

X = np.ones((1, 4, 2, 8), np.float32)


def attend(x):
    return dot_product_attention(x, x, x)


def is_fused(function=attend):
    """The lambda keeps `make_jaxpr` from caching."""
    return "jax_fmha_attention" in str(jax.make_jaxpr(lambda x: function(x))(X))


def on_another_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def state_of_libraries():
    functions = dot_product_attention, linen.dot_product_attention, nnx.dot_product_attention
    return [(x.__code__, x.__kwdefaults__, dict(vars(x))) for x in functions], list(sys.meta_path)


@pytest.fixture(autouse=True)
def libraries_are_left_as_they_were():
    before = state_of_libraries()
    yield
    assert state_of_libraries() == before
    assert not is_fused()


@pytest.mark.parametrize(
    "cached",
    [jax.jit, jax.checkpoint, eqx.filter_jit, nnx.jit, lambda f: lambda x: jax.lax.cond(True, f, f, x)],
    ids=["jit", "checkpoint", "equinox", "nnx", "cond"],
)
@pytest.mark.parametrize("first", [False, True])
def test_no_cache_serves_a_stale_trace(cached, first):
    function = cached(lambda x: attend(x))
    for is_on in (first, not first, first):
        with jax_fmha.override() if is_on else jax.named_scope("plain"):
            assert is_fused(function) == is_on


def test_compiled_call_follows_the_override_and_is_traced_once_for_each_state():
    traces = []

    @jax.jit
    def function(x):
        traces.append(is_fused())
        return x + traces[-1]

    for _ in range(2):
        assert function(0) == 0
        with jax_fmha.override():
            assert function(0) == 1
        started = jax_fmha.override().start()
        try:
            assert function(0) == on_another_thread(lambda: function(0)) == 1
        finally:
            started.stop()
    assert traces == [False, True]


def test_making_one_changes_nothing():
    before = state_of_libraries()
    unused = jax_fmha.override()
    unused.stop()
    assert (state_of_libraries(), is_fused()) == (before, False)


def test_exception_ends_the_block():
    with pytest.raises(ZeroDivisionError), jax_fmha.override():
        assert is_fused()
        _ = 1 / 0


def test_nested_blocks_each_report_their_own_calls():
    with jax_fmha.override() as outer:
        with jax_fmha.override() as inner, outer:
            assert is_fused()
        assert is_fused()
    assert [call.count for x in (outer, inner) for call in x.report().taken] == [2, 1]


def test_block_applies_to_its_own_thread_and_outlasts_another_threads():
    with jax_fmha.override() as fused:
        assert not on_another_thread(is_fused)
        assert on_another_thread(jax_fmha.override()(is_fused))
        assert not fused.report().taken
        assert is_fused()


def test_started_overrides_stop_in_any_order_and_leave_a_block_on():
    first, second = jax_fmha.override().start().start(), jax_fmha.override().start()
    try:
        first.stop()
        assert on_another_thread(is_fused)
        assert (len(first.report().taken), len(second.report().taken)) == (0, 1)
        with jax_fmha.override():
            second.stop()
            assert is_fused()
    finally:
        first.stop(), second.stop()


def test_layer_follows_the_block_wherever_it_was_built():
    def build():
        return nnx.MultiHeadAttention(
            2, 8, dropout_rate=0.1, deterministic=True, decode=False, rngs=nnx.Rngs(0)
        )

    before = nnx.eval_shape(build)
    with jax_fmha.override():
        within = nnx.eval_shape(build)
        assert nnx.graphdef(within) == nnx.graphdef(before)
        assert "jax_fmha_attention" in str(jax.make_jaxpr(lambda layer: layer(X))(before))
    assert "jax_fmha_attention" not in str(jax.make_jaxpr(lambda layer: layer(X))(within))


def test_signature_stays():
    before = inspect.signature(linen.dot_product_attention)
    with jax_fmha.override():
        assert inspect.signature(linen.dot_product_attention) == before


def test_function_that_the_program_replaced_is_left_with_a_warning(monkeypatch):
    monkeypatch.setattr(jax.nn, "dot_product_attention", jax_fmha.attention)
    with pytest.warns(UserWarning, match="leaves jax.nn.dot_product_attention as it is"), jax_fmha.override():
        assert not is_fused()


def test_report_names_the_line_the_operand_and_the_reason():
    with jax_fmha.override() as fused:
        assert "No attention was traced" in str(fused.report())
        jax.eval_shape(lambda: (attend(X), attend(X), attend(X.astype(np.int32))))
    line = f"{__file__}:{attend.__code__.co_firstlineno + 1}"
    taken, left = str(fused.report()).splitlines()
    assert taken == f"taken  jax.nn.dot_product_attention on float32[1, 4, 2, 8] at {line}, 2 times"
    assert left.startswith(
        f"left   jax.nn.dot_product_attention on int32[1, 4, 2, 8] at {line}: query must be"
    )


IMPORTED_LATER = """
import sys, types, warnings
import jax, numpy as np, jax_fmha

warnings.filterwarnings("error", "jax_fmha")
sys.meta_path.insert(0, types.SimpleNamespace(find_module=lambda *_: None))  # A finder of the old kind.
fused = jax_fmha.override().start()
x = np.ones((1, 4, 8), np.float32)
jax.eval_shape(jax.nn.dot_product_attention, x, x, x)
assert not {"flax", "keras", "equinox"} & sys.modules.keys()

import equinox, keras
from flax import linen, nnx

jax.eval_shape(linen.dot_product_attention, x, x, x)
jax.eval_shape(lambda: nnx.dot_product_attention(x, x, x, dropout_rate=0.1, deterministic=True))
jax.eval_shape(lambda: equinox.nn.MultiheadAttention(2, 8, key=jax.random.key(0))(x[0], x[0], x[0]))
keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x)
keras.layers.GroupQueryAttention(4, 2, 1, dropout=0.1)(x, x)
keras.layers.Attention()([x, x])
fused.stop()
assert type(linen.attention.__loader__) is type(linen.attention.__spec__.loader) is type(linen.__loader__)
assert linen.dot_product_attention.__code__.co_name == "dot_product_attention"
print(*(call.function for call in fused.report().taken))
"""


@pytest.mark.slow
def test_imports_no_framework_and_covers_those_imported_later():
    taken = subprocess.check_output([sys.executable, "-c", IMPORTED_LATER], cwd=ROOT, text=True)
    assert set(taken.split()) == {target.name for target in TARGETS}
