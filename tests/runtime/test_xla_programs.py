"""Results are right whatever XLA makes of the program around a call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_fmha
from jax_fmha._core import slice_fusion
from tests.support.arrays import normal
from tests.support.compare import assert_close
from tests.support.xla import programs, random_programs
from tests.support.xla.buffers import Compiled, needs_slices_in_place, slices_in_place


def operations(implementation=None):
    """Each takes three arrays [2, T, N, 64], and gives another."""

    def attention(*operands):
        return jax_fmha.attention(*operands, scale=0.01, is_causal=True, implementation=implementation)

    def gemm(x, y, _):
        a, b = x.reshape(-1, 256), y.reshape(-1, 256)[:256]
        return jax_fmha.gemm(a, b, alpha=1 / 16, implementation=implementation).reshape(x.shape)

    def quantized_matmul(x, *_):
        y = jax_fmha.quantized_matmul(x.reshape(-1, 256), weight(), implementation=implementation)
        return y.reshape(x.shape)

    return {f.__name__: f for f in (attention, gemm, quantized_matmul)}


@functools.cache
def weight():
    with jax.ensure_compile_time_eval(), jax.default_device("cpu"):
        values = np.random.default_rng(1).standard_normal((256, 256), np.float32) / 16
        return jax.device_get(jax_fmha.quantize(values, "nf4"))


def over_its_operand(f, h):
    return h.at[1].set(f(h[1], h[1], h[1]))


def over_one_of_three(f, h):
    return h.at[2].set(f(h[2], h[1], h[0]))


def in_a_loop(f, h):
    return lax.fori_loop(0, 3, lambda i, h: lax.dynamic_update_index_in_dim(h, f(h[i], h[i], h[i]), i, 0), h)


def into_a_flat_buffer(f, h):
    return h.ravel().at[1 : 1 + h[0].size].set(f(h[0], h[1], h[2]).ravel())


UPDATES = over_its_operand, over_one_of_three, in_a_loop, into_a_flat_buffer
each_update = pytest.mark.parametrize("update", UPDATES)
each_operation = pytest.mark.parametrize("name", operations())
STACK = jax.ShapeDtypeStruct((3, 2, 256, 2, 64), jnp.bfloat16)


def assert_within_a_percent(got, want):
    assert all(np.isfinite(np.float32(x)).all() for x in jax.tree.leaves(want))
    assert_close(got, want, of_largest=0.01)


def exported(function, *arguments):
    export = jax.export.export(
        jax.jit(function), platforms=["cuda"], disabled_checks=jax_fmha.DISABLED_EXPORT_CHECKS
    )
    return jax.export.deserialize(export(*arguments).serialize()).call


@pytest.fixture
def as_in_release_0_1(monkeypatch):
    """Programs that it exported have no barriers."""
    monkeypatch.setattr(slice_fusion, "_barrier", lambda x: x)


@each_update
@each_operation
@pytest.mark.parametrize("donated", [(), 0], ids=["kept", "donated"])
@pytest.mark.slow_except("donated and in_a_loop")
def test_no_result_lies_on_an_operand(name, update, donated):
    function = jax.jit(functools.partial(update, operations()[name]), donate_argnums=donated)
    assert not Compiled.of(function, STACK).overlaps()


@each_operation
def test_no_result_of_an_exported_program_lies_on_an_operand(name):
    x = jax.ShapeDtypeStruct(STACK.shape[1:], STACK.dtype)
    function = functools.partial(over_its_operand, exported(operations()[name], x, x, x))
    assert not Compiled.of(jax.jit(function, donate_argnums=0), STACK).overlaps()


@needs_slices_in_place
@each_update
def test_an_overlap_would_be_noticed(update, as_in_release_0_1):
    function = jax.jit(functools.partial(update, operations()["attention"]), donate_argnums=0)
    assert Compiled.of(function, STACK).overlaps()


@each_update
@each_operation
@pytest.mark.slow_except("over_its_operand")
def test_update_gives_what_separate_buffers_do(name, update, implementation):
    """On a GPU the arrays are large enough for blocks to overtake one another."""
    is_large = jax.default_backend() == "gpu" and implementation in ("cuda", "cuda:warp")
    h = normal(3, 2, *(4096, 16) if is_large else (128, 4), 64, dtype=jnp.bfloat16)
    operation = operations(implementation)[name]

    def apart(*operands):
        return lax.optimization_barrier(operation(*map(lax.optimization_barrier, operands)))

    want = jax.jit(functools.partial(update, apart))(h)
    for donated in ((), 0):
        got = jax.jit(functools.partial(update, operation), donate_argnums=donated)(jnp.asarray(h))
        np.testing.assert_array_equal(np.asarray(got), np.asarray(want))


@pytest.mark.gpu
@needs_slices_in_place
@each_operation
def test_program_exported_by_release_0_1_is_refused_only_where_it_overlaps(name, as_in_release_0_1):
    h = normal(*STACK.shape, dtype=STACK.dtype)
    call = exported(operations()[name], *h)
    want = h.copy()
    want[1] = call(h[1], h[1], h[1])
    function = functools.partial(over_its_operand, call)
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"on top of another.*export it again"):
        jax.jit(function, donate_argnums=0)(jnp.asarray(h)).block_until_ready()
    remedy = {"xla_gpu_enable_dynamic_slice_fusion": False}
    got = jax.jit(function, donate_argnums=0, compiler_options=remedy)(jnp.asarray(h))
    np.testing.assert_array_equal(np.asarray(got), want)


def scanned_gradient(wrap=lambda layer: layer):
    def layer(x, w):
        return x + jax_fmha.attention(x * w, x, x), None

    def loss(x, weights):
        return lax.scan(wrap(layer), x, weights)[0].astype(jnp.float32).sum()

    return jax.jit(jax.grad(loss, (0, 1)))


LAYERS = normal(2, 128, 2, 64, dtype=jnp.bfloat16), normal(3, 64, dtype=jnp.bfloat16) / 8


@pytest.mark.parametrize(
    "wrap",
    [lambda layer: layer, functools.partial(jax.checkpoint, policy=jax_fmha.checkpoint_policy)],
    ids=["plain", "checkpoint_policy"],
)
def test_no_kernel_runs_twice_under_scan(wrap):
    compiled = Compiled.of(scanned_gradient(wrap), *LAYERS)
    assert programs.passes(compiled.hlo) == {"forward": 1, "backward": 1} and not compiled.clones()


@pytest.mark.skipif(not (0, 11, 1) <= jax.__version_info__ < (0, 12), reason="only these releases clone")
def test_a_clone_would_be_noticed(as_in_release_0_1):
    assert Compiled.of(scanned_gradient(), *LAYERS).clones() == {"forward": 1}


@needs_slices_in_place
@pytest.mark.parametrize("tokens", [1, 512])
def test_scan_reads_stacked_quantized_weights_and_caches_in_place(tokens):
    def layer(x, parts):
        weight, keys, values = parts
        query = jax_fmha.quantized_matmul(x, weight).reshape(2, tokens, 2, 128)
        return jnp.tile(jax_fmha.attention(query, keys, values).reshape(-1, 128), 2), None

    weights = jax.tree.map(lambda x: np.stack([x] * 3), weight())
    stacks = (
        weights,
        normal(3, 2, 512, 1, 128, dtype=jnp.bfloat16),
        normal(3, 2, 512, 1, 64, dtype=jnp.bfloat16),
    )
    function = jax.jit(lambda x, stacks: lax.scan(layer, x, stacks)[0])
    # All but the weight's table of 16 values, which is too small for XLA.
    assert (
        slices_in_place(Compiled.of(function, normal(2 * tokens, 256, dtype=jnp.bfloat16), stacks).hlo) == 4
    )


@needs_slices_in_place
@pytest.mark.parametrize("weight_is_first", [False, True])
def test_gemm_reads_its_larger_operand_in_place(weight_is_first):
    def layer(x, w):
        return jax_fmha.gemm(w, x) if weight_is_first else jax_fmha.gemm(x, w), None

    function = jax.jit(lambda x, stack: lax.scan(layer, x, stack)[0])
    x = normal(*(256, 16) if weight_is_first else (16, 256), dtype=jnp.bfloat16)
    assert slices_in_place(Compiled.of(function, x, normal(3, 256, 256, dtype=jnp.bfloat16)).hlo) == 1


def last_token(attention, x):
    return attention(x[:, -1:], x, x)


def over_a_prefix(attention, x):
    return attention(x, x[:, :64], x[:, :64])


def with_its_own_bias(attention, x):
    return attention(x, x, x, x.ravel()[:128])


def with_one_latent_row(attention, x):
    row = x.reshape(1, 1, 1, -1)
    return attention(row, row, row[..., :128])


def with_a_view_as_bias(attention, x):
    return attention(x, x, x, x.ravel()[:256].view(jnp.float32))


def scanned(layer, implementation=None):
    attention = functools.partial(jax_fmha.attention, implementation=implementation)
    return jax.jit(lambda stack: lax.map(functools.partial(layer, attention), stack))


NESTINGS = last_token, over_a_prefix, with_its_own_bias
ELEMENTS = normal(3, 1, 128, 2, 64, dtype=jnp.bfloat16)


@pytest.mark.parametrize("layer", [*NESTINGS, with_one_latent_row, with_a_view_as_bias])
def test_operand_that_is_a_slice_of_another_compiles(layer):
    assert programs.kernel_calls(Compiled.of(scanned(layer), ELEMENTS).hlo) == {"forward": 1}


@pytest.mark.parametrize("layer", NESTINGS)
@pytest.mark.slow
def test_operand_that_is_a_slice_of_another_is_right(layer, implementation):
    want = [layer(jax.nn.dot_product_attention, x) for x in ELEMENTS.astype(np.float32)]
    assert_within_a_percent(scanned(layer, implementation)(ELEMENTS), np.stack(want))


@pytest.mark.parametrize("seed", range(70))
@pytest.mark.slow
def test_generated_program_has_no_overlap_and_no_clone(seed):
    program = random_programs.program(seed)
    compiled = Compiled.of(program.jitted("cuda"), *program.arguments())
    assert programs.kernel_calls(compiled.hlo), program
    assert not compiled.overlaps() and not compiled.clones(), program


def assert_program_is_right(program, device, **options):
    with jax.default_device("cpu"):
        want = program.jitted("cpu", is_plain=True)(*program.arguments())
    function = program.jitted({"gpu": "cuda"}.get(device.platform, "cpu"), **options)
    for _ in range(2):  # The second run replays CUDA graphs.
        assert_within_a_percent(function(*jax.device_put(program.arguments(), device)), want)


@pytest.mark.parametrize("seed", range(14))
@pytest.mark.slow
def test_generated_program_on_the_cpu(seed):
    assert_program_is_right(random_programs.program(seed), jax.devices("cpu")[0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "seed", [pytest.param(seed, marks=[pytest.mark.soak] * (seed >= 70)) for seed in range(500)]
)
def test_generated_program_on_the_gpu(seed):
    options = {"xla_gpu_graph_min_graph_size": 1} if seed % 2 else {}  # Every call is then in a graph.
    assert_program_is_right(random_programs.program(seed), jax.devices()[0], compiler_options=options)
