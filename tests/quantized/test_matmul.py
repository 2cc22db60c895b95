"""`quantized_matmul` and its gradient against a float64 product with the decoded weight."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha._quantized.weight import make_weight
from tests.quantized.weights import by_definition, random_weight
from tests.support import marks, products
from tests.support.products import FORMATS, Product
from tests.support.standin import StandIn, edited_sources

pytestmark = pytest.mark.usefixtures("strict_promotion")


@pytest.fixture(params=marks.backends(products.FORCED))
def backend(request):
    place, _, atom = request.param.partition(":")
    if place == "standin":
        return products.OnStandIn(request.getfixturevalue("standin"), atom or "warp")
    return products.UnderJax(request.param)


CASES = [
    Product(1, 1024, 256, "dynamic8", weight_dtype="float16", bias="float16"),
    Product(16, 2048, 144, "nf4", dtype="bfloat16", weight_dtype="bfloat16", bias="float32"),
    Product(40, 448, 200, "int8", 128),
    Product(7, 320, 136, "uint4", 16, bias="bfloat16"),
    Product(20, 384, 130, "uint8", 32, "bfloat16", weight_dtype="float16"),
    Product(130, 200, 72, "int8", None, "bfloat16"),
    Product(3, 10, 40, "int4", bias="float32"),
    Product(5, 7392, 24, "fp4"),
    Product(2, 256, 1, "dynamic8", bias="float16"),
    Product(9, 100, 37, "flat8"),
    Product(17, 301, 150, "flat4", 48),
    Product(260, 555, 33, "uint4", 100),
    Product(1, 72, 2050, "nf4", 24, bias="float16"),
    Product(6, 300, 40, "fp8", 128, bias="float16"),
    Product(18, 200, 50, "mxfp4", dtype="bfloat16"),
    Product(3, 270, 137, "nvfp4"),
    Product(4, 256, 48, "int4+zeros", 128),
    Product(33, 130, 21, "int8+zeros+order", 32, "bfloat16"),
    # The kernels apply these orders themselves.
    Product(5, 264, 40, "int4+zeros+order", 32, bias="float16"),
    Product(2, 4200, 17, "int8+order", 128, "bfloat16"),
]


@pytest.mark.parametrize("case", [dataclasses.replace(c, seed=i) for i, c in enumerate(CASES)], ids=str)
# Each kind of code: tables of 8 and 4 bits, integers, offsets, imported flat blocks, and floats.
@pytest.mark.slow_except(
    "dynamic8 and 1x1024x256", "nf4 and bfloat16", "int8-128", "uint4-16", "flat4", "nvfp4", "5x264x40"
)
def test_accuracy(case, backend):
    case, backend = backend.fit(case)
    assert not products.violations(backend, *case.operands())


@pytest.mark.slow
def test_input_orders_of_a_stack(implementation):
    x, _, _, d_y = Product(3, 72, 24).operands()
    weights = random_weight("int4+order", 2, 72, 24)

    @jax.jit
    @functools.partial(jax.vmap, in_axes=(None, 0, None))
    def both_passes(x, weight, d_y):
        multiply = functools.partial(jax_fmha.quantized_matmul, implementation=implementation)
        y, pull_back = jax.vjp(lambda x: multiply(x, weight), x)
        return y, *pull_back(d_y)

    for weight, y, d_x in zip(
        by_definition(weights), *jax.device_get(both_passes(x, weights, d_y)), strict=True
    ):
        assert not products.violation(y, x, weight) and not products.violation(d_x, d_y, weight.T)


@pytest.mark.slow
def test_wild_input_order_stays_in_its_row(standin):
    """The stand-in stops at an access out of bounds."""
    x, weight, _, d_y = Product(2, 64, 16, "int4+order").operands()
    wild = np.resize(np.int32([-1, 64, 2**31 - 1, -(2**31)]), 64)
    y, _ = products.OnStandIn(standin, "ampere").run(
        x, dataclasses.replace(weight, input_order=wild), None, d_y
    )
    in_order = dataclasses.replace(weight, input_order=None)
    assert not products.violation(y, x[:, wild.clip(0, 63)], by_definition(in_order))


@pytest.fixture(scope="module")
def without_fallback(tmp_path_factory):
    """Unwritten shared memory holds NaN on the stand-in, so there the fallback would hide a read of it."""
    edit = "gemm/epilogue/quantized.h", "if ((not_finite[0] | not_finite[1]) == 0) return;", "return;"
    return StandIn(edited_sources(tmp_path_factory.mktemp("sources"), *edit))


@pytest.mark.parametrize("forced", products.FORCED)
@pytest.mark.parametrize(
    "case",
    [Product(7, 320, 136, "uint4", 16), Product(9, 100, 37, "flat8"), Product(70, 64, 64, "nf4")],
    ids=str,
)
@pytest.mark.slow_except("uint4", "nf4 and turing")
def test_every_atom_on_the_standin(case, forced, without_fallback):
    assert not products.violations(products.OnStandIn(without_fallback, forced), *case.operands())


def random_case(seed):
    rng = random.Random(seed)
    format = FORMATS[seed % len(FORMATS)]
    tokens, inputs, outputs = (
        rng.randint(2 ** (bits - 1), 2**bits)
        for bits in (rng.randint(1, 11), rng.randint(5, 12), rng.randint(4, 12))
    )
    block_size = rng.choice([16, 32, 64, 64, 128, 256, 80, 1000, 4096 if "flat" in format else None])
    floats = ["float16", "bfloat16", "float32"]
    return Product(
        tokens,
        inputs,
        outputs,
        format,
        block_size,
        rng.choice(floats[:2]),
        rng.choice([None, *floats]),
        rng.choice(floats),
        seed,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", [random_case(seed) for seed in range(8 * len(FORMATS))], ids=str)
def test_random_products(case):
    forced = ("", *products.FORCED)[case.seed // 3 % 6] if case.seed % 3 == 0 else "sm90"
    case, backend = products.UnderJax(f"cuda:{forced}".rstrip(":")).fit(case)
    assert not products.violations(backend, *case.operands())


@pytest.mark.parametrize(
    ("case", "least", "most"),
    [
        (Product(19, 512, 160, "int8", seed=0), -127, 127),
        (Product(4, 256, 48, "int4", dtype="bfloat16", seed=1), -7, 7),
        (Product(4, 256, 48, "uint8", seed=2), -100, 155),
    ],
    ids=str,
)
@pytest.mark.slow_except("int4")
def test_small_integers_are_exact(case, least, most, backend):
    case, backend = backend.fit(case)
    rng = np.random.default_rng(0)
    values = rng.integers(least, most + 1, (case.inputs, case.outputs))
    values[::64], values[1::64] = least, most
    x, d_y = (rng.integers(-2, 3, (case.tokens, n)) for n in values.shape)
    weight = jax_fmha.quantize(values.astype(np.float32), case.format)
    got = backend.run(x.astype(case.dtype), weight, None, d_y.astype(case.dtype))
    for result, want in zip(got, (x @ values, d_y @ values.T), strict=True):
        np.testing.assert_array_equal(result, want.astype(case.dtype))


def test_halves_that_cancel_are_summed_in_float32(backend):
    case, backend = backend.fit(Product(1, 14336, 16, "int8"))
    # Each half's sum is far past float16's range, and their difference is small.
    x = np.repeat([1, -1], case.inputs // 2)[None].astype(case.dtype)
    values = np.full((case.inputs, case.outputs), 127, np.float32)
    values[-1] -= np.arange(case.outputs)
    y, _ = backend.run(x, jax_fmha.quantize(values, case.format), None, np.ones((1, 16), case.dtype))
    np.testing.assert_array_equal(y[0], np.arange(case.outputs))


def test_zero_scales_give_zeros(backend):
    case, backend = backend.fit(Product(1, 256, 256, "dynamic8"))
    x, _, _, d_y = case.operands()
    values = np.zeros((256, 256), np.float16)
    values[70, 3] = 2
    y, d_x = backend.run(x, jax_fmha.quantize(values, case.format), None, d_y)
    np.testing.assert_array_equal(y, x @ values)
    np.testing.assert_array_equal(d_x, d_y @ values.T)


@pytest.mark.parametrize(("table_size", "weight_size"), [(1e-12, 1), (1e9, 1e-3), (None, 2e-4)])
@pytest.mark.slow_except("1e-12")
def test_scales_and_tables_beyond_the_range_of_float16(table_size, weight_size, backend):
    case, backend = backend.fit(Product(8, 256, 48))
    x, _, _, d_y = case.operands()
    values = np.random.default_rng(1).standard_normal((256, 48), np.float32) * weight_size
    weight = jax_fmha.quantize(values, np.linspace(-table_size, table_size, 256) if table_size else "int8")
    assert not products.violations(backend, x, weight, None, d_y)


def small_operands(case):
    """Their products with float16's largest number are in its range."""
    x, _, bias, d_y = case.operands()
    return x / 1024, bias, d_y / 1024


