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
from tests.quantized.weights import E2M1, E4M3, E8M0, KINDS, by_definition, codes_of, levels, random_weight
from tests.support.arrays import normal
from tests.support.compare import assert_same

pytestmark = pytest.mark.usefixtures("strict_promotion")

# Unsorted, with duplicates, with no zero, and not peaking at 1.
OWN_TABLE = np.array([3, -20, 7, 7, 0.5, -1, 12, -9, 18, -4, 1.5, -14, -1, 5, 9, -2], np.float32)
EVERY_FORMAT = [*FORMATS, pytest.param(OWN_TABLE, id="table")]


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
        ("fp8", "bfloat16", "float32"),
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
        least_error = np.nanmin(np.abs(levels(w) - weight[..., None]), -1)
        assert (np.abs(exact - weight) <= least_error + 1e-6 * np.abs(weight)).all()

    def test_scales_fit_their_blocks(self, format, dtype, scale_dtype):
        weight = (normal(61, 9) + np.arange(-4, 5)).astype(jnp.dtype(dtype))
        w = self.quantized(weight, format, dtype)
        low, high = (f.reduceat(weight.astype(np.float64), [0, 24, 48]) for f in (np.minimum, np.maximum))
        reach = levels(w)[::24]
        if w.offsets is None:
            peak = np.nanmax(np.abs(reach if w.table is not None else reach[..., 1:]), -1)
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


def by_standard(weight, format):
    """What each value becomes, in float64, with the roundings of ml_dtypes. fp8 has blocks of 64."""
    size, weight = {"fp8": 64, "mxfp4": 32, "nvfp4": 16}[format], weight.astype(np.float64)
    peaks = np.maximum.reduceat(np.abs(weight), range(0, len(weight), size))
    if format == "fp8":
        steps = np.float32(peaks / 448)
    elif format == "mxfp4":
        steps = np.ldexp(1.0, np.frexp(peaks)[1] - 1 - 2)  # The largest code is 1.5 * 2**2.
    else:
        tensor_scale = np.float64(np.float32(peaks.max() / (6 * 448)))
        steps = (peaks / 6 / tensor_scale).astype(E4M3).astype(np.float64) * tensor_scale
    steps = steps.repeat(size, 0)[: len(weight)]
    codes = np.divide(weight, steps, np.zeros_like(weight), where=steps > 0)
    codes = codes.clip(-448, 448).astype(E4M3) if format == "fp8" else codes.clip(-6, 6).astype(E2M1)
    return codes.astype(np.float64) * steps


@pytest.fixture
def on_cpu():
    """A GPU's division can be off by an ulp, which moves a value that is that near a tie."""
    with jax.default_device("cpu"):
        yield


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
class TestFloatFormats:
    """One ragged shape here too."""

    @pytest.mark.parametrize("size", [1, 1e-30, 1e33])
    def test_values_are_those_of_the_standard(self, format, size):
        weight = np.float32(normal(75, 9) * 10.0 ** np.arange(-4, 5) * size)
        w = quantize(weight, format)
        blocks, scale_dtype = {"fp8": (2, "float32"), "mxfp4": (3, "uint8"), "nvfp4": (5, "uint8")}[format]
        assert (w.scales.shape, w.scales.dtype, w.table, w.offsets) == ((blocks, 9), scale_dtype, None, None)
        np.testing.assert_allclose(by_definition(w), by_standard(weight, format), rtol=3e-7)
        np.testing.assert_allclose(dequantize(w), by_definition(w), rtol=2**-24, atol=2**-126)

    def test_a_tie_goes_to_the_even_code(self, format, on_cpu):
        dtype, count = (E4M3, 127) if format == "fp8" else (E2M1, 8)
        floats = np.arange(count, dtype=np.uint8).view(dtype).astype(np.float32)
        ties = (floats[:-1] + floats[1:]) / 2
        near = np.concatenate([ties, -ties, np.nextafter(ties, floats[1:]), np.nextafter(ties, floats[:-1])])
        weight, is_peak = np.zeros((75, 9), np.float32), np.arange(75) % 16 == 0
        weight[is_peak], weight[~is_peak] = floats[-1], np.resize(near, (70, 9))
        weight *= 448 if format == "nvfp4" else 1 / 8
        want = (weight.astype(np.float64) / weight.max() * floats[-1]).astype(np.float32).astype(dtype)
        np.testing.assert_array_equal(codes_of(quantize(weight, format)), want.view(np.uint8))

    def test_zeros_and_values_that_are_not_finite(self, format):
        assert not np.any(dequantize(quantize(np.zeros((75, 9), np.float32), format)))
        weight = normal(75, 9)
        weight[:64, 4] = weight[3, 0] = weight[70, 1] = weight[74, 8] = 0
        w = quantize(weight, format)
        want, size = np.array(dequantize(w)), w.layout.block_size
        assert not want[:64, 4].any()
        weight[3, 0], weight[70, 1], weight[74, 8] = np.nan, np.inf, -np.inf
        want[:size, 0] = want[64:, 1] = want[64:, 8] = np.nan
        np.testing.assert_array_equal(dequantize(quantize(weight, format)), want)

    @pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
    @pytest.mark.slow_except("float32")
    def test_the_extremes_of_each_dtype(self, format, dtype):
        limits, signs = jnp.finfo(dtype), np.sign(normal(75, 9))
        for size in (float(limits.max), max(float(limits.smallest_subnormal), 2.0**-114)):
            decoded = dequantize(quantize((signs * size).astype(dtype), format))
            # mxfp4 saturates at 6 times its scale, where values reach 8 times it.
            np.testing.assert_allclose(
                np.float64(decoded), signs * size, rtol=0.25 if format == "mxfp4" else 1e-6
            )
        smallest = (signs * float(limits.smallest_normal)).astype(dtype)
        assert (
            np.abs(np.float64(dequantize(quantize(smallest, format)))) <= 2 * limits.smallest_normal
        ).all()

    @pytest.mark.slow
    def test_each_weight_of_a_stack_has_its_own_scales(self, format):
        weights = normal(2, 75, 9) * np.float32([1, 1e-6])[:, None, None]
        stack = jax.tree.map(lambda *x: jnp.stack(x), *(quantize(weight, format) for weight in weights))
        assert_same(quantize(weights, format), stack)
        assert_same(jax.jit(jax.vmap(lambda x: quantize(x, format)))(weights), stack)

    @pytest.mark.slow
    def test_slabs_share_the_tensor_scale_and_padding_is_zeros(self, format, on_cpu):
        weight = np.float32(normal(75, 2051) * np.linspace(0.1, 1, 2051))
        w = quantize(weight, format)
        np.testing.assert_allclose(dequantize(w), by_standard(weight, format), rtol=3e-7)
        assert w.codes.shape[1] == 2064 and not any(np.asarray(x)[:, 2051:].any() for x in jax.tree.leaves(w))

    @pytest.mark.slow
    def test_64_bit_mode_and_debug_nans_change_nothing(self, format):
        weight = normal(75, 9)
        weight[:, 0] = 0
        want = quantize(weight, format)
        with jax.enable_x64(), jax.debug_nans(), jax.debug_infs():
            w = quantize(np.float64(weight), format)
            assert_same(dequantize(w), np.float64(dequantize(want)))
        assert_same(jax.tree.leaves(w), jax.tree.leaves(want))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow_except("nvfp4", "int4+zeros+order")
