"""A state dict may hold a `LinearGeneral` or an `Einsum` in floats, as those of 0.1.0 all do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.flax import load_file

from jax_fmha import from_state_dict, to_state_dict
from jax_fmha.flax import QuantizedKernel, quantize_model
from tests.flax.stored_model import X, make_model, make_optimizer, step
from tests.support.compare import assert_close, assert_same
from tests.support.paths import ROOT

pytestmark = pytest.mark.usefixtures("float32_matmuls")


@pytest.fixture(scope="module")
def stored():
    return load_file(ROOT / "tests/data/model_of_0_1_0.safetensors")


def under(prefix, state_dict):
    return {name.removeprefix(prefix): x for name, x in state_dict.items() if name.startswith(prefix)}


def restored(state_dict, make=lambda: make_model(nnx.Rngs(1))):
    model = nnx.eval_shape(make)
    nnx.update(model, from_state_dict(state_dict, like=nnx.state(model)))
    return model


def test_model_of_0_1_0_opens_whole(stored):
    state_dict = under("model.", stored)
    model = restored(state_dict)
    assert_same(to_state_dict(nnx.state(model)), state_dict)
    assert {type(model.attention.query.kernel), type(model.mix.kernel)} == {nnx.Param}
    assert_close(model.features(X), stored["features"], of_largest=1e-5)  # Not in float16.
    assert_close(nnx.jit(lambda model: model(X))(model), stored["y"], of_largest=2e-3)


def test_restored_state_merges_with_the_abstract_graph(stored):
    graph, like = nnx.split(nnx.eval_shape(lambda: make_model(nnx.Rngs(1))))
    model = nnx.merge(graph, from_state_dict(under("model.", stored), like=like))
    assert_close(model.features(X), stored["features"], of_largest=1e-5)


def test_training_of_0_1_0_goes_on(stored):
    def make():
        model = make_model(nnx.Rngs(1))
        return {"model": model, "optimizer": make_optimizer(model)}

    state_dict = {name: x for name, x in stored.items() if "." in name}
    both = restored(state_dict, make)
    assert_same(to_state_dict(nnx.state(both)), state_dict)
    step(**both)
    assert both["optimizer"].step[...] == 2
    assert not np.array_equal(both["model"].up.lora_b[...], stored["model.up.lora_b"])


def test_like_without_variables_is_refused_with_the_remedy(stored):
    like = nnx.to_pure_dict(nnx.state(nnx.eval_shape(lambda: make_model(nnx.Rngs(1)))))
    with pytest.raises(TypeError, match=r"kernel must be a QuantizedWeight.*quantize_model's filter"):
        from_state_dict(under("model.", stored), like=like)


def test_adapters_of_0_1_0_alone(stored):
    model = nnx.eval_shape(lambda: make_model(nnx.Rngs(1)))
    adapters = {name: x for name, x in under("model.", stored).items() if "lora" in name}
    nnx.update(model, from_state_dict(adapters, like=nnx.state(model, nnx.LoRAParam)))
    assert_same(to_state_dict(nnx.state(model, nnx.LoRAParam)), adapters)


def test_quantized_projections_are_restored_with_every_entry(stored):
    state = jax.tree.map(jnp.zeros_like, nnx.state(nnx.eval_shape(lambda: make_model(nnx.Rngs(0)))))
    state_dict = to_state_dict(state)
    found = restored(state_dict)
    assert type(found.attention.out.kernel) is QuantizedKernel
    assert_same(nnx.state(found), state)
    with pytest.raises(ValueError, match=r"must have the key 'mix\.lora_a'"):
        restored({name: x for name, x in state_dict.items() if not name.startswith("mix.lora")})
    with pytest.raises(ValueError, match=r"mix\.kernel must have shape \(2, 16, 12\), but .* \(16, 24\)"):
        restored(under("model.", stored) | {"mix.kernel": np.ones((16, 24), np.float32)})


def test_stacked_float_kernel_gets_its_axis_names_back():
    names = {"out_sharding": ("heads", "width", "embed"), "eager_sharding": False}

    def make(convert):
        @nnx.vmap(transform_metadata={nnx.PARTITION_NAME: "layers"})
        def block(key):
            layer = nnx.LinearGeneral((2, 8), 4, axis=(-2, -1), kernel_metadata=names, rngs=nnx.Rngs(key))
            return convert(nnx.Sequential(layer))

        return block(jax.random.split(jax.random.key(0), 3))

    floats = nnx.state(make(lambda model: model))
    assert_same(nnx.state(restored(to_state_dict(floats), lambda: make(quantize_model))), floats)
