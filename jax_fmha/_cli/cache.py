"""Shows or clears the kernel cache."""

import argparse

from jax_fmha import _extension
from jax_fmha._core import runtime


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("show", "clear"), default="show")
    parser.set_defaults(run=run)


def disk_cache() -> _extension.DiskCache:
    return _extension.DiskCache(runtime.cache_directory(), runtime.cache_policy().most_bytes)


def counted(kernels: int) -> str:
    return "1 kernel" if kernels == 1 else f"{kernels} kernels"


def summary() -> str:
    found, bound = disk_cache().contents(), runtime.cache_policy().most_bytes
    sizes = f"{found.bytes / 2**20:.1f} of at most {bound / 2**20:.1f} MiB"
    ignored = f"; {found.untrusted} more are ignored, as links or files that another user owns or can write"
    return (
        f"{counted(found.entries)} in {runtime.cache_directory()}, {sizes}{ignored * bool(found.untrusted)}"
    )


def run(args: argparse.Namespace) -> int:
    if args.action == "clear":
        disk_cache().clear()
    print(summary())
    return 0
