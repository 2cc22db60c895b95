"""Indexing and concatenating weights changes no value."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import QuantizedWeight, dequantize, quantize, quantized_matmul
from tests.quantized.weights import KINDS, by_definition, placed, random_weight
from tests.support.xla.programs import mesh_of

pytestmark = pytest.mark.usefixtures("strict_promotion")

assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)
concatenate = QuantizedWeight.concatenate
TABLE = np.linspace(-1, 1, 16)


def weight(*shape, format="nf4", dtype=np.float32, block_size=16):
    values = np.random.default_rng(shape).normal(size=shape).astype(dtype)
    return quantize(values, format, block_size=block_size)


def straddling(outputs):
    rng = np.random.default_rng(outputs)
    codes, scales = rng.integers(256, size=outputs * 12, dtype=np.uint8), rng.random(-(-outputs * 24 // 16))
    return QuantizedWeight.from_flat_blocks(
        codes, np.float32(scales), TABLE, shape=(outputs, 24), block_size=16
    )


def assert_joined(joined, weights):
    joined.check()
    assert_equal(by_definition(joined), np.concatenate([by_definition(w) for w in weights], -1))


def alike(kind, *shape, outputs):
    """Random weights that share a table and an input order."""
    weights = [random_weight(kind, *shape, n, seed=n) for n in outputs]
    common = {name: x for name in ("table", "input_order") if (x := getattr(weights[0], name)) is not None}
    return [dataclasses.replace(w, **common) for w in weights]


@pytest.mark.parametrize("kind", ["nf4", "uint8", "nvfp4", "int4+zeros+order"])
@pytest.mark.parametrize(
    "index", [1, -3, np.int64(2), (2, 1), np.s_[1:], np.s_[:, 0], np.array([2, 0])], ids=str
)
def test_index_is_as_for_an_array(kind, index):
    stack = random_weight(kind, 3, 2, 33, 5)
    part = jax.device_put(stack)[index]
    part.check()
    assert_equal(by_definition(part), by_definition(stack)[index])


def test_traced_index():
    stack = random_weight("int4+zeros+order", 3, 33, 5)
    assert_equal(jax.jit(lambda w, i: dequantize(w[i]))(stack, 2), dequantize(stack)[2])


@pytest.mark.parametrize("kind", ["nvfp4", "int4+zeros+order"])
def test_weights_stack_as_pytrees(kind):
    weights = [random_weight(kind, 33, 5, seed=seed) for seed in range(2)]
    stack = jax.tree.map(lambda *x: np.stack(x), *weights)
    stack.check()
    assert isinstance(stack, QuantizedWeight) and stack.nbytes == 2 * weights[0].nbytes
    assert_equal(by_definition(stack), np.stack([by_definition(w) for w in weights]))


def test_iteration_ends_with_the_stack():
    assert [w.shape for w in weight(3, 33, 5)] == [(33, 5)] * 3


@pytest.mark.parametrize(
    ("index", "error", "message"),
    [
        (3, IndexError, "within a stack of 3, but got 3"),
        (jnp.array([0, -4]), IndexError, "within a stack of 3"),
        ((0, 1), IndexError, "dequantize it first"),
        (..., TypeError, "an int, a slice or an array of ints"),
        (True, TypeError, "an int, a slice or an array of ints"),
    ],
    ids=str,
)
def test_bad_index(index, error, message):
    with pytest.raises(error, match=message):
        weight(3, 33, 5)[index]


def test_matmul_operator_names_the_remedy():
    with pytest.raises(TypeError, match=r"quantized_matmul\(x, w\)"):
        jnp.ones((2, 33)) @ weight(33, 5)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if "skew" not in kind])
def test_concatenation_of_each_kind(kind):
    weights = alike(kind, 2, 33, outputs=(5, 0, 8))
    assert_joined(concatenate(weights), weights)


def test_nvfp4_weights_keep_their_own_tensor_scales():
    weights = [
        quantize(np.float32(by_definition(random_weight("int8", 33, 5)) * x), "nvfp4") for x in (1, 1e-6)
    ]
    assert_joined(concatenate(weights), weights)


def test_traced_input_orders_that_differ_give_nan():
    first, second = (random_weight("int4+zeros+order", 33, 5, seed=seed) for seed in range(2))
    decoded = by_definition(jax.jit(concatenate)([first, second, first]))
    assert_equal(
        decoded, np.concatenate([by_definition(first), np.full((33, 5), np.nan), by_definition(first)], 1)
    )
    with pytest.raises(ValueError, match=r"weights\[1\] must have the input_order of weights\[0\]"):
        concatenate([first, second])


@pytest.mark.parametrize("kinds", [("int8", "int8+zeros"), ("int8+order", "int8")], ids=str)
def test_weights_with_other_arrays_are_refused(kinds):
    with pytest.raises(ValueError, match=r"weights\[1\] must have the arrays of weights\[0\].*in turn"):
        concatenate([random_weight(kind, 32, 4) for kind in kinds])


@pytest.mark.parametrize("outputs", [(2050, 3), (1500, 1001), (2049, 2063)], ids=str)
def test_padding_moves_to_the_end(outputs):
    weights = [weight(16, n, format="uint4") for n in outputs]
    joined, x = jax.jit(concatenate)(weights), jnp.eye(16)
    assert_joined(joined, weights)
    np.testing.assert_allclose(quantized_matmul(x, joined), dequantize(joined), atol=1e-2)


def test_blocks_that_straddle_outputs():
    weights = [straddling(4), straddling(6), straddling(3)]
    assert_joined(concatenate(weights), weights)
    with pytest.raises(ValueError, match=r"weights\[0\] must end with a whole block"):
        concatenate(weights[::-1])


def test_traced_tables_that_differ_give_nan():
    first, second = weight(16, 3, format=TABLE), weight(16, 4, format=TABLE**3)
    decoded = dequantize(jax.jit(concatenate)([first, second]))
    assert_equal(decoded[:, :3], dequantize(first))
    assert np.isnan(decoded[:, 3:]).all()
    with pytest.raises(ValueError, match=r"weights\[1\] must have the table of weights\[0\]"):
        concatenate([first, second])


@pytest.mark.parametrize(
    ("shape", "options", "trait"),
    [
        ((32, 4), {"format": "fp4"}, "format"),
        ((31, 4), {}, "shape before the outputs"),
        ((1, 32, 4), {}, "shape before the outputs"),
        ((32, 4), {"block_size": 32}, "block size"),
        ((32, 4), {"dtype": np.float16}, "dtype"),
    ],
)
def test_unlike_weights_are_refused(shape, options, trait):
    with pytest.raises(ValueError, match=rf"weights\[1\] must have the {trait} of weights\[0\].*in turn"):
        concatenate([weight(32, 4), weight(*shape, **options)])


def test_only_a_list_of_weights_is_taken():
    with pytest.raises(ValueError, match="at least one weight"):
        concatenate([])
    with pytest.raises(TypeError, match="a list of QuantizedWeights"):
        concatenate(weight(2, 32, 4))
    with pytest.raises(TypeError, match=r"weights\[1\] must be a QuantizedWeight"):
        concatenate([weight(32, 4), np.ones((32, 4))])


@pytest.mark.parametrize("kind", ["nf4", "nvfp4", "int4+zeros+order"])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("axes", [(None, "model"), ("model", None)], ids=["outputs", "inputs"])
@pytest.mark.slow_except("nf4")
def test_concatenation_of_sharded_weights(kind, mode, axes):
    mesh, weights = mesh_of(jax.devices("cpu"), mode, model=2), alike(kind, 64, outputs=(4, 10))
    joined = concatenate([placed(w, mesh, *axes) for w in weights])
    assert_joined(joined, weights)
    assert not joined.codes.is_fully_replicated


@pytest.mark.parametrize(
    ("mode", "axes"),
    [("auto", ("model", None, None)), ("explicit", (None, None, "model"))],
    ids=["stack", "outputs"],
)
@pytest.mark.slow
def test_index_of_a_sharded_stack(mode, axes):
    stack, mesh = random_weight("int4+zeros+order", 4, 64, 6), mesh_of(jax.devices("cpu"), mode, model=2)
    for index in (1, np.s_[2:], np.array([3, 0])):
        assert_equal(by_definition(placed(stack, mesh, *axes)[index]), by_definition(stack)[index])
