"""`quantize`, `dequantize` and the stored form, against the format's definition in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_fmha import QuantizedWeight, dequantize, quantize
from jax_fmha._quantized.formats.decode import decode
from jax_fmha._quantized.formats.named import FORMATS
from jax_fmha._quantized.layout import Layout
from jax_fmha._quantized.weight import Stored
from tests.support.arrays import normal
from tests.support.compare import assert_same

pytestmark = pytest.mark.usefixtures("strict_promotion")

# Unsorted, with duplicates, with no zero, and not peaking at 1.
OWN_TABLE = np.array([3, -20, 7, 7, 0.5, -1, 12, -9, 18, -4, 1.5, -14, -1, 5, 9, -2], np.float32)
EVERY_FORMAT = [*FORMATS, pytest.param(OWN_TABLE, id="table")]


def levels(w):
    """float64 `[in, out, codes]`: what each code would stand for at each place."""
    layout, codes = w.layout, np.arange(2**w.layout.bits)
    k, n = np.ogrid[: layout.inputs, : layout.outputs]
    block = (k + n * layout.skew % layout.block_size) // layout.block_size
    scales = np.asarray(w.scales, np.float64)[block, n][..., None]
    if w.offsets is not None:
        return codes * scales + np.asarray(w.offsets, np.float64)[block, n][..., None]
    return (codes - len(codes) // 2 if w.table is None else np.asarray(w.table, np.float64)) * scales


def by_definition(w):
    codes = np.asarray(w.codes)
    if w.layout.bits == 4:
        codes = np.stack([codes >> 4, codes & 15], 1).reshape(-1, codes.shape[1])
    return np.take_along_axis(levels(w), codes[: w.layout.inputs, : w.layout.outputs, None], -1)[..., 0]


@pytest.mark.parametrize(
    ("format", "dtype", "scale_dtype"),
    [
        ("dynamic8", "float16", "float16"),
        ("nf4", "bfloat16", "bfloat16"),
        ("fp4", "float32", "float32"),
        ("int8", "float16", "float32"),
        ("int4", "bfloat16", "float32"),
        ("uint8", "float32", "bfloat16"),
        ("uint4", "float16", "float16"),
        pytest.param(OWN_TABLE, "float16", "float32", id="table"),
    ],
)
class TestEachFormat:
    """One ragged shape, so that each format compiles once: 24 + 24 + 13 inputs."""

    @staticmethod
    def quantized(weight, format, dtype):
        return quantize(weight.astype(jnp.dtype(dtype)), format, block_size=24)

    def test_codes_are_nearest_and_decode_by_the_definition(self, format, dtype, scale_dtype):
        weight = (normal(61, 9) * 10.0 ** np.arange(-4, 5) + np.arange(9) % 2).astype(jnp.dtype(dtype))
        w = self.quantized(weight, format, dtype)
        assert (w.shape, w.dtype, w.scales.dtype, w.scales.shape) == ((61, 9), dtype, scale_dtype, (3, 9))
        exact, weight = by_definition(w), weight.astype(np.float64)
        np.testing.assert_array_equal(dequantize(w, "float32"), exact.astype(np.float32))
        np.testing.assert_array_equal(dequantize(w), exact.astype(np.float32).astype(w.dtype), strict=True)
        least_error = np.abs(levels(w) - weight[..., None]).min(-1)
        assert (np.abs(exact - weight) <= least_error + 1e-6 * np.abs(weight)).all()

    def test_scales_fit_their_blocks(self, format, dtype, scale_dtype):
        weight = (normal(61, 9) + np.arange(-4, 5)).astype(jnp.dtype(dtype))
        w = self.quantized(weight, format, dtype)
        low, high = (f.reduceat(weight.astype(np.float64), [0, 24, 48]) for f in (np.minimum, np.maximum))
        reach = levels(w)[::24]
        if w.offsets is None:
            peak = np.abs(reach if w.table is not None else reach[..., 1:]).max(-1)
            np.testing.assert_allclose(peak, np.maximum(-low, high), rtol=3e-7)
        else:
            assert (reach[..., 0] <= low).all() and (reach[..., -1] >= high).all()
            assert (np.ptp(reach, axis=-1) <= (high - low + np.abs(low) / 128) * (1 + 1 / 128)).all()

    def test_zero_blocks_give_zeros(self, format, dtype, scale_dtype):
        weight = np.zeros((61, 9))
        weight[30, 4] = 3
        decoded = np.array(dequantize(self.quantized(weight, format, dtype)), np.float32)
        assert decoded[30, 4] == pytest.approx(3, rel=0.11)  # The own table reaches -20 but only 18.
        decoded[24:48, 4] = 0
        assert not decoded.any()

    def test_a_value_that_is_not_finite_spoils_its_block_only(self, format, dtype, scale_dtype):
        weight = normal(61, 9)
        expected = np.array(dequantize(self.quantized(weight, format, dtype)), np.float32)
        weight[3, 0], weight[30, 1], weight[60, 8] = np.nan, np.inf, -np.inf
        expected[:24, 0] = expected[24:48, 1] = expected[48:, 8] = np.nan
        decoded = dequantize(self.quantized(weight, format, dtype))
        np.testing.assert_array_equal(np.asarray(decoded, np.float32), expected)

    def test_the_extremes_of_float16_stay_finite(self, format, dtype, scale_dtype):
        weight = np.where(normal(61, 9) > 0, 65504.0, -65504.0)
        decoded = np.asarray(dequantize(self.quantized(weight, format, dtype)), np.float32)
        np.testing.assert_allclose(decoded, weight, rtol=0.14)  # A step of 4 bits is 2/15 of the value.


@pytest.mark.parametrize(
    ("format", "ranges"),
    [
        ("int8", [(-127, 127), (-128, 127), (-127, 5), (0, 127)]),
        ("int4", [(-7, 7), (-8, 7), (-7, 5), (0, 7)]),
        ("uint8", [(0, 255), (-128, 127), (-255, 0), (9, 9)]),
        ("uint4", [(0, 15), (-8, 7), (100, 115), (-3, -3)]),
        pytest.param(np.arange(15, -1, -1) - 4, [(-4, 11), (0, 11), (-1, 11), (11, 11)], id="table"),
    ],
)
def test_integers_that_span_the_range_come_back_exactly(format, ranges):
    low, high = np.array(ranges).T
    integers = np.random.default_rng(0).integers(low, high + 1, (64, 4))
    integers[:2] = low, high
    weight = np.concatenate([integers * factor for factor in (1, 3, 2**-6)]).astype(np.float16)
    np.testing.assert_array_equal(dequantize(quantize(weight, format)), weight)


def test_slabs_and_padding_of_a_wide_weight():
    weight = normal(101, 2051)
    w = quantize(weight, "uint4", block_size=None)
    assert (w.codes.shape, w.scales.shape, w.layout.block_size) == ((51, 2064), (1, 2064), 101)
    assert not any(np.asarray(x)[:, 2051:].any() for x in jax.tree.leaves(w))
    assert not (np.asarray(w.codes)[-1] & 15).any()
    decoded = np.asarray(dequantize(w))
    np.testing.assert_array_equal(decoded, by_definition(w).astype(np.float32))
    assert (np.abs(decoded - weight) <= np.asarray(w.scales, np.float32)[:, :2051] * 0.50001).all()


@pytest.mark.parametrize(
    ("shape", "format"), [((0, 5), "nf4"), ((5, 0), "uint8"), ((0, 20, 3), "int8"), ((1, 1), "int4")]
)
def test_empty_and_tiny_weights(shape, format):
    weight = np.full(shape, 7, np.float32)
    w = quantize(weight, format)
    assert w.shape == shape
    np.testing.assert_array_equal(dequantize(w), weight, strict=True)


def test_stacks_are_the_same_by_every_route():
    weights = normal(2, 61, 9).astype(jnp.bfloat16)
    singles = [quantize(weight, "nf4", block_size=24) for weight in weights]
    stack = jax.tree.map(lambda *x: jnp.stack(x), *singles)
    assert stack.shape == (2, 61, 9)
    assert_same(quantize(weights, "nf4", block_size=24), stack)
    assert_same(jax.vmap(lambda x: quantize(x, "nf4", block_size=24))(weights), stack)
    expected = np.stack([dequantize(w) for w in singles])
    np.testing.assert_array_equal(dequantize(stack), expected)
    np.testing.assert_array_equal(jax.lax.map(dequantize, stack), expected)


def test_a_table_may_be_traced_or_a_list():
    weight = normal(61, 9, dtype=np.float16)
    traced = jax.jit(lambda table: quantize(weight, table, block_size=24))
    assert_same(traced(OWN_TABLE), quantize(weight, OWN_TABLE.tolist(), block_size=24))
    assert np.isnan(dequantize(traced(np.where(OWN_TABLE == 18, np.inf, OWN_TABLE)))).all()


@pytest.mark.parametrize("skew", [0, 13])
def test_decode_takes_a_slab_and_broadcasts(skew):
    layout, rng = Layout(61, 40, 4, 24, skew), np.random.default_rng(0)
    codes, scales, tables = (
        rng.integers(256, size=(2, 31, 40), dtype=np.uint8),
        normal(layout.blocks, 40),
        normal(3, 16),
    )
    stored = Stored(codes[None, ..., 27:], scales[None, None, :, 27:], table=tables[:, None])
    slab = jax.jit(decode, static_argnums=(1, 2))(stored, "table", layout, 27)
    for i, j in np.ndindex(3, 2):
        w = QuantizedWeight(codes[j], scales, None, tables[i], layout, "table", np.dtype("float32"))
        np.testing.assert_array_equal(np.asarray(slab)[i, j], by_definition(w)[:, 27:].astype(np.float32))


@pytest.mark.parametrize("format", EVERY_FORMAT)
def test_bits_a_value(format):
    for shape, dtype in [((384, 384), "float32"), ((7392, 2049), "bfloat16")]:
        w = jax.eval_shape(lambda x: quantize(x, format), jax.ShapeDtypeStruct(shape, dtype))
        assert w.layout.bits < 8 * w.nbytes / np.prod(shape) <= w.layout.bits + 0.6


@pytest.mark.parametrize("format", ["dynamic8", "uint4"])
def test_quantize_takes_little_memory(format):
    weight = jax.ShapeDtypeStruct((4001, 4099), jnp.bfloat16)
    compiled = jax.jit(lambda x: quantize(x, format)).lower(weight).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.size / 2


WEIGHT = np.ones((64, 4), np.float32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weight": [[1.0]]}, TypeError, "weight must be an array, but got list"),
        ({"weight": WEIGHT.astype(np.int8)}, TypeError, "weight must be float16, .* got int8"),
        ({"weight": WEIGHT[0]}, ValueError, r"weight must have shape \[..., in, out\], but got \(4,\)"),
        ({"format": "nf8"}, ValueError, "format must be one of dynamic8, .* got 'nf8'"),
        ({"format": None}, TypeError, "format must be a table .* got None"),
        ({"format": np.ones(17)}, ValueError, r"format must be a table of 256 or 16 .* \(17,\)"),
        ({"format": np.zeros(16)}, ValueError, "format must hold finite values that are not all zero"),
        ({"format": np.full(16, np.nan)}, ValueError, "format must hold finite values"),
        ({"block_size": 8}, ValueError, "block_size must be at least 16, but got 8"),
        ({"block_size": 64.0}, TypeError, "block_size must be an int, but got 64.0"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"weight": WEIGHT} | arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"codes": WEIGHT}, TypeError, "weight.codes must be uint8, but got float32"),
        ({"scales": WEIGHT}, ValueError, r"weight.scales must have shape \(1, 4\) .* got \(64, 4\)"),
        ({"table": np.ones((2, 16), np.float32)}, ValueError, r"weight.table must have shape \(16,\)"),
        ({"table": None}, TypeError, "weight.table must be an array for nf4, but got NoneType"),
        ({"offsets": WEIGHT}, ValueError, "weight.offsets must be None for nf4"),
        ({"format": "int8"}, ValueError, "weight.layout must have 8 bits for int8"),
        ({"format": "nf5"}, ValueError, "weight.format must be one of"),
    ],
)
def test_arrays_that_disagree_with_the_layout(changes, error, message):
    w = jax.eval_shape(lambda: quantize(WEIGHT, "nf4"))
    with pytest.raises(error, match=message):
        dequantize(dataclasses.replace(w, **changes))


def test_dequantize_refuses_other_types():
    with pytest.raises(TypeError, match=r"weight must be a QuantizedWeight, .* got ndarray"):
        dequantize(WEIGHT)
    with pytest.raises(TypeError, match="dtype must be a float dtype, but got int32"):
        dequantize(jax.eval_shape(lambda: quantize(WEIGHT, "nf4")), jnp.int32)
