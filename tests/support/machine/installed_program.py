"""Uses an installed package: its portable path, its planner and its kernels' source. Prints where it is."""

import importlib.metadata
import tempfile

import jax
import jax.numpy as jnp

import jax_fmha
from jax_fmha import _extension
from jax_fmha._core import runtime

assert jax_fmha.__version__ == importlib.metadata.version("jax_fmha")
x = jnp.ones((1, 8, 2, 64), jnp.bfloat16)
assert (jax.grad(lambda v: jax_fmha.attention(x, x, v).astype("float32").sum())(x) == 1).all()
(kernel,) = jax_fmha.explain(x, x, x, device="sm_90").forward
with tempfile.TemporaryDirectory() as cache:
    paths = _extension.CompilerPaths(runtime.nvrtc_library(), runtime.KERNEL_SOURCES, cache)
    assert _extension.Compiler(paths).compile(kernel.source, kernel.architecture).cubin
print(jax_fmha.__file__)
