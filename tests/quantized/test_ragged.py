"""`quantized_ragged_dot` and its gradients, against a float64 product for each group."""

import dataclasses
import functools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from jax_fmha import quantized_ragged_dot
from tests.quantized import weights
from tests.quantized.weights import KINDS, by_definition, random_weight
from tests.support import marks, products
from tests.support.backends import chosen_implementation, poisoned
from tests.support.compare import assert_close, assert_same
from tests.support.xla import programs

pytestmark = pytest.mark.usefixtures("strict_promotion")

# What computes the products: values of `implementation`, or "standin". Mark those that need a GPU.
IMPLEMENTATIONS = ["xla", "standin", *marks.on_gpu("cuda", "cuda:warp")]


def _ragged_dot(request):
    for implementation in chosen_implementation(request):
        yield functools.partial(quantized_ragged_dot, implementation=implementation)


dot = pytest.fixture(_ragged_dot, name="dot", params=IMPLEMENTATIONS)
cpu_dot = pytest.fixture(
    _ragged_dot, name="cpu_dot", params=[x for x in IMPLEMENTATIONS if isinstance(x, str)]
)


@dataclasses.dataclass(frozen=True)
class Ragged:
    sizes: tuple[int, ...] = (3, 0, 21, 6)
    m: int = 34
    inputs: int = 64
    outputs: int = 48
    kind: str = "nf4"
    block_size: int | None = 32
    dtype: str = "float16"
    bias: str | None = "float32"  # Its dtype.
    seed: int = 0

    def __str__(self):
        return f"{len(self.sizes)}x{self.m}x{self.inputs}x{self.outputs}-{self.kind}-{self.dtype}-{self.seed}"

    def operands(self):
        """x, the weight, the sizes, the bias, and y's cotangent."""
        rng, shape = np.random.default_rng(self.seed), (len(self.sizes), self.inputs, self.outputs)
        x, d_y = (rng.standard_normal((self.m, n)).astype(self.dtype) for n in shape[1:])
        bias = self.bias and (8 * rng.standard_normal(shape[::2])).astype(self.bias)
        w = random_weight(self.kind, *shape, block_size=self.block_size, seed=self.seed)
        return x, w, np.int32(self.sizes), bias, d_y


def rows_of_groups(sizes, m):
    """A slice for each group, and one for the spare rows."""
    ends = np.minimum(np.cumsum([0, *np.maximum(sizes, 0).tolist(), m]), m)
    return list(map(slice, ends[:-1], ends[1:]))


def both_passes(dot, x, w, sizes, bias, d_y):
    """y, and the gradients of x and the bias."""
    y, pull_back = jax.vjp(lambda x, bias: dot(x, w, sizes, bias), x, bias)
    return y, *pull_back(d_y)


def run(dot, *operands):
    return jax.device_get(jax.jit(functools.partial(both_passes, dot))(*operands))


def assert_accurate(results, x, w, sizes, bias, d_y):
    y, d_x, d_bias = results
    assert (y.shape, y.dtype, d_x.shape, d_x.dtype) == (d_y.shape, x.dtype, x.shape, x.dtype)
    *groups, spare = rows_of_groups(sizes, len(x))
    lengths = np.int32([rows.stop - rows.start for rows in groups])
    if (used := lengths.nonzero()[0]).size:
        is_row = np.arange(lengths.max()) < lengths[used, None]

        def padded(rows):
            """`[groups, rows, n]`, so that the rule takes its largest errors over the whole call."""
            stack = np.zeros((*is_row.shape, rows.shape[1]), rows.dtype)
            stack[is_row] = rows[: spare.start]
            return stack

        decoded, row_bias = by_definition(w[used]), None if bias is None else padded(bias.repeat(lengths, 0))
        assert not products.violation(padded(y), padded(x), decoded, row_bias)
        assert not products.violation(padded(d_x), padded(d_y), decoded.mT)
    assert not y[spare].any() and not d_x[spare].any()
    if bias is not None:
        assert d_bias.dtype == bias.dtype
        sums = np.reshape([d_y[rows].astype(np.float64).sum(0) for rows in groups], bias.shape)
        assert_close(d_bias, sums, rtol=float(jnp.finfo(bias.dtype).eps), of_largest=1e-6)


