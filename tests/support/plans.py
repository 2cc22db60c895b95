"""Described devices and problems, for using the planner without a GPU."""

import importlib.metadata
import types

import jax.numpy as jnp

from jax_fmha import _extension
from jax_fmha._core import runtime
from jax_fmha._core.custom_call import array_type, attributes_from

DEVICES = _extension.described_devices()
H100 = DEVICES["sm_90"]


def dry_run(target, operands, results, attributes, device):
    """Arrays are (shape, dtype), operands by name. The call gets the scratch memory that it asks for."""

    def typed(shape=(0,), dtype="float32"):
        return array_type(shape, jnp.dtype(dtype))

    rows = [
        row for row in _extension.operation(target).operands if row.name in operands or not row.announced_by
    ]
    attributes = attributes | {row.announced_by: True for row in rows if row.announced_by}
    operands, results = [typed(*operands.get(row.name, ())) for row in rows], [typed(*x) for x in results]
    scratch = _extension.dry_run(target, operands, [*results, typed()], attributes).scratch_bytes.value
    return _extension.dry_run(target, operands, [*results, typed([scratch], "uint8")], attributes, device)


def problem(dtype="bfloat16", head_dim=128, **changes):
    sizes = {"batches": 4, "queries": 4096, "keys": 4096, "query_heads": 16, "key_heads": 16}
    flags = {"causal": False, "reproducible": False, "full_precision": False, "forced": ""}
    fields = {"dtype": dtype, "head_dim": head_dim, "value_dim": head_dim, "shares_keys": False, "extras": {}}
    return types.SimpleNamespace(**(sizes | flags | fields | changes))


def extras(mask=None, bias=None, bias_dtype="bfloat16", **flags):
    """`mask` and `bias` are shapes. `key_bias` adds a second bias, which has only the keys' axis."""
    return {"mask": mask, "bias": bias, "bias_dtype": bias_dtype, **flags}


def every_option():
    flags = dict.fromkeys(
        ("bounds", "segments", "softcap", "alibi", "sinks", "dropout", "bias_gradient", "traced_scale"), True
    )
    flags |= {"key_bias": True, "max_score": True}
    return extras((4, 1, 4096, 4096), (1, 16, 4096, 4096), window_left=1023, traced_window=True, **flags)


