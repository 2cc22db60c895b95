"""Builds and calls the host stand-in in tests/standin, which runs the warp family's real source on a CPU."""

import ast
import contextlib
import ctypes
import functools
import itertools
import math
import os
import shlex
import shutil
import subprocess
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jax_fmha import _extension
from jax_fmha._core import runtime
from jax_fmha._core.backends import BackendOptions
from tests.support import caches
from tests.support.paths import CPP, ROOT

SOURCES = ROOT / "tests/standin"
SANITIZERS = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
# The sanitizer does not know the fibers' stacks, so it can neither move frames off them nor search them.
SANITIZER_OPTIONS = "detect_stack_use_after_return=0:detect_leaks=0"
# It runs in a folder of the cache, which has copies of the sources.
COMPILER = [caches.CXX, "-std=c++20", "-fno-strict-aliasing", "-Istandin", "-Icpp"]


def _built(kind, script, *inputs, **sources):
    def build(folder):
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)

    return caches.folder(kind, build, script, caches.host_compiler(), *inputs, standin=SOURCES, **sources)


def _program():
    def compile_(paths, *flags):
        # As one file, so that the standard headers are read once.
        includes = [f"-include{path}" for path in paths]
        return shlex.join([*COMPILER, *flags, *includes, "-xc++", "-c", os.devnull])

    hot = ["standin/fibers.cc", "standin/numbers.cc", "standin/products.cc"]
    host = sorted(
        f"cpp/{path.relative_to(CPP)}"
        for path in CPP.rglob("*.cc")
        if path.parent.name != "runtime" and path.stem not in ("handlers", "module")
    )
    steps = [
        compile_(hot, "-O2", "-ohot.o"),
        compile_(["standin/main.cc", "standin/runtime.cc", *host], "-orest.o"),
        shlex.join([*COMPILER, *SANITIZERS, "-rdynamic", "hot.o", "rest.o", "-ldl", "-oprogram"]),
    ]
    return _built("standin-program", "\n".join(steps), cpp=CPP) / "program"


def _bridge():
    headers = Path(jax.ffi.include_dir())
    flags = ["-shared", "-fPIC", "-w", f"-I{headers}", "standin/xla_bridge.cc", "-obridge.so"]
    return _built("standin-bridge", shlex.join([*COMPILER, *flags]), caches.content_of(headers)) / "bridge.so"


def _kernel_folder(kernel_sources):
    """The program runs here. It calls `compile`, and names each library by the lines that it generated."""
    flags = [*SANITIZERS, "-O1", "-fno-sanitize-address-use-after-scope", "-shared", "-fPIC"]
    script = f'#!/bin/sh\nexec {shlex.join([*COMPILER, *flags, "-includeprelude.h"])} "$@"\n'
    write = f"printf %s {shlex.quote(script)} >compile; chmod +x compile"
    return _built("standin-kernels", write, cpp=kernel_sources)


def edited_sources(folder, header, original, replacement):
    """A copy of the kernels' sources in `folder`, with one change."""
    sources = shutil.copytree(runtime.KERNEL_SOURCES, folder / "kernels")
    text = (sources / header).read_text()
    assert text.count(original) == 1
    (sources / header).write_text(text.replace(original, replacement))
    return sources


def _text(value):
    text = str(int(value) if isinstance(value, bool) else value)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _fields(file, shift, array):
    dtype = _extension.DType.__members__.get(array.dtype.name)
    return _text(file), shift, array.itemsize, -1 if dtype is None else dtype.value, array.ndim, *array.shape


# By the number that the bridge gets. It is a digest of the call, so that a program is the same in every
# process, and JAX's compilation cache finds it.
_lowered_calls = {}


@ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_char_p)
def _run_lowered_call(text):
    number, operands, results = ast.literal_eval(text.decode())
    standin, target, context, attributes = _lowered_calls[number]

    def view(buffer, aval):
        """Its dims are those that a handler is told, whatever the layout."""
        address, dims = buffer
        size = math.prod(dims) * aval.dtype.itemsize
        return np.frombuffer((ctypes.c_char * size).from_address(address), aval.dtype).reshape(dims)

    results = list(map(view, results, context.avals_out))
    for result in results:
        result.reshape(-1).view(np.uint8)[:] = 255  # NaN.
    try:
        standin.call(target, list(map(view, operands, context.avals_in)), results, **attributes)
    except Exception:
        traceback.print_exc()
        return False
    return True


@functools.cache
def _register_bridge():
    bridge = ctypes.CDLL(_bridge())
    ctypes.c_void_p.in_dll(bridge, "bridge_callback").value = ctypes.cast(
        _run_lowered_call, ctypes.c_void_p
    ).value
    for target in _extension.handlers():
        for name in (target, target + _extension.ONE_DEVICE_SUFFIX):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(bridge.bridge), platform="cpu")


class StandIn:
    """Its kernels are compiled from the headers in `kernel_sources`."""

    shifts = (0,)  # How many bytes past an aligned address a call's operands start, in turn.
    result_shifts = (0,)

    def __init__(self, kernel_sources=CPP):
        self.program, self.folder = _program(), _kernel_folder(kernel_sources)

    def call(self, command, operands, results, **attributes):
        """Fills the results."""
        with tempfile.TemporaryDirectory() as folder:

            def file_of(array):
                return Path(folder, f"{array.ctypes.data}-{array.nbytes}")

            fields = [command]
            for arrays, shifts in ((operands, self.shifts), (results, self.result_shifts)):
                fields.append(len(arrays))
                for array, shift in zip(arrays, itertools.cycle(shifts)):
                    file_of(array).write_bytes(array.tobytes())
                    fields += _fields(file_of(array), shift * (array.size > 0), array)
            fields += [len(attributes), *(_text(x) for pair in attributes.items() for x in pair)]
            process = subprocess.run(
                self.program,
                input=" ".join(map(str, fields)) + "\n",
                cwd=self.folder,
                env=os.environ | {"ASAN_OPTIONS": SANITIZER_OPTIONS},
                capture_output=True,
                text=True,
                timeout=600,
            )
            assert process.returncode == 0, process.stderr
            for result in results:
                result[...] = np.fromfile(file_of(result), result.dtype).reshape(result.shape)

    @contextlib.contextmanager
    def as_gpu(self):
        """Meanwhile, what is lowered for the CPU takes CUDA's path, and runs its kernels here, as on an H100.
        Results hold NaN at first. It gives the list of the targets that were lowered."""
        _register_bridge()
        lowering, targets = jax.ffi.ffi_lowering, []

        def bridged(target, **options):
            def rule(context, *operands, **attributes):
                targets.append(_extension.operation(target).target)
                dtypes = [x.dtype.name for x in (*context.avals_in, *context.avals_out)]
                texts = {name: _text(x) for name, x in attributes.items()}
                number = int(caches.digest(self.folder.name, target, dtypes, texts)[:15], 16)
                _lowered_calls[number] = self, target, context, attributes
                return lowering(target, **options)(context, *operands, number=number)

            return rule

        with (
            jax.default_device("cpu"),
            mock.patch.object(jax.ffi, "ffi_lowering", bridged),
            mock.patch.object(BackendOptions, "uses_kernels", lambda options, _: options.needs_cuda),
        ):
            yield targets
