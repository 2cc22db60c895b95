"""Tells the extension where its compiler, kernel sources and cache are, and registers its handlers."""

import os
from pathlib import Path

import jax
from cuda import pathfinder

from jax_fmha import _extension

ATTENTION_FORWARD = "jax_fmha_attention_forward"
ATTENTION_BACKWARD = "jax_fmha_attention_backward"
QUANTIZED_PRODUCT = "jax_fmha_quantized_product"
DENSE_PRODUCT = "jax_fmha_dense_product"
_HANDLERS = {
    ATTENTION_FORWARD: _extension.attention_forward_handlers(),
    ATTENTION_BACKWARD: _extension.attention_backward_handlers(),
    QUANTIZED_PRODUCT: _extension.quantized_product_handlers(),
    DENSE_PRODUCT: _extension.dense_product_handlers(),
}

# `jax.export` refuses a custom call that is not JAX's own, unless these are its `disabled_checks`.
DISABLED_EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, _HANDLERS))

KERNEL_SOURCES = Path(_extension.__file__).with_name("_kernels")


def cache_directory() -> Path:
    """Where compiled kernels are kept."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("JAX_FMHA_CACHE_DIR") or f"{user_cache}/jax_fmha"
    return Path(os.path.expanduser(chosen)).absolute()


def nvrtc_library() -> str:
    """NVRTC's path, or "" where none loads: only compiling a kernel then fails."""
    try:
        return pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""
    except RuntimeError:
        return ""


# At import, because a program from JAX's compilation cache or from `jax.export` runs without being lowered.
_extension.set_compiler_paths(_extension.CompilerPaths(nvrtc_library(), KERNEL_SOURCES, cache_directory()))
for _target, _handlers in _HANDLERS.items():
    jax.ffi.register_ffi_target(_target, _handlers, platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