def _attention(p):
    """The forward call's operands and attributes, and the shape of its LSE. With `shares_keys` there are
    three batch dims, and the keys lack the second."""
    has, batch = p.extras.get, (p.batches, 2, 2) if p.shares_keys else (p.batches,)
    rows, keys = (*batch, p.queries, p.query_heads), (p.batches, *(1, 2) * p.shares_keys, p.keys, p.key_heads)
    page_size, heads = has("page_size", 0), (*batch, p.query_heads)
    optional = {
        "bounds": has("bounds") and ((*batch, 3), "int32"),
        "query_segments": has("segments") and ((*batch, p.queries), "int32"),
        "key_segments": has("segments") and ((*batch, p.keys), "int32"),
        "mask": has("mask") and (has("mask"), "bool"),
        "bias": has("bias") and (has("bias"), has("bias_dtype")),
        "bias1": has("key_bias") and ((*batch, 1, 1, p.keys), "float32"),
        "slopes": has("alibi") and (heads, "float32"),
        "sinks": has("sinks") and (heads, "float32"),
        "seeds": has("dropout") and ((*heads, 2), "uint32"),
        "page_table": page_size and ((*batch, p.keys // page_size), "int32"),
        "scale": has("traced_scale") and (batch, "float32"),
        "window": has("traced_window") and ((*batch, 2), "int32"),
    }
    operands = {name: x for name, x in optional.items() if x} | {
        "query": ((*rows, p.head_dim), p.dtype),
        "key": ((*keys, p.head_dim), p.dtype),
        "value": ((*keys, p.value_dim), p.dtype),
    }
    attributes = {name: getattr(p, name) for name in ("causal", "reproducible", "full_precision", "forced")}
    attributes |= {name: has(name, _extension.UNLIMITED_WINDOW) for name in ("window_left", "window_right")}
    return operands, attributes | {"softcap": float(has("softcap", 0)), "page_size": page_size}, rows


def _attention_backward(p):
    operands, attributes, rows = _attention(p)
    operands |= dict.fromkeys(("output", "d_output"), ((*rows, p.value_dim), p.dtype))
    return operands | dict.fromkeys(("lse", "lse_lo"), (rows, "float32")), attributes, rows


def forward_kernels(p, device=H100):
    operands, attributes, rows = _attention(p)
    attributes["has_max_score"] = p.extras.get("max_score", False)
    return dry_run(
        runtime.ATTENTION_FORWARD, operands, [((*rows, p.value_dim), p.dtype)], attributes, device
    ).kernels


def backward_kernels(p, device=H100):
    """With the keys' flags, and their center where it applies."""
    operands, attributes, rows = _attention_backward(p)
    batch = rows[:-2]
    operands["key_flags"] = (*batch, 1, p.key_heads, 1), "uint8"
    if not attributes["softcap"]:
        operands["key_center"] = (*batch, 1, p.key_heads, p.head_dim), p.dtype

    def with_splits(splits, device):
        d_key, d_value = (
            ((*batch, p.keys, p.key_heads, splits, n), p.dtype) for n in (p.head_dim, p.value_dim)
        )
        d_bias = (p.extras["bias"], "float32") if p.extras.get("bias_gradient") else ()
        results = operands["query"], d_key, d_value, d_bias, *[()] * ("bias1" in operands)
        return dry_run(runtime.ATTENTION_BACKWARD, operands, results, attributes, device)

    return with_splits(with_splits(1, None).result_splits, device).kernels


def shift_kernels(p, device=H100):
    operands, attributes, rows = _attention_backward(p)
    sums = (*rows, 3 if "scale" in operands else 1), "float32"  # A traced scale has a gradient.
    return dry_run(runtime.ATTENTION_SHIFT_GRADIENT, operands, [sums], attributes, device).kernels


def tangent_kernels(p, device=H100, moving=("query", "key", "value", "bias", "slopes", "scale")):
    operands, attributes, rows = _attention(p)
    operands |= {f"d_{name}": operands[name] for name in moving if name in operands}
    results = ((*rows, p.value_dim), p.dtype), (rows, "float32")
    return dry_run(runtime.ATTENTION_TANGENT, operands, results, attributes, device).kernels


def kernels(problem, device=H100):
    return [*forward_kernels(problem, device), *backward_kernels(problem, device)]


# The array that each has beside codes and scales, with its dtype if that is not the scales'.
CODECS = {
    "table": ("table", "float32"),
    "integer": (),
    "offsets": ("offsets", None),
    "zero_points": ("zero_points", "uint8"),
    "fp8": (),
    "mxfp4": (),
    "nvfp4": ("output_scales", "float32"),
}


def quantized(dtype="float16", scale_dtype="float16", codec="table", **changes):
    sizes = {"batches": 1, "m": 16, "k": 4096, "n": 4096, "groups": 0, "shares_weight": False}
    stored = {"bits": 4, "block_size": 64, "skew": 0, "float_codes": "fp" in codec}
    fields = (
        sizes | stored | {"transposed": False, "forced": "", "has_order": False, "eight_bit": False} | changes
    )
    fields |= {"bits": int(codec[-1])} if "fp" in codec else {}
    scale_dtype = "uint8" if "fp4" in codec else scale_dtype
    return types.SimpleNamespace(dtype=dtype, scale_dtype=scale_dtype, codec=codec, **fields)


def quantized_plan(p, device=H100):
    """The plan does not depend on the shape of the weight's arrays. `shares_weight` is like `shares_keys`."""
    batch, own = ((p.batches, 2, 2), (p.batches, 1, 2)) if p.shares_weight else ((p.batches,),) * 2
    batch, own = ((*batch, 1), (*own, p.groups)) if p.groups else (batch, own)
    operands = {"x": ((*batch, p.m, p.k), p.dtype), "codes": ((*own, 1, 16), "uint8")}
    operands |= {"scales": ((*own, 1, 16), p.scale_dtype)}
    operands |= {"group_sizes": ((*own, 1, 1), "int32")} if p.groups else {}
    if CODECS[p.codec]:
        name, dtype = CODECS[p.codec]
        operands[name] = (*own, 1, 2**p.bits if name == "table" else 16), dtype or p.scale_dtype
    y, attributes = ((*batch, p.m, p.n), p.dtype), attributes_from(runtime.QUANTIZED_MATMUL, p)
    results, inputs = [y], p.n if p.transposed else p.k
    if p.has_order:
        operands["input_order"] = (*own, 1, inputs), "int32"
        results.append(((*batch, p.m, inputs), p.dtype))
    return dry_run(runtime.QUANTIZED_MATMUL, operands, results, attributes, device)


def quantized_kernels(problem, device=H100):
    return quantized_plan(problem, device).kernels


def dense(dtype, layout=(False, False), sizes=(4096, 4096, 4096), batches=1, full_precision=False):
    """The arguments of `dry_run` before the device."""
    (m, n, k), (transpose_a, transpose_b) = sizes, layout
    operands = {
        "a": ((batches, *((k, m) if transpose_a else (m, k))), dtype),
        "b": ((batches, *((n, k) if transpose_b else (k, n))), dtype),
    }
    attributes = {"transpose_a": transpose_a, "transpose_b": transpose_b, "full_precision": full_precision}
    return (
        runtime.DENSE_GEMM,
        operands,
        [((batches, m, n), "int32" if dtype == "int8" else dtype)],
        attributes,
    )


def dense_kernel(problem, device=H100):
    (kernel,) = dry_run(*problem, device).kernels
    return kernel


def oldest_nvrtc():
    """The oldest release that we allow. The dev extra installs it beside any other."""
    files = importlib.metadata.files("nvidia-cuda-nvrtc-cu12")
    return next(file.locate() for file in files if file.name == "libnvrtc.so.12")


def compiler(cache, headers=runtime.KERNEL_SOURCES, nvrtc=None, **policy):
    paths = _extension.CompilerPaths(nvrtc or runtime.nvrtc_library(), headers, cache)
    return _extension.Compiler(paths, _extension.CachePolicy(**policy))
