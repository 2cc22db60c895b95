"""Builds and calls the host stand-in in tests/standin, which runs the warp family's real source on a CPU."""

import ast
import contextlib
import ctypes
import fcntl
import functools
import itertools
import math
import os
import shlex
import subprocess
import tempfile
import traceback
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from jax_fmha import _extension
from jax_fmha._core.backends import BackendOptions
from tests.support.paths import CPP, ROOT

SOURCES = ROOT / "tests/standin"
SANITIZERS = ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all"]
# The sanitizer does not know the fibers' stacks, so it can neither move frames off them nor search them.
SANITIZER_OPTIONS = "detect_stack_use_after_return=0:detect_leaks=0"


def _compiler(kernel_sources):
    flags = ["-std=c++20", "-fno-strict-aliasing", f"-I{SOURCES}", f"-I{kernel_sources}"]
    return [os.environ.get("CXX", "c++"), *flags]


def _build_program(folder):
    def compiled(name, sources, flags):
        # As one file, so that the standard headers are read once.
        text = "".join(f'#include "{source}"\n' for source in sources)
        command = [*_compiler(CPP), *flags, "-xc++", "-c", "-", "-o", folder / name]
        subprocess.run(command, input=text, text=True, check=True)
        return folder / name

    hot = [SOURCES / name for name in ("fibers.cc", "numbers.cc", "products.cc")]
    rest = [
        SOURCES / "main.cc",
        SOURCES / "runtime.cc",
        *sorted(
            path
            for path in CPP.rglob("*.cc")
            if path.parent.name != "runtime" and path.stem not in ("handlers", "module")
        ),
    ]
    objects = [compiled("hot.o", hot, ["-O2"]), compiled("rest.o", rest, [])]
    subprocess.run(
        [*_compiler(CPP), *SANITIZERS, "-rdynamic", *objects, "-ldl", "-o", folder / "standin"], check=True
    )


def _build_bridge(folder):
    flags = ["-shared", "-fPIC", "-w", f"-I{jax.ffi.include_dir()}"]
    subprocess.run(
        [*_compiler(CPP), *flags, SOURCES / "xla_bridge.cc", "-o", folder / "bridge.so"], check=True
    )


def _text(value):
    text = str(int(value) if isinstance(value, bool) else value)
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _fields(file, shift, array):
    dtype = _extension.DType.__members__.get(array.dtype.name)
    return _text(file), shift, array.itemsize, -1 if dtype is None else dtype.value, array.ndim, *array.shape


_lowered_calls = []  # The bridge gets an index into this.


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
def _register_bridge(library):
    bridge = ctypes.CDLL(library)
    ctypes.c_void_p.in_dll(bridge, "bridge_callback").value = ctypes.cast(
        _run_lowered_call, ctypes.c_void_p
    ).value
    for target in _extension.handlers():
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(bridge.bridge), platform="cpu")


class StandIn:
    """Test processes share `program_folder`; `kernel_folder` keeps the compiled `kernel_sources`."""

    shifts = (0,)  # How many bytes past an aligned address a call's operands start, in turn.
    result_shifts = (0,)

    def __init__(self, program_folder, kernel_folder=None, kernel_sources=CPP):
        self.program_folder, self.folder = program_folder, kernel_folder or program_folder
        program_folder.mkdir(exist_ok=True)
        with open(program_folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (program_folder / "standin").exists():
                _build_bridge(program_folder)
                _build_program(program_folder)
            if not (script := self.folder / "compile").exists():
                flags = [
                    *SANITIZERS,
                    "-O1",
                    "-fno-sanitize-address-use-after-scope",
                    "-shared",
                    "-fPIC",
                    "-include",
                    "prelude.h",
                ]
                script.write_text(
                    f'#!/bin/sh\nexec {shlex.join([*_compiler(kernel_sources), *flags])} "$@"\n'
                )
                script.chmod(0o700)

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
                self.program_folder / "standin",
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
        _register_bridge(self.program_folder / "bridge.so")
        lowering, targets = jax.ffi.ffi_lowering, []

        def bridged(target, **options):
            def rule(context, *operands, **attributes):
                targets.append(target)
                _lowered_calls.append((self, target, context, attributes))
                return lowering(target, **options)(context, *operands, number=len(_lowered_calls) - 1)

            return rule

        with (
            jax.default_device("cpu"),
            mock.patch.object(jax.ffi, "ffi_lowering", bridged),
            mock.patch.object(BackendOptions, "uses_kernels", lambda options, _: options.needs_cuda),
        ):
            yield targets