@pytest.mark.parametrize(
    "case",
    [
        Product(3, 1024, 24, "int8", bias="float32", seed=1),
        Product(20, 101, 37, "int4", 48, seed=2),
        Product(2, 100, 24, "uint8", seed=3),
        Product(2, 128, 24, "uint4", None, seed=4),
        Product(2, 99, 24, "nf4", seed=0),
        Product(130, 64, 130, "fp4", seed=0),
        Product(2, 99, 24, "fp8", seed=5),
        Product(2, 99, 24, "mxfp4", "auto", seed=6),
        Product(2, 99, 24, "nvfp4", "auto", seed=7),
    ],
    ids=str,
)
@pytest.mark.slow_except("3x1024x24")
def test_weights_up_to_the_largest_float16(case, backend):
    case, backend = backend.fit(case)
    x, bias, d_y = small_operands(case)
    values = np.random.default_rng(1).uniform(-65504, 65504, (case.inputs, case.outputs))
    values[::16], values[-1] = 65504, -65504
    weight = jax_fmha.quantize(values.astype(np.float16), case.format, block_size=case.block_size)
    assert not products.violations(backend, x, weight, bias, d_y)


@pytest.mark.parametrize(("format", "scale"), [("int8", 3e4), ("int4", 3e4), ("uint8", 1e3)])
@pytest.mark.slow
def test_large_scale_of_a_block_with_small_codes(format, scale, backend):
    case, backend = backend.fit(Product(3, 100, 24, format, seed=1))
    x, bias, d_y = small_operands(case)
    rng, weight = np.random.default_rng(1), case.operands()[1]
    codes = np.array(weight.codes)
    small = {"int8": [126, 128, 129], "int4": [0x68, 0x89, 0x97], "uint8": [0, 1, 3]}[format]
    codes[:, 5] = rng.choice(small, len(codes))
    weight = dataclasses.replace(weight, codes=codes, scales=weight.scales.at[:, 5].set(scale))
    assert not products.violations(backend, x, weight, bias, d_y)


