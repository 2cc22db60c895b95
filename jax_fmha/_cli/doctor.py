"""Checks the driver, the GPUs, NVRTC, JAX and the cache, runs each operation, and says what to fix."""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax

from jax_fmha import _extension
from jax_fmha._cli import cache
from jax_fmha._cli.self_check import self_check
from jax_fmha._core import runtime


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


class _Report:
    def __init__(self) -> None:
        self.faults = 0

    def say(self, topic: str, text: str, verdict: str = "ok") -> None:
        print(f"{verdict:6} {topic:7} {text}", flush=True)

    @contextlib.contextmanager
    def checking(self, topic: str, fix: str = "", needed: bool = True) -> Iterator[None]:
        """Reports an error in the body instead of raising it. It is a fault only if `needed`."""
        try:
            yield
        except (OSError, RuntimeError, ValueError) as error:
            self.faults += needed
            self.say(
                topic, f"{error}; {fix}" if fix and needed else str(error), "FAULT" if needed else "unused"
            )


def _gpus(report: _Report, needed: bool) -> list[_extension.Device]:
    fix = (
        "install NVIDIA's driver, give a container its GPUs, and check CUDA_VISIBLE_DEVICES; to do without a "
        "GPU, set JAX_PLATFORMS=cpu"
    )
    gpus = []
    with report.checking("driver", fix, needed):
        version = _extension.driver_version()
        for number, name in enumerate(_extension.device_names()):
            gpus.append(gpu := _extension.describe_device(number))
            flags = f"--gpu sm_{gpu.compute_capability} --multiprocessors {gpu.multiprocessors}"
            if gpu.compute_capability == 90:  # Only its kernels use clusters.
                flags += f" --largest-cluster {_extension.largest_cluster(number)}"
            report.say(f"GPU {number}", f"{name} ({flags})")
        report.say("driver", f"CUDA {version // 1000}.{version % 1000 // 10}")
    return gpus


def _check_nvrtc(report: _Report, gpus: list[_extension.Device], needed: bool) -> None:
    with report.checking("NVRTC", needed=needed or bool(gpus)):
        nvrtc = _extension.Compiler(runtime.compiler_paths(runtime.cache_directory())).nvrtc
        for gpu in gpus:
            nvrtc.check_driver(_extension.driver_version())
            nvrtc.check_target(f"sm_{gpu.compute_capability}")
        report.say("NVRTC", f"{nvrtc.identity} at {runtime.nvrtc_library()}")


def _check_jax(report: _Report, needs_gpu: bool) -> None:
    with report.checking("JAX", "install jax_fmha with the extra for your driver, cuda13 or cuda12"):
        try:
            device = jax.local_devices()[0]
        except AssertionError:  # JAX skips CUDA where it sees no device file, and may then have no platform.
            raise RuntimeError(f"jax {jax.__version__} finds no device for JAX_PLATFORMS") from None
        found = f"jax {jax.__version__} runs on {device.device_kind}"
        if needs_gpu and "cuda" not in device.client.platform_version:
            raise RuntimeError(found)
        report.say("JAX", found)


def _check_operations(report: _Report) -> None:
    """Uses a temporary kernel cache, so that NVRTC really runs and the user's cache is untouched."""
    with report.checking("check"), tempfile.TemporaryDirectory() as folder:
        _extension.set_compiler_paths(runtime.compiler_paths(Path(folder)))
        _extension.set_cache_policy(_extension.CachePolicy())
        report.say("check", self_check())


def _check_cache(report: _Report) -> None:
    required, disk = runtime.cache_policy().required, cache.disk_cache()
    with report.checking("cache", "or choose another folder with JAX_FMHA_CACHE_DIR"):
        contents = disk.contents()
        if contents.untrusted:
            raise RuntimeError(f"{cache.summary()}; replace links with copies; use chown and `chmod go-w`")
        if required and not contents.entries:
            raise RuntimeError(f"JAX_FMHA_REQUIRE_CACHED is on, with {cache.summary()}; run precompile")
        if not required:
            try:
                disk.check_writable()
            except RuntimeError as error:
                raise RuntimeError(f"{error}, so each process compiles again; make it writable") from None
        report.say("cache", cache.summary() + "; a miss is an error" * required)


def run(_: argparse.Namespace) -> int:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # A job may be using the GPU.
    platform = (os.environ.get("JAX_PLATFORMS") or "cuda").partition(",")[0]
    report, needs_gpu = _Report(), platform in ("cuda", "gpu")
    gpus = _gpus(report, needs_gpu)
    _check_nvrtc(report, gpus, needs_gpu)
    if gpus or not needs_gpu:  # Otherwise JAX could only repeat the driver's fault.
        _check_jax(report, needs_gpu)
    if not report.faults:
        _check_operations(report)
    _check_cache(report)
    return int(report.faults > 0)
