"""Described devices and problems, for using the planner without a GPU."""

import importlib.metadata

from jax_fmha import _extension
from jax_fmha._core import runtime

DEVICES = _extension.described_devices()
H100 = DEVICES["sm_90"]


def problem(dtype="bfloat16", head_dim=128, **changes):
    sizes = {"batches": 4, "queries": 4096, "keys": 4096, "query_heads": 16, "key_heads": 16}
    flags = {"causal": False, "reproducible": False, "full_precision": False, "forced": ""}
    dims = {"head_dim": head_dim, "value_dim": head_dim}
    changes.setdefault("extras", extras())
    return _extension.AttentionProblem(dtype=_extension.DType[dtype], **(sizes | flags | dims | changes))


def kernels(problem, device=H100):
    return [*_extension.forward_kernels(problem, device), *_extension.backward_kernels(problem, device)]


def extras(mask=None, bias=None, bias_dtype="bfloat16", **flags):
    """`mask` and `bias` are shapes."""
    flags = {"centers_keys": not flags.get("softcap"), "key_flags": True} | flags
    shapes = {"mask": _extension.PairShape(*mask or ()), "bias": _extension.PairShape(*bias or ())}
    return _extension.ExtraShapes(**shapes, bias_dtype=_extension.DType[bias_dtype], **flags)


def every_option():
    flags = dict.fromkeys(
        ("bounds", "segments", "softcap", "alibi", "sinks", "dropout", "bias_gradient", "traced_scale"), True
    )
    return extras((4, 1, 4096, 4096), (1, 16, 4096, 4096), window_left=1023, **flags)


def product(dtype="float16", scale_dtype="float16", **changes):
    sizes = {"batches": 1, "tokens": 16, "depth": 4096, "results": 4096}
    stored = {"bits": 4, "has_table": True, "has_offsets": False, "block_size": 64, "skew": 0}
    fields = sizes | stored | {"transposed": False, "forced": ""} | changes
    return _extension.ProductProblem(
        dtype=_extension.DType[dtype], scale_dtype=_extension.DType[scale_dtype], **fields
    )


def dense(dtype, layout=(False, False), sizes=(4096, 4096, 4096), batches=1, full_precision=False):
    dtypes = _extension.DType[dtype], _extension.DType["int32" if dtype == "int8" else dtype]
    return _extension.DenseProblem(*dtypes, batches, *sizes, *layout, full_precision, "")


def oldest_nvrtc():
    """The oldest release that we allow. The dev extra installs it beside any other."""
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    return next(file.locate() for file in files if file.name == "libnvrtc.so.12")


def compiler(cache, headers=runtime.KERNEL_SOURCES, nvrtc=None, **policy):
    paths = _extension.CompilerPaths(nvrtc or runtime.nvrtc_library(), headers, cache)
    return _extension.Compiler(paths, _extension.CachePolicy(**policy))
