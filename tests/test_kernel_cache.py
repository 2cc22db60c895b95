"""Compiled kernels are kept in memory and on disk. A binary's log is empty exactly when it came from disk."""

import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_fmha import _extension, _runtime
from tests.support import plans
from tests.support.paths import ROOT

SOURCE = '#include "core/base.h"\nextern "C" __global__ void fill(int* x) { *x = fmha::kWarpSize; }'


def compile_afresh(cache, source=SOURCE, architecture="sm_90a", **options):
    return plans.compiler(cache, **options).compile(source, architecture)


def test_second_use_comes_from_disk(tmp_path):
    first, second = compile_afresh(tmp_path), compile_afresh(tmp_path)
    assert first.cubin.startswith(b"\x7fELF")
    assert first.log and not second.log
    assert second.cubin == first.cubin


def test_second_use_in_a_process_needs_no_disk(tmp_path):
    compiler = plans.compiler(tmp_path / "cache")
    first = compiler.compile(SOURCE, "sm_90a")
    shutil.rmtree(tmp_path / "cache")
    assert compiler.compile(SOURCE, "sm_90a").cubin == first.cubin
    assert not (tmp_path / "cache").exists()


def test_source_architecture_and_headers_are_all_in_the_key(tmp_path):
    cache = tmp_path / "cache"
    headers = shutil.copytree(_runtime.KERNEL_SOURCES, tmp_path / "headers")
    original = compile_afresh(cache).cubin
    assert not compile_afresh(cache, headers=headers).log, "where the headers lie is no part of the key"
    base = headers / "core/base.h"
    base.write_text(base.read_text().replace("kWarpSize = 32", "kWarpSize = 33"))
    assert compile_afresh(cache, headers=headers).cubin != original
    assert compile_afresh(cache, architecture="sm_80").cubin != original
    assert compile_afresh(cache, source=SOURCE.replace("*x =", "x[1] =")).cubin != original


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-1], lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]],
    ids=["emptied", "truncated", "altered"],
)
def test_damaged_entry_is_compiled_again_and_mended(damage, tmp_path):
    original = compile_afresh(tmp_path).cubin
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    again = compile_afresh(tmp_path)
    assert again.log and again.cubin == original
    assert not compile_afresh(tmp_path).log


def test_unusable_cache_folder_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert compile_afresh(tmp_path / "file" / "cache").cubin.startswith(b"\x7fELF")


def test_cache_folder_is_private(tmp_path):
    compile_afresh(tmp_path / "new" / "cache")
    assert stat.S_IMODE((tmp_path / "new" / "cache").stat().st_mode) == 0o700


def test_threads_share_one_compilation(tmp_path):
    compiler = plans.compiler(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        binaries = list(pool.map(lambda i: compiler.compile(SOURCE, ("sm_80", "sm_90a")[i % 2]), range(16)))
    assert len({binary.cubin for binary in binaries}) == len(list(tmp_path.iterdir())) == 2
    assert all(binary.log for binary in binaries)


def test_processes_race_to_one_whole_entry(tmp_path):
    script = "import sys; from tests.test_kernel_cache import compile_afresh; compile_afresh(sys.argv[1])"
    racers = [subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT) for _ in range(4)]
    assert [racer.wait(timeout=120) for racer in racers] == [0] * 4
    assert len(list(tmp_path.iterdir())) == 1
    assert not compile_afresh(tmp_path).log


def test_compile_error_carries_the_compilers_message(tmp_path):
    with pytest.raises(RuntimeError, match='identifier "oops" is undefined'):
        compile_afresh(tmp_path, source="__global__ void broken() { oops; }")
    assert not list(tmp_path.iterdir())


def test_missing_nvrtc_says_what_to_install(tmp_path):
    with pytest.raises(RuntimeError, match="cuda13 or cuda12 extra"):
        _extension.Compiler(_extension.CompilerPaths("", _runtime.KERNEL_SOURCES, tmp_path))


def test_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("JAX_FMHA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert _runtime.cache_directory() == tmp_path / ".cache/jax_fmha"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert _runtime.cache_directory() == tmp_path / "xdg/jax_fmha"
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", "~/kernels")
    assert _runtime.cache_directory() == tmp_path / "kernels"
