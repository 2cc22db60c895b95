"""Compiled kernels are kept in memory and on disk."""

import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_fmha.__main__ import main
from jax_fmha._core import runtime
from tests.support import plans

SOURCE = '#include "base/base.h"\nextern "C" __global__ void fill(int* x) { *x = fmha::kWarpSize; }'


def compile_afresh(cache, source=SOURCE, architecture="sm_90a", **options):
    return plans.compiler(cache, **options).compile(source, architecture)


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_second_use_comes_from_disk(tmp_path):
    first, second = compile_afresh(tmp_path), compile_afresh(tmp_path)
    assert first.cubin.startswith(b"\x7fELF")
    assert second.from_disk and not first.from_disk
    assert second.cubin == first.cubin


def test_second_use_in_a_process_needs_no_disk(tmp_path):
    compiler = plans.compiler(tmp_path / "cache")
    first = compiler.compile(SOURCE, "sm_90a")
    shutil.rmtree(tmp_path / "cache")
    assert compiler.compile(SOURCE, "sm_90a").cubin == first.cubin
    assert not (tmp_path / "cache").exists()


def test_source_architecture_and_headers_are_all_in_the_key(tmp_path):
    cache = tmp_path / "cache"
    headers = shutil.copytree(runtime.KERNEL_SOURCES, tmp_path / "headers")
    original = compile_afresh(cache).cubin
    assert compile_afresh(cache, headers=headers).from_disk, "where the headers lie is no part of the key"
    base = headers / "base/base.h"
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
    with pytest.raises(RuntimeError, match="is damaged; run `python -m jax_fmha precompile`"):
        compile_afresh(tmp_path, required=True)
    again = compile_afresh(tmp_path)
    assert not again.from_disk and again.cubin == original
    assert compile_afresh(tmp_path).from_disk


def test_unusable_cache_folder_costs_only_time(tmp_path):
    (tmp_path / "file").touch()
    assert compile_afresh(tmp_path / "file" / "cache").cubin.startswith(b"\x7fELF")


def test_cache_folder_is_private(tmp_path):
    compile_afresh(tmp_path / "new" / "cache")
    assert stat.S_IMODE((tmp_path / "new" / "cache").stat().st_mode) == 0o700


def give_away(entry):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.chown(entry, 65534, -1)


UNTRUSTED = {
    "writable": lambda entry: entry.chmod(0o620),
    "foreign": give_away,
    "link": lambda entry: entry.symlink_to(entry.rename(entry.with_name("elsewhere"))),
    "pipe": lambda entry: (entry.unlink(), os.mkfifo(entry, 0o600)),
}


@pytest.mark.parametrize("name", UNTRUSTED)
def test_entry_that_another_user_could_have_written_is_not_loaded(name, tmp_path):
    original = compile_afresh(tmp_path).cubin
    (entry,) = tmp_path.iterdir()
    UNTRUSTED[name](entry)
    with pytest.raises(RuntimeError, match="is not a plain file that this user owns"):
        compile_afresh(tmp_path, required=True)
    before, again = entry.lstat(), compile_afresh(tmp_path)
    assert not again.from_disk and again.cubin == original
    assert (entry.lstat().st_ino != before.st_ino) == (name == "writable"), "only our own file is replaced"


def test_least_recently_used_entry_goes_first(tmp_path):
    one, two, three = (f"{SOURCE}  // {i}" for i in range(3))
    for source in (one, two):
        compile_afresh(tmp_path, source)
        for entry in tmp_path.iterdir():
            age(entry, time.time() - entry.stat().st_mtime + 60)
    room = sum(entry.stat().st_size for entry in tmp_path.iterdir())
    assert compile_afresh(tmp_path, one).from_disk
    compile_afresh(tmp_path, three, most_bytes=room)
    assert [compile_afresh(tmp_path, x).from_disk for x in (one, three, two)] == [True, True, False]


def test_other_files_outlive_eviction_and_clearing(tmp_path, monkeypatch, capsys):
    others = {tmp_path / name for name in ("notes.kernel", "draft-thesis", f"{'a' * 32}.txt", "b" * 32)}
    for path in others:
        path.write_text("mine")
        age(path, 3600)
    if os.geteuid() == 0:
        others.add(foreign := tmp_path / f"{'c' * 32}.kernel")
        foreign.write_text("theirs")
        give_away(foreign)
    compile_afresh(tmp_path, most_bytes=0)
    assert set(tmp_path.iterdir()) == others

    compile_afresh(tmp_path)
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", str(tmp_path))
    for command, count in ((["cache"], "1 kernel"), (["cache", "clear"], "0 kernels")):
        assert main(command) == 0
        assert capsys.readouterr().out.startswith(f"{count} in {tmp_path}, 0.0 of at most 1024.0 MiB")
    assert set(tmp_path.iterdir()) == others


def test_threads_share_one_compilation(tmp_path):
    compiler = plans.compiler(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        binaries = list(pool.map(lambda i: compiler.compile(SOURCE, ("sm_80", "sm_90a")[i % 2]), range(16)))
    assert len({binary.cubin for binary in binaries}) == len(list(tmp_path.iterdir())) == 2
    assert not any(binary.from_disk for binary in binaries)


def test_compile_error_carries_the_compilers_message(tmp_path):
    with pytest.raises(RuntimeError, match='identifier "oops" is undefined'):
        compile_afresh(tmp_path, source="__global__ void broken() { oops; }")
    assert not list(tmp_path.iterdir())


def test_cache_folder_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("JAX_FMHA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert runtime.cache_directory() == tmp_path / ".cache/jax_fmha"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert runtime.cache_directory() == tmp_path / "xdg/jax_fmha"
    monkeypatch.setenv("JAX_FMHA_CACHE_DIR", "~/kernels")
    assert runtime.cache_directory() == tmp_path / "kernels"


@pytest.mark.parametrize(
    ("name", "text", "field", "value", "bad"),
    [
        ("JAX_FMHA_CACHE_MAX_BYTES", "5000", "most_bytes", 5000, "-1"),
        ("JAX_FMHA_REQUIRE_CACHED", "1", "required", True, "maybe"),
    ],
)
def test_policy_follows_the_environment(name, text, field, value, bad, monkeypatch):
    monkeypatch.setenv(name, text)
    assert getattr(runtime.cache_policy(), field) == value
    monkeypatch.setenv(name, bad)
    with pytest.raises(ValueError, match=f"{name} must be .* but got '{bad}'"):
        runtime.cache_policy()
