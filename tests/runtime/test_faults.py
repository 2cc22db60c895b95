"""A faulty machine gives the right kernel or a clear error. Each process here is one that loads a kernel."""

import hashlib
import os
import signal
import subprocess
import sys

import pytest

from jax_fmha import _extension
from jax_fmha._core import runtime
from tests.runtime.test_kernel_cache import SOURCE, age, compile_afresh
from tests.support import plans
from tests.support.machine import fake_driver

# The extension alone, because importing JAX would take most of the time. The cache is the working directory,
# which a process still reaches after it has given up being root.
START = f"""
import hashlib, os, resource, signal, sys
sys.path.insert(0, {os.path.dirname(_extension.__file__)!r})
import _extension
paths = _extension.CompilerPaths(sys.argv[1], {str(runtime.KERNEL_SOURCES)!r}, ".")
_extension.set_compiler_paths(paths)
SOURCE = {SOURCE!r}
"""
PREPARE = "compiler = _extension.Compiler(paths)\n"
COMPILE = 'print(hashlib.sha256(compiler.compile(SOURCE, "sm_90a").cubin).hexdigest())\n'
CHECK = '_extension.DiskCache(".", 0).check_writable()\n'
LOAD = '_extension.load_kernel(SOURCE, "sm_90a", "fill"); print("loaded")\n'
NEARLY_FULL = "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
UNPRIVILEGED = "os.geteuid() or os.setuid(65534)\n"


def start(cache, code, nvrtc=None, **options):
    command = [
        sys.executable,
        "-IS",
        "-c",
        START + code,
        runtime.nvrtc_library() if nvrtc is None else nvrtc,
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, cwd=cache, text=True, **pipes, **options)


def run(*arguments, **options):
    """What it printed, and its errors."""
    return start(*arguments, **options).communicate(timeout=120)


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return hashlib.sha256(compile_afresh(tmp_path_factory.mktemp("right")).cubin).hexdigest() + "\n"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = fake_driver.build(tmp_path_factory.mktemp("driver"))
    return lambda version: fake_driver.environment(folder, version)


def test_no_nvrtc(driver, tmp_path):
    _, errors = run(tmp_path, LOAD, "", env=driver(13000))
    assert "cannot load the kernel fill: NVRTC" in errors and "cuda13 or cuda12 extra" in errors


def test_nvrtc_too_old_for_the_kernels(driver, tmp_path):
    library = fake_driver.build_nvrtc(tmp_path, "12.6")
    _, errors = run(tmp_path, LOAD, library, env=driver(13000))
    assert f"kernel fill: NVRTC 12.6 at {library} is too old" in errors and "cuda13 or cuda12 extra" in errors


def test_nvrtc_too_old_for_the_gpu(driver, tmp_path):
    _, errors = run(tmp_path, LOAD.replace("sm_90a", "sm_121"), plans.oldest_nvrtc(), env=driver(13000))
    assert "cannot compile for sm_121; install a newer NVRTC" in errors


def test_nvrtc_too_new_for_the_driver(driver, tmp_path):
    assert run(tmp_path, LOAD, plans.oldest_nvrtc(), env=driver(12000)) == ("loaded\n", "")
    _, errors = run(tmp_path, LOAD, plans.oldest_nvrtc(), env=driver(11080))
    assert "too new for the driver, which supports CUDA 11.8; update the driver" in errors


def test_miss_is_an_error_when_the_cache_is_required(driver, tmp_path):
    strict = "_extension.set_cache_policy(_extension.CachePolicy(required=True))\n" + LOAD
    _, errors = run(tmp_path, strict, env=driver(99000))
    assert "kernel fill: JAX_FMHA_REQUIRE_CACHED is on" in errors and "is missing; run `python -m" in errors
    compile_afresh(tmp_path)
    assert run(tmp_path, strict, env=driver(99000)) == ("loaded\n", "")


def test_read_only_folder(right, tmp_path):
    tmp_path.chmod(0o555)
    printed, errors = run(tmp_path, PREPARE + UNPRIVILEGED + COMPILE + CHECK)
    assert printed == right and "cannot write to .: Permission denied" in errors
    assert not list(tmp_path.iterdir())


def test_folder_that_is_closed_to_this_user(right, tmp_path):
    compile_afresh(tmp_path)
    close, count = 'os.chmod(".", 0)\n', '_extension.DiskCache(".", 0).contents()\n'
    printed, errors = run(tmp_path, PREPARE + close + UNPRIVILEGED + COMPILE + count)
    tmp_path.chmod(0o700)
    assert printed == right and "this user cannot read .; change its owner" in errors


def test_full_folder(right, tmp_path):
    printed, errors = run(tmp_path, PREPARE + NEARLY_FULL + COMPILE + CHECK)
    assert printed == right and "cannot write to .: File too large" in errors
    assert not list(tmp_path.iterdir())


def test_kill_in_mid_write(right, tmp_path):
    # The signal comes with the first byte past the limit.
    fatal = (
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    )
    writer = start(tmp_path, PREPARE + NEARLY_FULL + fatal + COMPILE)
    writer.communicate(timeout=120)
    (draft,) = tmp_path.iterdir()
    assert writer.returncode == -signal.SIGXFSZ and draft.stat().st_size == 100

    assert run(tmp_path, PREPARE + COMPILE) == (right, "")
    assert draft.exists(), "its writer might have been alive"
    age(draft, 3600)
    compile_afresh(tmp_path, architecture="sm_80")
    assert [path.suffix for path in tmp_path.iterdir()] == [".kernel"] * 2


@pytest.mark.slow
def test_16_processes_compile_one_kernel(right, tmp_path):
    racers = [start(tmp_path, PREPARE + "print(flush=True); input()\n" + COMPILE) for _ in range(16)]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        print(file=racer.stdin, flush=True)
    assert [racer.communicate(timeout=120) for racer in racers] == [(right, "")] * 16
    assert len(list(tmp_path.iterdir())) == 1
    assert compile_afresh(tmp_path).from_disk
