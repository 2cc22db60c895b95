"""Tells the extension where its compiler, kernel sources and cache are, and registers its handlers."""

import os
from pathlib import Path

import jax
from cuda import pathfinder

from jax_fmha import _extension

ATTENTION_FORWARD = "jax_fmha_attention_forward"
ATTENTION_BACKWARD = "jax_fmha_attention_backward"
ATTENTION_TANGENT = "jax_fmha_attention_tangent"
ATTENTION_SHIFT_GRADIENT = "jax_fmha_attention_shift_gradient"
ATTENTION_KEY_CENTER = "jax_fmha_attention_key_center"
QUANTIZED_MATMUL = "jax_fmha_quantized_product"
DENSE_GEMM = "jax_fmha_dense_product"
_HANDLERS = _extension.handlers()

DISABLED_EXPORT_CHECKS = tuple(map(jax.export.DisabledSafetyCheck.custom_call, _HANDLERS))
"""The `disabled_checks` for `jax.export.export`, which otherwise refuses calls of our kernels."""

KERNEL_SOURCES = Path(_extension.__file__).with_name("_kernels")


def cache_directory() -> Path:
    """Where compiled kernels are kept."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    chosen = os.environ.get("JAX_FMHA_CACHE_DIR") or f"{user_cache}/jax_fmha"
    return Path(os.path.expanduser(chosen)).absolute()


def cache_policy() -> _extension.CachePolicy:
    """How large the cache may grow, and whether a miss is an error."""
    most_bytes = os.environ.get("JAX_FMHA_CACHE_MAX_BYTES") or str(_extension.CachePolicy().most_bytes)
    if not (most_bytes.isdecimal() and int(most_bytes) < 2**63):
        raise ValueError(f"JAX_FMHA_CACHE_MAX_BYTES must be a whole number of bytes, but got {most_bytes!r}")
    required = os.environ.get("JAX_FMHA_REQUIRE_CACHED") or "0"
    if required.lower() not in ("0", "1", "false", "true"):
        raise ValueError(f"JAX_FMHA_REQUIRE_CACHED must be 0, 1, false or true, but got {required!r}")
    return _extension.CachePolicy(int(most_bytes), required.lower() in ("1", "true"))


def nvrtc_library() -> str:
    """NVRTC's path, or "" where none loads: only compiling a kernel then fails."""
    try:
        return pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path or ""
    except RuntimeError:
        return ""


def compiler_paths(cache: Path) -> _extension.CompilerPaths:
    return _extension.CompilerPaths(nvrtc_library(), KERNEL_SOURCES, cache)


# At import, because a program from JAX's compilation cache or from `jax.export` runs without being lowered.
_extension.set_compiler_paths(compiler_paths(cache_directory()))
_extension.set_cache_policy(cache_policy())
for _target, _handlers in _HANDLERS.items():
    jax.ffi.register_ffi_target(_target, _handlers, platform="CUDA")
    jax.ffi.register_ffi_target(_target + _extension.ONE_DEVICE_SUFFIX, _handlers["execute"], platform="CUDA")
    jax.ffi.register_ffi_target_as_batch_partitionable(_target)
