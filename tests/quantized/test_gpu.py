"""The product's handler under XLA on a GPU: graphs, repeats, and very large arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.quantized import test_ragged
from tests.support import products
from tests.support.products import Product

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("implementation", ["cuda:sm90", "cuda:warp"])]


@pytest.mark.parametrize(
    "case",
    [
        Product(5, 8192, 1024),
        Product(200, 4096, 4096, "dynamic8"),
        Product(16, 2048, 30000, "int8"),
        Product(1, 4096, 4096, "int4+order", 128),
        Product(300, 24576, 256, "int4+zeros+order", 128),
    ],
    ids=str,
)
def test_repeats_in_a_graph_give_equal_bits(case, implementation):
    x, weight, _, _ = jax.device_put(case.operands())
    multiply = functools.partial(jax_fmha.quantized_matmul, implementation=implementation)
    captured = jax.jit(multiply, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    opposite, first = -x, multiply(x, weight)
    assert not products.violation(np.asarray(first), np.asarray(x), products.decoded(weight))
    for _ in range(200):
        captured(opposite, weight)  # So what the call before left in temporary memory is wrong.
        assert jnp.array_equal(captured(x, weight), first)


@pytest.mark.parametrize(
    "case",
    [
        Product(
            1000, 256, 4500, "int8", dtype="bfloat16", bias="float32"
        ),  # The last wave's tiles are halved.
        Product(900, 4500, 192, "nf4"),  # So are the gradient's.
        Product(3000, 130, 4097, "dynamic8", bias="float16"),
        Product(24, 512, 70_000, "uint4", 32),
        Product(1000, 200, 4500, "int4+order", 128),
    ],
    ids=str,
)
def test_blocks_that_take_several_tiles(case, implementation):
    assert not products.violations(products.UnderJax(implementation), *case.operands())


@pytest.mark.parametrize(("kind", "m"), [("nf4", 600), ("dynamic8", 9000), ("int4+zeros", 20_000)])
def test_blocks_that_take_tiles_of_several_groups(kind, m, implementation):
    sizes = np.random.default_rng(0).multinomial(m - 300, np.arange(70) ** 2 / np.sum(np.arange(70) ** 2))
    operands = test_ragged.Ragged(tuple(sizes), m, 640, 700, kind).operands()
    dot = functools.partial(jax_fmha.quantized_ragged_dot, implementation=implementation)
    test_ragged.assert_accurate(test_ragged.run(dot, *operands), *operands)


def test_last_outputs_of_a_weight_of_over_4_gib(implementation):
    x, weight, _, _ = Product(2, 8192, 128, "int8").operands()
    copies = 4100

    @jax.jit
    def first_and_last(x, weight):
        wide = jax.tree.map(lambda array: jnp.tile(array, (1, copies)), weight)
        wide = dataclasses.replace(wide, layout=dataclasses.replace(wide.layout, outputs=128 * copies))
        y = jax_fmha.quantized_matmul(x, wide, implementation=implementation)
        return y[:, :128], y[:, -128:]

    for y in jax.device_get(first_and_last(x, weight)):
        assert not products.violation(y, x, products.decoded(weight))