@pytest.mark.parametrize(
    ("dtype", "unused", "used", "scale"),
    [
        ("float16", 1e6, 1e3, 1),  # The scale overflows.
        ("float16", 1, 1e-7, 1e3),  # The levels underflow.
        ("float16", 1e30, 1e-10, 1e10),
        ("bfloat16", 1e30, 1e-20, 1),
        ("bfloat16", 1e30, 1, 1e20),
    ],
)
@pytest.mark.slow
def test_16_values_of_which_the_largest_goes_unused(dtype, unused, used, scale, backend):
    case, backend = backend.fit(Product(3, 101, 24, dtype=dtype, seed=1))
    if case.dtype != dtype:
        pytest.skip("this atom takes only float16")
    x, _, _, d_y = case.operands()
    rng, size = np.random.default_rng(1), case.inputs * case.outputs
    # Code 0 also pads the weight.
    table, codes = [unused, *np.linspace(-used, used, 15)], rng.integers(1, 16, (size // 2, 2)) @ [16, 1]
    scales = (scale * rng.uniform(0.5, 1, -(-size // 64))).astype(np.float32)
    weight = jax_fmha.QuantizedWeight.from_flat_blocks(
        codes.astype(np.uint8), scales, table, shape=(case.outputs, case.inputs), block_size=64
    )
    assert not products.violations(backend, x, weight, None, d_y)


@pytest.mark.slow
def test_256_values_of_which_the_one_that_pads_overflows(backend):
    case, backend = backend.fit(Product(3, 100, 24, seed=1))
    x, _, _, d_y = case.operands()
    values = np.random.default_rng(1).uniform(0, 1000, (case.inputs, case.outputs)).astype(np.float32)
    weight = jax_fmha.quantize(values, [-1e6, *np.linspace(0, 1, 255)])
    weight = dataclasses.replace(weight, codes=weight.codes | 128, scales=weight.scales * 1e3)
    assert not products.violations(backend, x, weight, None, d_y)


@pytest.mark.parametrize("format", ["int8", "uint8", "int4", "uint4", "nf4"])
@pytest.mark.slow
def test_rounding_of_tiny_scales_does_not_add_up_over_positive_inputs(format, backend):
    case, backend = backend.fit(Product(4, 2048, 32, format, None, seed=1))
    x, _, _, d_y = case.operands()
    values = np.random.default_rng(1).uniform(0, 4e-7, (case.inputs, case.outputs)).astype(np.float32)
    values[0] = np.linspace(4e-7, 5e-7, case.outputs)
    weight = jax_fmha.quantize(values, format, block_size=None)
    assert not products.violations(backend, 100 * np.abs(x), weight, None, 100 * np.abs(d_y))


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "float32", "zero_points"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("format", ["uint4", "uint8"])
@pytest.mark.slow_except("uint4-bfloat16-float16", "uint4-bfloat16-zero_points")
def test_rounding_of_offsets_does_not_add_up_over_positive_inputs(format, dtype, stored, backend):
    case, backend = backend.fit(Product(4, 2048, 64, format, None, dtype, seed=1))
    x, _, _, d_y = case.operands()
    # With heavy tails, most weights are far smaller than the offset, and far from the middle code.
    values = 0.02 * np.random.default_rng(1).standard_t(3, (case.inputs, case.outputs))
    weight = jax_fmha.quantize(values.astype(np.float16), format, block_size=None)
    scales, offsets = (np.float32(a) * np.float32(1.001) for a in (weight.scales, weight.offsets))
    if stored == "zero_points":
        arrays = {"scales": np.float16(scales), "zero_points": np.uint8(np.round(-offsets / scales))}
        format = format[1:]
    else:
        arrays = {"scales": scales.astype(stored), "offsets": offsets.astype(stored)}
    weight = make_weight(weight.layout, format, weight.dtype, codes=weight.codes, **arrays)
    assert not products.violations(backend, np.abs(x), weight, None, np.abs(d_y))


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "float16"), ("float16", "float32")])
@pytest.mark.parametrize(
    ("format", "block_size", "spread"),
    [
        ("int8", 128, 1),
        ("int8", 32, 1),
        ("uint8", 16, 1),
        ("uint8", 128, 0.05),  # Zero is far outside the block.
        ("int4", 128, 1),
        ("uint4", 32, 1),
        ("uint4", 128, 0.1),
        ("uint4", 128, 0.01),
        ("nf4", 64, 1),
        ("nvfp4", 16, 1),
    ],
)
@pytest.mark.slow_except("int8-128-1-bfloat16")
def test_rounding_of_scales_does_not_add_up_over_blocks_that_cancel(
    format, block_size, spread, dtype, stored, backend
):
    case, backend = backend.fit(Product(4, 2048, 64, dtype=dtype, seed=1))
    (x, _, _, d_y), rng = case.operands(), np.random.default_rng(1)
    means = np.where(np.arange(case.inputs)[:, None] // 128 % 2, 2, -2)
    values = np.float32(means + spread * rng.standard_normal((case.inputs, case.outputs)))
    weight = jax_fmha.quantize(values, format, block_size=block_size)
    if format != "nvfp4":
        scales, offsets = jax.tree.map(lambda a: a.astype(stored), (weight.scales, weight.offsets))
        weight = dataclasses.replace(weight, scales=scales, offsets=offsets)
    assert not products.violations(backend, np.abs(x), weight, None, np.abs(d_y))


@pytest.mark.parametrize("entry", [0x7F800000, 0x7FFFFFFF], ids=["inf", "nan"])
@pytest.mark.slow
def test_table_entry_that_is_not_finite_reaches_its_outputs(entry, backend):
    case, backend = backend.fit(Product(1, 32, 32, dtype="bfloat16"))
    table = np.linspace(-1, 1, 16, dtype=np.float32)
    table.view(np.uint32)[3] = entry
    # Each lane rounds the table its own way, and each meets the entry once.
    codes = (8 - 5 * np.eye(32, dtype=np.uint8)).reshape(-1, 2) @ np.uint8([16, 1])
    weight = jax_fmha.QuantizedWeight.from_flat_blocks(
        codes, np.full(32, 0.01, np.float32), np.ones(16), shape=(32, 32), block_size=32
    )
    ones = np.ones((1, 32), case.dtype)
    assert not np.isfinite(backend.run(ones, dataclasses.replace(weight, table=table), None, ones)).any()


@pytest.mark.slow
def test_large_weights_in_a_stack_and_beside_a_nan(implementation):
    rng = np.random.default_rng(1)
    x = (rng.standard_normal((2, 3, 64)) / 1024).astype(np.float16)
    x[1, 2, 60] = np.nan
    weights = jax_fmha.quantize(rng.uniform(-6e4, 6e4, (2, 64, 16)).astype(np.float16), "nf4")
    weights = dataclasses.replace(weights, table=weights.table * np.float32([[1], [-1]]))
    y = np.asarray(
        jax.vmap(lambda *a: jax_fmha.quantized_matmul(*a, implementation=implementation))(x, weights)
    )
    decoded = products.decoded(weights)
    assert not products.violation(y[0], x[0], decoded[0]) and np.isnan(y[1, 2]).all()
    assert not products.violation(y[1, :2], x[1, :2], decoded[1])


@pytest.mark.slow
def test_rounding_of_the_table_does_not_add_up_over_positive_inputs(backend):
    case, backend = backend.fit(Product(4, 14336, 16, dtype="bfloat16", weight_dtype="bfloat16", seed=1))
    x, _, _, d_y = case.operands()
    values = np.random.default_rng(1).standard_normal((case.inputs, case.outputs)) * 0.02
    weight = jax_fmha.quantize(values.astype(case.weight_dtype), "nf4")
    assert not products.violations(backend, np.maximum(x, 0).astype(x.dtype), weight, None, d_y)


@pytest.mark.parametrize(("dtype", "scale"), [("float8_e5m2", 1), ("float8_e4m3fn", 256)])
@pytest.mark.slow
def test_table_whose_large_entries_go_unused(dtype, scale, backend):
    case, backend = backend.fit(Product(8, 256, 48))
    x, _, _, d_y = case.operands()
    table = np.nan_to_num(np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32), posinf=0, neginf=0)
    codes = (np.random.default_rng(1).standard_normal((48, 256)) * 0.02).astype(dtype).view(np.uint8)
    weight = jax_fmha.QuantizedWeight.from_flat_blocks(
        codes, np.full(192, scale, np.float32), table, shape=(48, 256), block_size=64
    )
    assert not products.violations(backend, x, weight, None, d_y)


@pytest.mark.parametrize("array", ["fp8-codes", "mxfp4-scales", "nvfp4-scales"])
@pytest.mark.slow
def test_nan_of_a_small_float_stays_in_its_output(array, backend):
    format, field = array.split("-")
    case, backend = backend.fit(Product(2, 64, 16, format))
    x, weight, _, d_y = case.operands()
    weight = dataclasses.replace(weight, **{field: getattr(weight, field).at[1, 5].set(0xFF)})
    assert np.isnan(backend.run(x, weight, None, d_y)[0]).nonzero()[1].tolist() == [5, 5]


def test_nan_in_a_straddling_block_stays_in_its_outputs(backend):
    case, backend = backend.fit(Product(2, 100, 16, seed=9))
    x, _, _, d_y = case.operands()
    scales = np.where(np.arange(25) == 5, np.nan, 1).astype(np.float32)
    weight = jax_fmha.QuantizedWeight.from_flat_blocks(
        np.ones(1600, np.uint8), scales, np.arange(256), shape=(16, 100), block_size=64
    )
    assert np.isnan(backend.run(x, weight, None, d_y)[0][0]).nonzero()[0].tolist() == [3]


def test_nan_stays_in_its_token_or_its_output(backend):
    case, backend = backend.fit(Product(8, 256, 48, "int8"))
    x, weight, _, d_y = case.operands()
    x[2, 100] = np.nan
    weight = dataclasses.replace(weight, scales=weight.scales.at[1, 5].set(np.nan))
    y, d_x = backend.run(x, weight, None, d_y)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(np.isnan(y), np.isnan(x.astype(np.float64) @ products.decoded(weight)))
    np.testing.assert_array_equal(np.isnan(d_x), np.broadcast_to(np.arange(256) // 64 == 1, d_x.shape))


@pytest.mark.parametrize("tokens", [5, 300, 1600])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.slow_except("bfloat16")
def test_default_route_at_any_number_of_tokens(tokens, dtype):
    x, weight, bias, _ = Product(tokens, 100, 37, "flat4", dtype=dtype, bias="float32").operands()
    with jax.default_matmul_precision("highest"):
        y = np.asarray(jax_fmha.quantized_matmul(x, weight, bias))
    if dtype == "float32":
        assert y.dtype == jnp.float32
        np.testing.assert_allclose(y, x @ products.decoded(weight) + bias, atol=2e-5)
    else:
        assert not products.violation(y, x, products.decoded(weight), bias)
