"""The product's handler under XLA on a GPU: graphs, repeats, and very large arrays."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha
from tests.support import products
from tests.support.products import Product

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("implementation", ["cuda:sm90", "cuda:warp"])]


@pytest.mark.parametrize(
    "case",
    [Product(5, 8192, 1024), Product(200, 4096, 4096, "dynamic8"), Product(16, 2048, 30000, "int8")],
    ids=str,
)
def test_repeats_in_a_graph_give_equal_bits(case, implementation):
    x, weight, _, _ = jax.device_put(case.operands())
    multiply = functools.partial(jax_fmha.quantized_matmul, implementation=implementation)
    captured = jax.jit(multiply, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    captured(-x, weight)
    first = multiply(x, weight)
    assert not products.violation(np.asarray(first), np.asarray(x), products.decoded(weight))
    assert all(jnp.array_equal(captured(x, weight), first) for _ in range(200))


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
