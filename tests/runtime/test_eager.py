"""A call outside `jit` copies no large operand."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_fmha

TABLE, LENGTHS = np.int32([[3, 1], [0, 2]]), np.int32([20, 32])


def ones(*shape, dtype=jnp.bfloat16):
    return jnp.ones(shape, dtype)


def paged(query, pool):
    return jax_fmha.paged_attention(query, pool, pool, TABLE, LENGTHS)


def reading(x, table):
    return jax_fmha.attention(x, x, x, score_mod=lambda score, b, h, p, j: score + table[p, j])


def weight():
    return jax_fmha.quantize(ones(528, 512), "int8")


# A function, and what makes its arguments, of which the last is the large one.
CALLS = {
    "pool": (paged, lambda: (ones(2, 1, 2, 16), ones(501, 16, 2, 16))),
    "pool-under-vmap": (jax.vmap(paged, (0, None)), lambda: (ones(3, 2, 1, 2, 16), ones(502, 16, 2, 16))),
    "pool-under-grad": (
        jax.grad(lambda query, pool: paged(query, pool).sum()),
        lambda: (ones(2, 1, 2, 16), ones(503, 16, 2, 16)),
    ),
    "mapped-pool": (jax.vmap(paged), lambda: (ones(2, 2, 1, 2, 16), ones(2, 251, 16, 2, 16))),
    "cache-under-vmap": (
        jax.vmap(lambda query, cache: jax_fmha.attention(query, cache, cache), (0, None)),
        lambda: (ones(3, 1, 2, 16), ones(4001, 2, 16)),
    ),
    "bias": (
        lambda x, bias: jax_fmha.attention(x, x, x, bias),
        lambda: (ones(1, 301, 2, 8), ones(2, 301, 301)),
    ),
    "mask": (
        lambda x, mask: jax_fmha.attention(x, x, x, mask=mask),
        lambda: (ones(1, 302, 2, 8), ones(302, 302, dtype=bool)),
    ),
    "table": (reading, lambda: (ones(1, 303, 2, 8), ones(303, 303))),
    "stacked-parts": (
        lambda residuals, outputs: jax_fmha.merge_attention(outputs, residuals),
        lambda: (ones(9, 64, 2, dtype=jnp.float32), ones(9, 64, 2, 64)),
    ),
    "shared-matrix": (jax_fmha.gemm, lambda: (ones(2, 3, 504), ones(504, 256))),
    "weight-under-vmap": (
        jax.vmap(lambda x, bias, w: jax_fmha.quantized_matmul(x, w, bias), (0, 0, None)),
        lambda: (ones(3, 2, 528), ones(3, 512), weight()),
    ),
}


def sizes(types):
    return [math.prod(map(int, dims.split("x")[:-1])) for dims in re.findall(r"tensor<([\dx]*)", types)]


def programs_of(call, folder):
    """The sizes of the operands and of the results of each program that it compiles."""
    jax.config.update("jax_dump_ir_to", str(folder))
    try:
        jax.block_until_ready(call())
    finally:
        jax.config.update("jax_dump_ir_to", "")
    texts = (path.read_text() for path in folder.glob("*compile.mlir"))
    return [tuple(map(sizes, re.search(r"public @main\((.*)\) -> (.*)", text).groups())) for text in texts]


@pytest.mark.parametrize("name", CALLS)
def test_large_operand_goes_to_one_program_whose_results_are_small(name, tmp_path):
    function, make = CALLS[name]
    arguments = make()
    large = jax.tree.leaves(arguments[-1])[0].size
    programs = programs_of(lambda: function(*arguments), tmp_path)
    assert sum(large in operands for operands, _ in programs) == 1
    assert sum(sum(results) for _, results in programs) < large / 2


@pytest.mark.parametrize("format", ["dynamic8", "uint4"])
def test_quantize_is_one_program(format, tmp_path):
    kernel = ones(505, 96)
    assert len(programs_of(lambda: jax_fmha.quantize(kernel, format), tmp_path)) == 1


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_temporary_memory_does_not_grow_with_the_pool(implementation):
    @jax.jit
    def attend(query, key_pages, value_pages):
        return jax_fmha.paged_attention(
            query, key_pages, value_pages, TABLE, LENGTHS, implementation=implementation
        )

    def temporary_bytes(pages):
        pool = jax.ShapeDtypeStruct((pages, 16, 8, 128), jnp.bfloat16)
        return attend.lower(ones(2, 1, 8, 128), pool, pool).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4000) == temporary_bytes(400)
