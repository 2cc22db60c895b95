"""The kernels of `precision="8bit"`, against the exact product of the operands as they round them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.quantized import rounding
from tests.quantized.test_ragged import rows_of_groups
from tests.quantized.weights import by_definition, random_weight
from tests.support.backends import poisoned
from tests.support.compare import assert_same

pytestmark = pytest.mark.gpu

AT_ANY_SIZE = {"precision": "8bit", "implementation": "cuda:sm90"}
matmul = functools.partial(jax_fmha.quantized_matmul, **AT_ANY_SIZE)
ragged_dot = functools.partial(jax_fmha.quantized_ragged_dot, **AT_ANY_SIZE)
each_mma_type = pytest.mark.parametrize("kind", ["int8", "fp8"])


@dataclasses.dataclass(frozen=True)
class Case:
    m: int
    k: int
    n: int
    kind: str
    block_size: int | None = 128
    dtype: str = "bfloat16"
    bias: str | None = None  # Its dtype.
    sizes: tuple[int, ...] = ()  # Of the groups, if it is ragged.

    def __str__(self):
        return f"{len(self.sizes)}x{self.m}x{self.k}x{self.n}-{self.kind}-{self.block_size}-{self.dtype}"

    def operands(self):
        """Each row of x has a size and a mean of its own."""
        rng, stack = np.random.default_rng(self.m), (len(self.sizes),) * bool(self.sizes)
        x = (rng.standard_normal((self.m, self.k)) + rng.uniform(-2, 2, (self.m, 1))) * rng.uniform(
            0.3, 1, (self.m, 1)
        )
        w = random_weight(self.kind, *stack, self.k, self.n, block_size=self.block_size)
        bias = self.bias and (8 * rng.standard_normal((*stack, self.n))).astype(self.bias)
        return x.astype(self.dtype), w, *[np.int32(self.sizes)] * len(stack), bias


def run(function, *operands):
    with poisoned():
        return np.asarray(jax.jit(lambda *xs: function(*xs))(*operands))


def expected(x, w, *others):
    """y in float64, and the sum of its terms' magnitudes."""
    *sizes, bias = others
    with jax.default_device(jax.devices("cpu")[0]):
        x, w = (
            np.float64(rounding.rounded_rows(x, rounding.multiplies_in_fp8(w))),
            np.float64(rounding.rounded_weight(w)),
        )
    bias = np.zeros((*w.shape[:-2], w.shape[-1])) if bias is None else np.float64(bias)
    if not sizes:
        return x @ w + bias, abs(x) @ abs(w)
    y, terms = np.zeros((2, len(x), w.shape[-1]))
    for rows, own, own_bias in zip(rows_of_groups(*sizes, len(x)), w, bias, strict=False):
        y[rows], terms[rows] = x[rows] @ own + own_bias, abs(x[rows]) @ abs(own)
    return y, terms


def excess(y, x, w, *others):
    """The largest error, over one rounding of that result plus the error of its sum. An FP8 MMA keeps 13 bits
    of each term, counted from the largest partial sum; the int32 sums are exact."""
    with np.errstate(invalid="ignore"):
        want, terms = expected(x, w, *others)
    assert (y.shape, y.dtype) == (want.shape, x.dtype)
    np.testing.assert_array_equal(np.isnan(np.float64(y)), np.isnan(want))
    of_sum = 2.0 ** (-11 if rounding.multiplies_in_fp8(w) else -21)
    info = jnp.finfo(x.dtype)
    allowed = float(info.eps) / 2 * (abs(want) + float(info.tiny)) + of_sum * terms
    return np.nanmax(abs(np.float64(y) - want) / allowed)


