"""Indexing and concatenating weights changes no value."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import QuantizedWeight, dequantize, quantize, quantized_matmul
from jax_fmha._quantized.formats.named import FORMATS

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
    assert_equal(dequantize(joined), np.concatenate([dequantize(w) for w in weights], -1))


@pytest.mark.parametrize("format", ["nf4", "uint8"])
@pytest.mark.parametrize(
    "index", [1, -3, np.int64(2), (2, 1), np.s_[1:], np.s_[:, 0], np.array([2, 0])], ids=str
)
def test_index_is_as_for_an_array(format, index):
    stack = weight(3, 2, 33, 5, format=format)
    assert_equal(dequantize(stack[index]), np.asarray(dequantize(stack))[index])


def test_traced_index():
    stack = weight(3, 33, 5)
    assert_equal(jax.jit(lambda w, i: dequantize(w[i]))(stack, 2), dequantize(stack)[2])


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


@pytest.mark.parametrize("format", FORMATS)
def test_concatenation_in_each_format(format):
    weights = [
        weight(2, 33, outputs, format=format, block_size=FORMATS[format].block_size or 16)
        for outputs in (5, 0, 8)
    ]
    assert_joined(concatenate(weights), weights)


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


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P(None, "model"), jax.P("model")], ids=str)
def test_concatenation_of_sharded_weights(kind, spec):
    mesh = jax.make_mesh((2,), ("model",), (kind,), devices=jax.devices("cpu")[:2])
    weights = [weight(64, n) for n in (4, 10)]
    placed = jax.tree.map(
        lambda x: jax.device_put(x, jax.NamedSharding(mesh, spec if x.ndim == 2 else jax.P())), weights
    )
    joined = concatenate(placed)
    assert_joined(joined, weights)
    assert not joined.codes.is_fully_replicated
