"""What one run of the tests compiles is kept for the next, in a folder that can be deleted between runs.

Each entry is named by the content of all that it is built from, so a stale one is never read."""

import fcntl
import functools
import hashlib
import os
import shutil
import subprocess

from tests.support.paths import CACHE

CXX = os.environ.get("CXX", "c++")


def digest(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


@functools.cache
def content_of(path):
    """A digest of a file, or of the files under a folder. Each path is read once in a process."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = {str(x.relative_to(path)): x for x in files if x.is_file()}
    return digest({name: hashlib.sha256(x.read_bytes()).hexdigest() for name, x in files.items()})


def assert_unchanged(path):
    assert content_of.__wrapped__(path) == content_of(path), f"{path} changed during the run"


@functools.cache
def host_compiler():
    return subprocess.check_output([CXX, "--version"], text=True)


def folder(kind, build, *inputs, **sources):
    """The folder that `build(folder)` fills, unless it has already for these `inputs` and `sources`.

    `sources` are folders. Each is copied in under its keyword, and `build` must read the copy, so that an
    edit during a run cannot end up under the old digest."""
    key = digest(*inputs, {name: content_of(path) for name, path in sources.items()})
    entry = CACHE / kind / key
    entry.parent.mkdir(parents=True, exist_ok=True)
    with open(entry.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Test processes share the cache.
        if not entry.exists():
            draft = entry.with_suffix(".draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            for name, path in sources.items():
                shutil.copytree(path, draft / name)
                assert_unchanged(path)
            build(draft)
            draft.rename(entry)
    return entry