def dense(x, w, sizes, bias=None):
    """JAX's own ragged product, with the decoded weights."""
    decoded, sizes = jax_fmha.dequantize(w, "float32"), jnp.asarray(sizes)
    y = jax.lax.ragged_dot(x.astype(np.float32), decoded, sizes, precision="highest")
    if bias is not None:
        group = jnp.searchsorted(jnp.cumsum(sizes), jnp.arange(len(x)), side="right")
        y += jnp.asarray(bias, np.float32).at[group].get(mode="fill", fill_value=0)
    return y.astype(x.dtype)


def assert_near(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert np.linalg.norm(a - b) <= 2e-3 * np.linalg.norm(b) > 0


def assert_like_dense(dot, program, *arguments):
    """`program(dot, *arguments)` gives the same with `dense`."""
    assert_near(*(jax.jit(functools.partial(program, f))(*arguments) for f in (dot, dense)))


def loss(y):
    return jnp.mean(jnp.square(y.astype(np.float32)))


CASE = Ragged()
ORDERED = Ragged(kind="int4+zeros+order")
CASES = [
    *(
        Ragged(
            (5, 0, 19, 1),
            28,
            75,
            37,
            kind,
            48,
            ("float16", "bfloat16")[i % 2],
            ("float32", None, "float16")[i % 3],
        )
        for i, kind in enumerate(KINDS)
    ),
    Ragged((40,), 40, kind="int8", block_size=None),
    Ragged((0, 0, 1), 1, kind="int8+order"),
    Ragged((0, 0, 700, 1, 0, 0, 0, 0), 701, kind="mxfp4", dtype="bfloat16", bias="bfloat16"),
    Ragged((16, 32, 0, 16), 64, 32, 2050, "nvfp4"),
    Ragged(tuple(np.random.default_rng(0).poisson(0.7, 300).tolist()), 240, 32, 16, "uint4"),
]


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.slow_except("int4+zeros+order", "8x701x64x48", "300x240x32x16")
def test_accuracy(case, dot):
    operands = case.operands()
    assert_accurate(run(dot, *operands), *operands)


def random_case(seed):
    rng, kind = random.Random(seed), KINDS[seed % len(KINDS)]
    m, inputs, outputs = (
        rng.randint(2 ** (bits - 1), 2**bits)
        for bits in (rng.randint(2, 12), rng.randint(5, 11), rng.randint(4, 11))
    )
    count = min(rng.choice([1, 2, 5, 8, 32, 130]), 2**23 // (inputs * outputs))
    shares = [rng.random() ** rng.choice([1, 8]) + 1e-9 for _ in range(count)]
    chosen = rng.choices(range(count), shares, k=rng.choice([m, m, rng.randint(m // 2, m)]))
    sizes, floats = tuple(map(chosen.count, range(count))), ["float16", "bfloat16", "float32"]
    block_size = rng.choice([16, 32, 64, 128, 80, None])
    return Ragged(
        sizes, m, inputs, outputs, kind, block_size, rng.choice(floats[:2]), rng.choice([None, *floats]), seed
    )


@pytest.mark.gpu
@pytest.mark.parametrize("case", [random_case(seed) for seed in range(3 * len(KINDS))], ids=str)
def test_random_products(case):
    forced = ("", *products.FORCED)[case.seed // 2 % 6] if case.seed % 2 else "sm90"
    case, backend = products.UnderJax(f"cuda:{forced}".rstrip(":")).fit(case)
    operands = case.operands()
    with poisoned() as calls:
        results = run(
            functools.partial(quantized_ragged_dot, implementation=backend.implementation), *operands
        )
    assert len(calls) == 2
    assert_accurate(results, *operands)


def test_any_sizes_in_one_program(dot):
    x, w, _, bias, d_y = ORDERED.operands()
    compiled, most = jax.jit(functools.partial(both_passes, dot)), 2**31 - 1
    for sizes in [
        *(34 * np.eye(4)),
        (0, 0, 0, 0),
        (1, 1, 1, 1),
        (16, 16, 1, 1),
        (17, 0, 0, 17),
        (20, 20, 20, 20),
        (5, -3, 7, -most - 1),
        (2, most, most, most),
    ]:
        operands = x, w, np.int32(sizes), bias, d_y
        assert_accurate(jax.device_get(compiled(*operands)), *operands)


@pytest.mark.parametrize("kind", ["nf4", "uint8", "nvfp4", "int4+zeros+order"])
@pytest.mark.slow_except("nf4")
def test_nan_in_empty_groups_and_spare_rows_reaches_nothing(kind, dot):
    operands = x, w, sizes, bias, d_y = Ragged((0, 3, 0, 18, 0), 30, kind=kind).operands()
    for array in (bias, *jax.tree.leaves(w)):
        array[sizes == 0] = np.nan if array.dtype.kind == "f" else 255
    x[21:] = d_y[21:] = np.nan
    assert_accurate(run(dot, *operands), *operands)


def test_nan_stays_in_its_row_and_its_group(dot):
    operands = x, w, _, _, d_y = CASE.operands()
    want = jax.tree.map(np.array, run(dot, *operands))
    x[2, 5] = d_y[3, 7] = w.scales[3, 1, 9] = np.nan
    want[0][2] = want[0][24:30, 9] = want[1][3] = want[1][24:30, 32:] = want[2][2, 7] = np.nan
    assert_same(run(dot, *operands), want)


@pytest.mark.parametrize(
    "case",
    [
        Ragged((0, 0), 0, kind="int8+order"),
        Ragged((), 5, kind="int8+order"),
        Ragged((), 0),
        Ragged((2, 1), 4, inputs=0, kind="int8+order"),
        Ragged((2, 1), 4, outputs=0, kind="nvfp4"),
    ],
    ids=str,
)
def test_empty_arrays(case, dot):
    operands = x, _, sizes, bias, d_y = case.operands()
    want = np.zeros_like(d_y), np.zeros_like(x), np.zeros_like(bias)
    for group, rows in enumerate(rows_of_groups(sizes, case.m)[:-1]):
        want[0][rows], want[2][group] = bias[group], d_y[rows].sum(0, np.float32)
    assert_same(run(dot, *operands), want)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.slow_except("float64")
def test_wide_floats(dtype, float32_matmuls):
    operands = x, w, sizes, bias, d_y = dataclasses.replace(ORDERED, dtype=dtype, bias=dtype).operands()
    want = [np.zeros(array.shape) for array in (d_y, x, bias)]
    for group, rows in enumerate(rows_of_groups(sizes, len(x))[:-1]):
        decoded = by_definition(w[group])
        want[0][rows], want[1][rows] = x[rows] @ decoded + bias[group], d_y[rows] @ decoded.T
        want[2][group] = d_y[rows].sum(0)
    with jax.enable_x64(dtype == "float64"):
        results = run(quantized_ragged_dot, *operands)
    assert {array.dtype.name for array in results} == {dtype}
    assert_close(list(results), want, of_largest=8 * np.finfo(dtype).eps)


@pytest.mark.slow
def test_sizes_of_any_integer_type():
    x, w, sizes, _, _ = CASE.operands()
    want = quantized_ragged_dot(x, w, sizes)
    for given in (CASE.sizes, np.uint64(sizes), jnp.int8(sizes), jnp.uint32(sizes), list(jnp.asarray(sizes))):
        assert_same(quantized_ragged_dot(x, w, given), want)
    want = quantized_ragged_dot(x, w, [3, 0, 31, 0])
    assert_same(quantized_ragged_dot(x, w, jnp.asarray(np.uint32([3, 0, 2**32 - 1, 6]))), want)
    with jax.enable_x64():
        assert_same(quantized_ragged_dot(x, w, jnp.int64([3, 5 - 2**32, 2**32 + 1, 6])), want)


def test_forward_mode_and_second_derivatives(dot):
    x, w, sizes, bias, _ = ORDERED.operands()

    def program(dot, *primals):
        def multiply(x, bias):
            return dot(x, w, sizes, bias)

        def gradients(*primals):
            return jax.grad(lambda *a: 100 * loss(multiply(*a)), (0, 1))(*primals)

        second = jax.grad(lambda *a: 100 * sum(map(loss, gradients(*a))), (0, 1))(*primals)
        return jax.jvp(multiply, primals, jax.tree.map(jnp.flip, primals)), second

    assert_like_dense(dot, program, x, bias)


def float_arrays(w):
    arrays = {name: getattr(w, name) for name in ("scales", "offsets", "table", "output_scales")}
    return {name: np.float32(x) for name, x in arrays.items() if x is not None and x.dtype.kind == "f"}


def weight_gradients(dot, x, w, sizes, floats):
    return jax.grad(lambda floats: loss(dot(x, dataclasses.replace(w, **floats), sizes)))(floats)


@pytest.mark.parametrize("kind", ["nf4", "uint8", "fp8", "nvfp4", "int4+zeros+order"])
@pytest.mark.slow_except("nf4")
def test_float_arrays_of_the_weight_get_their_true_gradients(kind, dot):
    x, w, sizes, _, _ = Ragged(kind=kind).operands()
    floats = float_arrays(w)
    want = jax.device_get(jax.jit(functools.partial(weight_gradients, dense))(x, w, sizes, floats))
    for array in floats.values():
        array[1] = x[30:] = np.nan  # The empty group, and the spare rows.
    assert_near(jax.jit(functools.partial(weight_gradients, dot))(x, w, sizes, floats), want)


def stacked(case, *all_sizes):
    each = [dataclasses.replace(case, sizes=sizes, seed=i).operands() for i, sizes in enumerate(all_sizes)]
    return jax.tree.map(lambda *arrays: np.stack(arrays), *each)


SIZES = (3, 0, 21, 6), (0, 34, 0, 0), (9, 8, 0, 1)


@pytest.mark.parametrize("mapped", ["x", "w", "s", "b", "xs", "wb", "xw", "sb", "xwsb"])
@pytest.mark.slow_except("xs")
def test_vmap_with_its_gradients(mapped, dot):
    """The letters name x, the weight, the sizes and the bias."""
    *operands, d_y = stacked(ORDERED, *SIZES)
    axes = tuple(0 if letter in mapped else None for letter in "xwsb")
    operands = [x if axis == 0 else x[0] for x, axis in zip(operands, axes, strict=True)]
    one = jax.jit(functools.partial(both_passes, dense))
    each = [
        one(*(x[i] if axis == 0 else x for x, axis in zip(operands, axes, strict=True)), d_y[i])
        for i in range(3)
    ]
    y, d_x, d_bias = map(np.stack, zip(*each, strict=True))
    want = y, d_x if "x" in mapped else d_x.sum(0), d_bias if "b" in mapped else d_bias.sum(0)
    assert_near(run(jax.vmap(dot, axes), *operands, d_y), want)


@pytest.mark.slow
def test_nested_vmap(dot):
    x, w, sizes, bias, _ = stacked(CASE, *SIZES)
    y = jax.jit(jax.vmap(jax.vmap(dot, (1, None, 0, None)), (None, 0, None, 0)))(
        x.swapaxes(0, 1), w[:2], sizes, bias[:2]
    )
    one = jax.jit(dense)
    assert_near(y, np.array([[one(x[j], w[i], sizes[j], bias[i]) for j in range(3)] for i in range(2)]))


@pytest.mark.slow
def test_scan_over_layers_with_its_gradient(dot):
    x, *layers, _ = stacked(dataclasses.replace(ORDERED, outputs=64), *SIZES)

    def program(dot, x, layers):
        layer = jax.checkpoint(lambda x, own: (x + dot(x, *own) / 8, None))
        return jax.value_and_grad(lambda x: 100 * loss(jax.lax.scan(layer, x, layers)[0]))(x)

    assert_like_dense(dot, program, x[0], layers)


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.slow_except("False")
def test_export_with_a_symbolic_number_of_rows(x64):
    x, w, sizes, bias, d_y = ORDERED.operands()
    (m,) = jax.export.symbolic_shape("m")
    any_x, any_d_y = (jax.ShapeDtypeStruct((m, array.shape[1]), array.dtype) for array in (x, d_y))
    with jax.enable_x64(x64), jax.default_device("cpu"):
        program = jax.jit(functools.partial(both_passes, quantized_ragged_dot))
        exported = jax.export.export(program, platforms=["cpu"])(any_x, w, sizes, bias, any_d_y)
        restored = jax.export.deserialize(exported.serialize())
        for rows in (34, 2):
            operands = x[:rows], w, sizes, bias, d_y[:rows]
            assert_accurate(jax.device_get(restored.call(*operands)), *operands)


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
@pytest.mark.slow
def test_debug_nans_raises_nothing(kind):
    operands = x, w, sizes, _, _ = Ragged(kind=kind).operands()
    with jax.debug_nans(), jax.debug_infs():
        results = jax.device_get(both_passes(quantized_ragged_dot, *operands))
        gradients = weight_gradients(quantized_ragged_dot, x, w, sizes, float_arrays(w))
    assert_accurate(results, *operands)
    assert_near(gradients, jax.jit(functools.partial(weight_gradients, dense))(x, w, sizes, float_arrays(w)))


@pytest.mark.parametrize("trained", ["x", "scales"])
@pytest.mark.slow_except("x")
def test_experts_are_not_all_decoded_at_once(trained):
    operands = x, w, sizes, _, _ = Ragged((1,) * 64, 64, 512, 512, "int4+zeros+order").operands()
    dot = functools.partial(quantized_ragged_dot, implementation="xla")
    if trained == "scales":
        operands = x, w, sizes, float_arrays(w)
    program = jax.jit(functools.partial(both_passes if trained == "x" else weight_gradients, dot))
    assert program.lower(*operands).compile().memory_analysis().temp_size_in_bytes < w.nbytes * 2


# The mesh axes of the experts, the inputs and the outputs.
PLACED = {
    "experts": ("a", None, None),
    "inputs": (None, "a", None),
    "outputs": (None, None, "a"),
    "experts+inputs": ("a", "b", None),
    "experts+outputs": ("a", None, "b"),
}


def placed(operands, mesh, experts, inputs, outputs):
    x, w, sizes, bias, d_y = operands
    specs = jax.P(None, inputs), jax.P(), jax.P(experts, outputs), jax.P(None, outputs)
    x, *others = jax.device_put((x, sizes, bias, d_y), tuple(jax.NamedSharding(mesh, s) for s in specs))
    return x, weights.placed(w, mesh, experts, inputs, outputs), *others


@pytest.mark.parametrize("kind", ["nvfp4", "int4+zeros+order"])
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("name", PLACED)
@pytest.mark.slow_except("xla-experts+inputs-explicit-nvfp4")
def test_sharded_weights(name, mode, kind, cpu_dot):
    operands = Ragged(kind=kind, outputs=64).operands()
    sharded = placed(operands, programs.mesh_of(jax.devices("cpu"), mode, a=2, b=2), *PLACED[name])
    compiled = jax.jit(functools.partial(both_passes, cpu_dot)).lower(*sharded).compile()
    want = jax.jit(functools.partial(both_passes, dense))
    assert_near(compiled(*sharded), want(*operands))
    assert not weights.are_gathered(compiled)
    # A shard's groups are cut off at row M too.
    too_many = jax.device_put(np.int32([-1, 30, 2**31 - 1, 5]), sharded[2].sharding)
    got = compiled(*sharded[:2], too_many, *sharded[3:])
    assert_near(got, want(*operands[:2], np.int32([0, 30, 4, 0]), *operands[3:]))


@pytest.mark.slow
def test_explicit_axes_of_rows_and_of_sizes_and_the_gradient_of_scales(cpu_dot):
    operands = x, w, sizes, bias, d_y = CASE.operands()
    want = (
        run(dense, *operands),
        jax.jit(functools.partial(weight_gradients, dense))(x, w, sizes, float_arrays(w)),
    )
    mesh = programs.mesh_of(jax.devices("cpu"), "explicit", a=2, b=2)
    with jax.set_mesh(mesh):
        x, sizes, w = (
            jax.device_put(x, jax.P("b")),
            jax.device_put(sizes, jax.P("a")),
            weights.placed(w, mesh, "a", None, None),
        )
        floats = {"scales": w.scales, "table": w.table}
        gradients = jax.jit(functools.partial(weight_gradients, cpu_dot))(x, w, sizes, floats)
        assert_near((run(cpu_dot, x, w, sizes, bias, d_y), gradients), want)


@pytest.mark.parametrize(
    ("kind", "experts"), [("nf4", None), ("nf4", "b"), ("fp8", None), ("int4+zeros+order", "b")]
)
@pytest.mark.slow_except("nf4-b")
def test_vmap_over_an_explicit_axis(kind, experts):
    def program(dot, x, w, sizes, floats):
        return jax.vmap(lambda *own: (dot(*own[:3]), weight_gradients(dot, *own)))(x, w, sizes, floats)

    x, w, sizes, _, _ = stacked(Ragged(kind=kind), *SIZES[:2])
    floats, mesh = float_arrays(w), programs.mesh_of(jax.devices("cpu"), "explicit", a=2, b=2)
    one = jax.jit(lambda *own: (dense(*own[:3]), weight_gradients(dense, *own)))
    each = [one(*jax.tree.map(lambda a, i=i: a[i], (x, w, sizes, floats))) for i in range(2)]
    with jax.set_mesh(mesh):
        x, sizes = jax.device_put((x, sizes), jax.P("a"))
        w, floats = jax.device_put((w, floats), jax.P("a", experts))
        got = jax.jit(functools.partial(program, quantized_ragged_dot))(x, w, sizes, floats)
    assert_near(got, jax.tree.map(lambda *arrays: np.stack(arrays), *each))


@pytest.mark.parametrize("kind", ["nf4", "int4+zeros+order"])
@pytest.mark.slow_except("xla-nf4")
def test_experts_under_shard_map(kind, cpu_dot):
    operands = Ragged(kind=kind, outputs=64).operands()
    mesh = programs.mesh_of(jax.devices("cpu"), "manual", a=2, b=2)
    in_specs = jax.P(), weights.specs(operands[1], "a", None, "b"), jax.P(), jax.P("a", "b")

    @jax.shard_map(mesh=mesh, in_specs=in_specs, out_specs=jax.P(None, "b"))
    def multiply(x, w, sizes, bias):
        first, count = jax.lax.axis_index("a") * len(bias), len(bias)
        start = jnp.where(jnp.arange(len(sizes)) < first, sizes, 0).sum()
        y = cpu_dot(jnp.roll(x, -start, 0), w, jax.lax.dynamic_slice_in_dim(sizes, first, count), bias)
        return jax.lax.psum(jnp.roll(y, start, 0), "a")

    assert_near(run(multiply, *placed(operands, mesh, "a", None, "b")), run(dense, *operands))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"group_sizes": [3, -1, 2, 0]},
            ValueError,
            r"at least 0 and sum to at most x's 34 rows, but got \[",
        ),
        ({"group_sizes": np.int32([30, 0, 5, 0])}, ValueError, "sum to at most x's 34 rows"),
        ({"group_sizes": np.int64([2**63 - 1] * 2 + [2, 0])}, ValueError, "sum to at most x's 34 rows"),
        ({"group_sizes": [1, 2, 3]}, ValueError, r"shape \(4,\), one for each weight, but got \(3,\)"),
        ({"group_sizes": [1.0, 2, 3, 4]}, TypeError, "group_sizes must be ints, but got float64"),
        ({"group_sizes": np.ones(4, bool)}, TypeError, "group_sizes must be ints, but got bool"),
        ({"x": np.ones((2, 17, 64), np.float16)}, ValueError, r"x must have shape \[M, 64\]"),
        ({"x": np.ones(64, np.float16)}, ValueError, r"x must have shape \[M, 64\]"),
        ({"w": random_weight("nf4", 64, 48)}, ValueError, "use quantized_matmul for one weight"),
        ({"w": random_weight("nf4", 2, 4, 64, 48)}, ValueError, "use jax.vmap"),
        ({"w": np.ones((4, 64, 48))}, TypeError, "w must be a QuantizedWeight"),
        ({"bias": np.ones(48, np.float32)}, ValueError, r"bias must have shape \(4, 48\)"),
        ({"implementation": "cublas"}, ValueError, "implementation must be None or one of"),
    ],
)
def test_bad_arguments(change, error, message):
    x, w, sizes, _, _ = CASE.operands()
    with pytest.raises(error, match=message):
        quantized_ragged_dot(**{"x": x, "w": w, "group_sizes": sizes} | change)
