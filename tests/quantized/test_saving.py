"""Quantized weights through safetensors and Orbax, and the format version."""

import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from safetensors.flax import load_file, save_file

import jax_fmha
from jax_fmha import dequantize, from_state_dict, quantized_matmul, to_state_dict
from tests.quantized.weights import KINDS, by_definition, random_weight
from tests.support.compare import assert_same
from tests.support.paths import ROOT

VERSIONS = {version: ROOT / f"tests/data/format_version_{version}.safetensors" for version in (1, 2)}


def through_safetensors(state_dict, folder):
    save_file(state_dict, folder / "model.safetensors")
    return load_file(folder / "model.safetensors")


def through_orbax(state_dict, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "model", state_dict)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "model")


@pytest.fixture(params=[through_safetensors, through_orbax])
def reload(request, tmp_path):
    return lambda state_dict: request.param(state_dict, tmp_path)


def weights_of(version):
    saved = from_state_dict(load_file(VERSIONS[version]))
    return {name.removeprefix("weights."): w for name, w in saved.items() if name.startswith("weights.")}


@pytest.fixture
def weights():
    return weights_of(1) | weights_of(2)


@pytest.mark.parametrize(
    ("version", "formats"),
    [(1, {"dynamic8", "nf4", "int4", "uint8", "table"}), (2, {"fp8", "mxfp4", "nvfp4", "int4", "int8"})],
)
def test_each_version_still_opens(version, formats):
    arrays, weights = load_file(VERSIONS[version]), weights_of(version)
    assert {w.format for w in weights.values()} == formats
    for name, w in weights.items():
        np.testing.assert_array_equal(dequantize(w, "float32"), arrays[f"decoded.{name}"], strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_version_2_is_written_only_where_it_is_needed(kind):
    description = json.loads(
        np.asarray(to_state_dict(random_weight(kind, 40, 4))["jax_fmha_quantization"]).tobytes()
    )
    is_new = kind in ("fp8", "mxfp4", "nvfp4") or kind.endswith(("zeros", "order"))
    assert description["version"] == 1 + is_new


def test_a_bare_pytree_keeps_the_children_that_earlier_checkpoints_have(weights, tmp_path):
    """Orbax stores a None child too, and refuses a target with more or fewer."""
    children = "codes", "scales", "offsets", "table"
    old = weights_of(1)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "old", {k: {x: getattr(w, x) for x in children} for k, w in old.items()})
        checkpointer.save(tmp_path / "new", weights)
        checkpointer.wait_until_finished()
        assert_same(checkpointer.restore(tmp_path / "old", jax.tree.map(jnp.zeros_like, old)), old)
        assert_same(checkpointer.restore(tmp_path / "new", jax.tree.map(jnp.zeros_like, weights)), weights)


@pytest.mark.parametrize("kind", ["nvfp4", "int4+zeros+order"])
def test_a_weight_as_an_argument_of_an_exported_program(kind):
    w, x = random_weight(kind, 40, 4), np.eye(40, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        exported = jax.export.export(jax.jit(functools.partial(quantized_matmul, implementation="xla")))(x, w)
    np.testing.assert_array_equal(
        jax.export.deserialize(exported.serialize()).call(x, w), np.float32(by_definition(w))
    )


def test_a_lone_weight(reload, weights):
    assert_same(from_state_dict(reload(to_state_dict(weights["uint8"]))), weights["uint8"])


def test_a_tree_of_every_kind(reload, weights):
    tree = {
        "layers": list(weights.values()),
        "step": jnp.int32(3),
        "norm": jnp.ones(3, jnp.bfloat16),
        "no": None,
    }
    assert_same(from_state_dict(reload(to_state_dict(tree)), like=jax.eval_shape(lambda: tree)), tree)


def test_a_model_loads_into_an_abstract_one(reload):
    def make(seed):
        rngs = nnx.Rngs(seed)
        shared = nnx.Linear(32, 32, rngs=rngs)
        model = nnx.Sequential(shared, nnx.Dropout(0.5, rngs=rngs), shared)
        return jax_fmha.flax.quantize_model(model, "int8", lora_rank=2, rngs=rngs)

    model, restored = make(0), nnx.eval_shape(lambda: make(1))
    state_dict = reload(to_state_dict(nnx.state(model)))
    assert {"layers.0.kernel.codes", "layers.0.bias", "layers.0.lora_a"} < state_dict.keys()
    nnx.update(restored, from_state_dict(state_dict, like=nnx.state(restored)))
    assert_same(nnx.state(restored), nnx.state(model))
    np.testing.assert_array_equal(restored(jnp.ones((2, 32))), model(jnp.ones((2, 32))))


def test_a_newer_version_is_refused(reload, weights):
    state_dict = to_state_dict({"w": weights["nf4"]})
    description = json.loads(np.asarray(state_dict["w.jax_fmha_quantization"]).tobytes())
    assert description["version"] == 1
    state_dict["w.jax_fmha_quantization"] = jnp.frombuffer(json.dumps({"version": 3}).encode(), np.uint8)
    with pytest.raises(
        ValueError, match=r"w.jax_fmha_quantization has format version 3, .* up to 2; upgrade"
    ):
        from_state_dict(reload(state_dict))


def test_mismatches_are_named(weights):
    tree = {"w": weights["nf4"], "bias": np.ones(3, np.float32)}
    good = to_state_dict(tree)
    for state_dict, like, error, message in [
        ({k: x for k, x in good.items() if k != "w.table"}, None, ValueError, "the key 'w.table'"),
        (good | {"w.scales": good["bias"]}, None, ValueError, "w.scales must have shape"),
        (good, tree | {"more": 1.0}, ValueError, "the key 'more'"),
        (good, {"w": tree["w"]}, ValueError, r"has none for \['bias'\]"),
        (good, tree | {"bias": np.ones(4)}, ValueError, r"bias must have shape \(4,\), but .* \(3,\)"),
        (
            good,
            tree | {"w": np.ones(3)},
            TypeError,
            "w must be an array, but state_dict has a QuantizedWeight",
        ),
        ("model.safetensors", None, TypeError, "state_dict must be a mapping .* got str"),
    ]:
        with pytest.raises(error, match=message):
            from_state_dict(state_dict, like)
    with pytest.raises(ValueError, match=r"two give 'a\.b'"):
        to_state_dict({"a": {"b": 1.0}, "a.b": 2.0})


def test_wide_numpy_leaves_keep_their_digits():
    tree = {"step": np.int64(2**33 + 5), "rate": np.array([1 + 2**-40])}
    restored = jax_fmha.from_state_dict(jax_fmha.to_state_dict(tree), like=tree)
    assert (restored["step"], restored["rate"][0]) == (2**33 + 5, 1 + 2**-40)