def test_stored_arrays_decode_by_the_definition(kind):
    w = random_weight(kind, 2, 75, 9)
    np.testing.assert_array_equal(dequantize(w), np.float32(by_definition(w)), strict=True)


@pytest.mark.parametrize(("format", "field"), [("fp8", "codes"), ("mxfp4", "scales"), ("nvfp4", "scales")])
@pytest.mark.slow
def test_every_byte_of_an_8_bit_float(format, field):
    w = random_weight(format, 16, 256)
    getattr(w, field)[:] = np.arange(256)
    with np.errstate(over="ignore"):
        want = np.float32(by_definition(w))
    # XLA may flush the least of E8M0, which is subnormal in float32.
    np.testing.assert_allclose(dequantize(w), want, rtol=0, atol=6 * float(jnp.finfo(E8M0).min))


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
    ("shape", "format"),
    [
        *[((0, 5), "nf4"), ((5, 0), "uint8"), ((0, 20, 3), "int8"), ((1, 1), "int4")],
        *[((0, 5), "nvfp4"), ((5, 0), "nvfp4"), ((0, 20, 3), "mxfp4"), ((1, 1), "fp8")],
    ],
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


@pytest.mark.parametrize("format", ["dynamic8", "uint4", "fp8", "nvfp4"])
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
        *(({"format": x}, TypeError, 'give a name, such as "int8"') for x in (4, jnp.int8)),
        ({"weight": {"kernel": WEIGHT}}, TypeError, "one of its arrays at a time"),
        ({"block_size": -1}, ValueError, "None stands for all of them"),
        ({"format": np.ones(17)}, ValueError, r"format must be a table of 256 or 16 .* \(17,\)"),
        ({"format": np.zeros(16)}, ValueError, "format must hold finite values that are not all zero"),
        ({"format": np.full(16, np.nan)}, ValueError, "format must hold finite values"),
        ({"block_size": 8}, ValueError, "block_size must be at least 16, but got 8"),
        ({"format": "mxfp4", "block_size": 64}, ValueError, 'block_size must be 32 or "auto" for mxfp4'),
        ({"format": "nvfp4", "block_size": None}, ValueError, 'must be 16 or "auto" for nvfp4, but got None'),
        ({"block_size": "large"}, TypeError, "block_size must be an int, but got 'large'"),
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


@pytest.mark.parametrize(
    ("kind", "changes", "error", "message"),
    [
        ("mxfp4", {"scales": WEIGHT[:2]}, TypeError, "weight.scales must be uint8, but got float32"),
        ("nvfp4", {"output_scales": None}, TypeError, "weight.output_scales must be an array for nvfp4"),
        ("nvfp4", {"output_scales": WEIGHT[0]}, ValueError, r"output_scales must have shape \(1, 4\)"),
        ("nvfp4", {"zero_points": WEIGHT}, ValueError, "weight.zero_points must be None for nvfp4"),
        ("int4+zeros", {"output_scales": WEIGHT[:1]}, ValueError, "output_scales must be None for int4"),
        ("int4+zeros", {"zero_points": WEIGHT[:2]}, TypeError, "weight.zero_points must be uint8"),
        ("int8+order", {"input_order": np.arange(64)}, TypeError, "input_order must be int32, but got int64"),
        ("int8+order", {"input_order": np.int32([0])}, ValueError, r"input_order must have shape \(64,\)"),
    ],
)
def test_rarer_arrays_that_disagree_with_the_layout(kind, changes, error, message):
    with pytest.raises(error, match=message):
        dataclasses.replace(random_weight(kind, 64, 4), **changes).check()


def test_dequantize_refuses_other_types():
    with pytest.raises(TypeError, match=r"weight must be a QuantizedWeight, .* got ndarray"):
        dequantize(WEIGHT)
    with pytest.raises(TypeError, match="dtype must be a float dtype, but got int32"):
        dequantize(jax.eval_shape(lambda: quantize(WEIGHT, "nf4")), jnp.int32)
