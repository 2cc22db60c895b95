"""Fills the kernel cache for a named GPU. It needs NVRTC, but no GPU."""

import argparse
import functools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax

from jax_fmha import _extension
from jax_fmha._attention.api import attention
from jax_fmha._cli import cache
from jax_fmha._cli.parsing import size
from jax_fmha._cli.program_kernels import kernels_of
from jax_fmha._core import runtime
from jax_fmha._core.explanation import named_gpus
from jax_fmha._core.sharding import Shape


def _attention_sizes(text: str) -> Shape:
    if text.count(",") != 5:
        raise argparse.ArgumentTypeError(f"expected six sizes, B,T,S,N,K,H, but got {text!r}")
    return tuple(map(size, text.split(",")))


def configure(parser: argparse.ArgumentParser) -> None:
    described = named_gpus()
    parser.add_argument(
        "programs", nargs="*", type=Path, metavar="PROGRAM", help="a file of StableHLO, lowered for CUDA"
    )
    parser.add_argument("--gpu", required=True, choices=described, metavar="GPU", help="%(choices)s")
    parser.add_argument(
        "--multiprocessors", type=size, metavar="COUNT", help="if your model has another number, such as 114"
    )
    parser.add_argument(
        "--largest-cluster",
        type=int,
        choices=range(1, described["sm_90"].largest_cluster + 1),
        metavar="BLOCKS",
        help="if a part of a Hopper, such as a MIG instance, allows under 8",
    )
    plain = parser.add_argument_group("both passes of plain attention, with no file")
    plain.add_argument(
        "--attention",
        action="append",
        default=[],
        type=_attention_sizes,
        metavar="B,T,S,N,K,H",
        help="batch, query and key length, query and key heads, head dim; may be repeated",
    )
    plain.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), help="bfloat16 by default")
    plain.add_argument("--causal", action="store_true")
    parser.set_defaults(run=run)


def _device(name: str, multiprocessors: int | None, largest_cluster: int | None) -> _extension.Device:
    like = named_gpus()[name]
    return _extension.Device(
        like.compute_capability,
        multiprocessors or like.multiprocessors,
        like.shared_bytes_per_block,
        like.l2_bytes,
        largest_cluster or like.largest_cluster,
    )


def _attention_program(sizes: Shape, dtype: str, causal: bool) -> bytes:
    def both_passes(*operands: jax.Array) -> Any:
        output, pull_back = jax.vjp(functools.partial(attention, is_causal=causal), *operands)
        return output, pull_back(output)

    batch, queries, keys, query_heads, key_heads, head_dim = sizes
    query = jax.ShapeDtypeStruct((batch, queries, query_heads, head_dim), dtype)
    key = jax.ShapeDtypeStruct((batch, keys, key_heads, head_dim), dtype)
    return jax.jit(both_passes).trace(query, key, key).lower(lowering_platforms=("cuda",)).as_text().encode()


def _file_kernels(file: Path, device: _extension.Device) -> list[_extension.KernelPlan]:
    try:
        kernels = kernels_of(file.read_bytes(), device)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
    if not kernels:
        raise ValueError(f'{file} calls no kernel of jax_fmha; lower it with lowering_platforms=("cuda",)')
    return kernels


def _compile(kernels: list[_extension.KernelPlan]) -> None:
    paths, bound = runtime.compiler_paths(runtime.cache_directory()), runtime.cache_policy().most_bytes
    compiler = _extension.Compiler(paths, _extension.CachePolicy(bound))
    cache.disk_cache().check_writable()
    target = kernels[0].architecture
    print(f"{cache.counted(len(kernels))} for {target}, with {compiler.nvrtc.identity}", flush=True)

    def compiled(kernel: _extension.KernelPlan) -> str:
        start = time.monotonic()
        is_new = not compiler.compile(kernel.source, kernel.architecture).from_disk
        return f"{kernel.name}: {f'{time.monotonic() - start:.1f} s' if is_new else 'already cached'}"

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for number, line in enumerate(pool.map(compiled, kernels), 1):
            print(f"[{number}/{len(kernels)}] {line}", flush=True)

    # The cache drops entries silently, so look them up as a run with JAX_FMHA_REQUIRE_CACHED will.
    reader = _extension.Compiler(paths, _extension.CachePolicy(required=True))
    try:
        for kernel in kernels:
            reader.compile(kernel.source, kernel.architecture)
    except RuntimeError:
        raise RuntimeError(
            f"the cache did not keep every kernel. It has {cache.summary()}. Raise JAX_FMHA_CACHE_MAX_BYTES, "
            "free some space, or choose another folder with JAX_FMHA_CACHE_DIR"
        ) from None


def run(args: argparse.Namespace) -> int:
    if not args.programs and not args.attention:
        raise ValueError("give a program or --attention")
    if (args.dtype or args.causal) and not args.attention:
        raise ValueError("--dtype and --causal go with --attention; a program has its own dtypes and masks")
    device = _device(args.gpu, args.multiprocessors, args.largest_cluster)
    kernels = [kernel for file in args.programs for kernel in _file_kernels(file, device)]
    for sizes in args.attention:
        kernels += kernels_of(_attention_program(sizes, args.dtype or "bfloat16", args.causal), device)
    _compile(list({kernel.source: kernel for kernel in kernels}.values()))
    print(cache.summary())
    return 0