CASES = [
    Case(2100, 640, 2296, "int8", 64, bias="float32"),  # Blocks take several tiles.
    Case(4090, 640, 4600, "int8"),  # The last wave's are halved.
    Case(2100, 640, 2296, "fp8", bias="bfloat16"),
    Case(2040, 1000, 2047, "fp8", 64, "float16", "float16"),
    Case(2040, 640, 4088, "int4", 64),
    Case(2040, 640, 4088, "fp8", None),
    Case(300, 1001, 200, "int8", None, "float16"),
    Case(1, 40, 24, "fp8", None),
    Case(130, 20_000, 130, "int4", 64, "float16"),
    Case(700, 512, 384, "int4+zeros+order", bias="float32"),
    Case(3000, 384, 1400, "int4+zeros", sizes=(700, 0, 1, 129, 257, 1500), bias="float32"),
    Case(900, 256, 520, "fp8", sizes=(0, 300, 40, 700)),
    Case(200, 576, 136, "nf4+skew", 128),
    Case(200, 384, 136, "fp8+skew", 256),
    Case(200, 300, 136, "uint4", 32),
    Case(200, 320, 136, "mxfp4"),
    Case(200, 320, 136, "nvfp4", dtype="float16"),
    Case(97, 600, 264, "fp8", 256),
    Case(97, 600, 264, "int8+zeros", 100),
    Case(97, 600, 264, "uint8", None),
    Case(97, 600, 264, "fp4", 16),
    Case(33, 65_536, 16, "int8", None),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_result_is_the_product_of_the_rounded_operands(case):
    operands = case.operands()
    assert excess(run(ragged_dot if case.sizes else matmul, *operands), *operands) <= 1


@each_mma_type
def test_rows_and_outputs_that_are_zero_or_not_finite(kind):
    x, w, bias = Case(200, 384, 136, kind, bias="float32").operands()
    x[0], x[1, 5], x[2, -1], x[3, 200] = 0, np.nan, np.inf, -np.inf
    x[4], x[5], x[6] = abs(x[4]), x[5] * 1e30, x[6] * 1e-30
    w.scales[:, 7], w.scales[1, 10] = 0, np.nan
    y = run(matmul, x, w, bias)
    assert excess(y, x, w, bias) <= 1
    assert np.isnan(np.float32(y)).sum() == 3 * 136 + 197
    assert_same(np.delete(y[0], 10), np.delete(bias, 10).astype(y.dtype))


@pytest.mark.parametrize("block_size", [64, 128], ids=["as-int8", "as-fp8"])
def test_fp8_code_that_is_nan_reaches_its_output(block_size):
    x, w, _ = Case(200, 384, 136, "fp8", block_size).operands()
    w.codes[5, 6], w.codes[380, 131] = 0x7F, 0xFF
    y = run(matmul, x, w)
    assert excess(y, x, w, None) <= 1 and np.isnan(np.float32(y)).sum() == 2 * 200


@each_mma_type
def test_rows_of_no_group_and_weights_of_no_row_may_be_nan(kind):
    x, w, sizes, bias = Case(600, 256, 136, kind, sizes=(200, 0, 90), bias="float32").operands()
    x[290:], w.scales[1] = np.nan, np.nan
    y = run(ragged_dot, x, w, sizes, bias)
    assert excess(y, x, w, sizes, bias) <= 1 and not y[290:].any()


@each_mma_type
def test_long_sums_of_one_sign_keep_their_digits(kind):
    x, w = (
        np.ones((128, 65_536), np.float16),
        jax_fmha.quantize(np.full((65_536, 16), -1 / 64), kind, block_size=128),
    )
    np.testing.assert_allclose(run(matmul, x, w), -1024, rtol=2**-10)


@each_mma_type
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_vmap_rounds_as_single_calls_do(kind, axes):
    x = np.random.default_rng(0).standard_normal((3, 150, 256)).astype(jnp.bfloat16)
    w = random_weight(f"{kind}+order", 3, 256, 136, block_size=128)
    singles = [run(matmul, x[i * (axes[0] == 0)], w[i * (axes[1] == 0)]) for i in range(3)]
    operands = (both if axis == 0 else both[0] for both, axis in zip((x, w), axes, strict=True))
    assert_same(run(jax.vmap(matmul, axes), *operands), np.stack(singles))


@each_mma_type
def test_repeats_in_a_graph_give_equal_bits(kind):
    x, w, _ = jax.device_put(Case(2100, 1024, 4096, kind).operands())
    captured = jax.jit(matmul, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    opposite, first = -x, matmul(x, w)
    for _ in range(100):
        captured(opposite, w)  # So what the call before left in scratch memory is wrong.
        assert jnp.array_equal(captured(x, w), first)


def test_gradients_are_those_of_16_bits():
    x, w, bias = Case(300, 256, 256, "int8", bias="float32").operands()

    def gradients(precision):
        return jax.vjp(lambda x, bias: matmul(x, w, bias, precision=precision), x, bias)[1](x)

    assert_same(gradients("8bit"), gradients(None))


def test_exported_program_rounds_for_any_number_of_rows():
    x, w, _ = Case(300, 256, 136, "int4").operands()
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 256"), x.dtype)
    exported = jax.export.export(jax.jit(matmul), disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS)(
        symbolic, w
    )
    assert excess(np.asarray(exported.call(x, w)), x, w, None) <= 1


@pytest.mark.parametrize(
    ("format", "block_size", "allowed"),
    [("int8", 64, 0.015), ("int4", 64, 0.015), ("fp8", 64, 0.015), ("fp8", 128, 0.03)],
)
def test_large_product_is_near_that_of_16_bits(format, block_size, allowed):
    """By its own choice, and with more rows than the 16-bit kernels take."""
    x = jax.random.normal(jax.random.key(0), (8200, 2048), jnp.bfloat16)
    w = jax_fmha.quantize(jax.random.normal(jax.random.key(1), (2048, 4096)), format, block_size=block_size)
    y, want = (
        np.float32(jax_fmha.quantized_matmul(x, w, precision="8bit")[::41]),
        np.float64(x[::41]) @ by_definition(w),
    )
    assert 0.005 < np.linalg.norm(y - want) / np.linalg.norm(want) < allowed
