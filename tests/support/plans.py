"""Described devices and problems, for using the planner without a GPU."""

from jax_fmha import _extension, _runtime

H100 = _extension.Device(
    compute_capability=90, multiprocessors=132, shared_bytes_per_block=232448, l2_bytes=50 << 20
)


def problem(dtype="bfloat16", head_dim=128, **changes):
    sizes = {"batches": 4, "queries": 4096, "keys": 4096, "query_heads": 16, "key_heads": 16}
    flags = {"causal": False, "reproducible": False}
    dims = {"head_dim": head_dim, "value_dim": head_dim}
    return _extension.AttentionProblem(dtype=_extension.DType[dtype], **(sizes | flags | dims | changes))


def kernels(problem, device=H100):
    return [_extension.forward_kernel(problem, device), *_extension.backward_kernels(problem, device)]


def compiler(cache, headers=_runtime.KERNEL_SOURCES):
    return _extension.Compiler(_extension.CompilerPaths(_runtime.nvrtc_library(), headers, cache))
